/* Starts, signals and abandons other processes. */
#include "cases.h"

#include <sched.h>
#include <spawn.h>

static volatile sig_atomic_t signals_seen, sender;

static void count(int number, siginfo_t *info, void *context) {
    (void)number, (void)context;
    signals_seen++, sender = info->si_pid;
}

static void catch(int number) {
    sigaction(number, &(struct sigaction){.sa_sigaction = count, .sa_flags = SA_SIGINFO}, NULL);
}

static void await_signal(void) {
    while (!signals_seen)
        usleep(100);
}

static pid_t fork_idler(void) {
    pid_t child = fork();
    while (child == 0)
        pause();
    return child;
}

static void a_grandchild(void) {
    pid_t child = fork();
    if (child == 0) {
        pid_t grandchild = fork();
        if (grandchild == 0)
            crash_if_asked(), _exit(3);
        _exit(status_of(grandchild) + 1);
    }
    printf("%d\n", status_of(child));
}

static void vfork_shares_memory(void) {
    volatile int reason = 0;
    pid_t child = vfork();
    if (child == 0) {
        signal(SIGUSR1, SIG_IGN);
        execl("/no/such/program", "program", NULL);
        reason = errno;
        _exit(127);
    }
    CHECK(status_of(child) == 127 && reason == ENOENT && signal(SIGUSR1, SIG_DFL) == SIG_DFL);
    crash_if_asked();
}

static void spawning(void) {
    pid_t child;
    char *arguments[] = {"sh", "-c", "echo spawned; exit 4", NULL};
    CHECK(posix_spawn(&child, "/no/such/program", NULL, NULL, arguments, environ) == ENOENT);
    CHECK(posix_spawn(&child, "/", NULL, NULL, arguments, environ) == EACCES);
    CHECK(posix_spawnp(&child, "sh", NULL, NULL, arguments, environ) == 0 && status_of(child) == 4);
    crash_if_asked();
}

static void a_failed_exec(void) {
    CHECK(execl("/no/such/program", "program", NULL) < 0 && errno == ENOENT);
    crash_if_asked();
}

static void a_pipeline(void) {
    char line[32] = "";
    FILE *pipe = popen("echo one two | tr a-z A-Z; exit 6", "r");
    CHECK(fgets(line, sizeof line, pipe) != NULL);
    printf("%d %s", WEXITSTATUS(pclose(pipe)), line);
    crash_if_asked();
}

static void killing_children(void) {
    for (int round = 0; round < 4; round++) {
        pid_t child = fork_idler();
        sched_yield();
        CHECK(kill(child, round % 2 ? SIGTERM : SIGKILL) == 0);
        printf("%d\n", status_of(child));
    }
    crash_if_asked();
}

static void a_group_of_its_own(void) {
    pid_t child = fork_idler();
    CHECK(setpgid(child, child) == 0 && getpgid(child) == child && getpgrp() != child);
    CHECK(kill(-child, SIGTERM) == 0 && status_of(child) == 128 + SIGTERM);
    if ((child = fork()) == 0) {
        CHECK(setsid() == getpid());
        kill(0, SIGKILL);
    }
    CHECK(status_of(child) == 128 + SIGKILL);
    crash_if_asked();
}

static void signals_between_relatives(void) {
    pid_t parent = getpid();
    catch(SIGUSR1);
    pid_t child = fork();
    if (child == 0) {
        await_signal();
        CHECK(sender == parent && getppid() == parent && kill(parent, SIGUSR1) == 0);
        _exit(0);
    }
    kill(child, SIGUSR1);
    CHECK(status_of(child) == 0);
    await_signal();
    CHECK(sender == child);
    crash_if_asked();
}

static void its_own_folder_in_proc(void) {
    char path[64], text[8] = "";
    sprintf(path, "/proc/%d/fd/%d", getpid(), dup2(open("/dev/null", O_RDONLY), 77));
    CHECK(readlink(path, text, 5) == 5 && !strcmp(text, "/dev/"));
    crash_if_asked();
}

static void daemonising(void) {
    CHECK(daemon(0, 1) == 0);
    usleep(1000);
    crash_if_asked();
    puts("in the background");
}

MAIN(CASE(a_grandchild), CASE(vfork_shares_memory), CASE(spawning), CASE(a_failed_exec), CASE(a_pipeline),
     CASE(killing_children), CASE(a_group_of_its_own), CASE(signals_between_relatives),
     CASE(its_own_folder_in_proc), CASE(daemonising))
