/* Blocks ('b'), ignores ('i') or handles ('h') SIGSYS, the signal of syscall user dispatch, then raises it.
 * The letter comes from $SIGSYS_EARLY before the input is read, and from the input after.
 * The input's second letter says where it is raised: in a forked child ('f'), a thread ('t'), the program
 * executed again ('e') or spawned ('s'). With a third letter, that place prints random bytes instead. */
#include "sample.h"

#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static volatile sig_atomic_t handled;

static void on_sigsys(int number) { handled += number == SIGSYS && write(STDOUT_FILENO, "handler\n", 8) == 8; }

static void treat_sigsys(char way) {
    struct sigaction action = {.sa_handler = way == 'h' ? on_sigsys : SIG_IGN};
    sigfillset(&action.sa_mask);
    if (way == 'b')
        sigprocmask(SIG_BLOCK, &action.sa_mask, NULL);
    if (way == 'i' || way == 'h')
        sigaction(SIGSYS, &action, NULL);
}

static void *act(void *letters) {
    if (((char *)letters)[2]) {
        unsigned long random = 0;
        syscall(SYS_getrandom, &random, sizeof random, 0);
        printf("%lx\n", random);
        return NULL;
    }
    raise(SIGSYS);

    struct sigaction action;
    sigset_t blocked, pending;
    sigaction(SIGSYS, NULL, &action);
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    sigpending(&pending);
    printf("handled %d, ignored %d, blocked %d, pending %d\n", handled, action.sa_handler == SIG_IGN,
           sigismember(&blocked, SIGSYS), sigismember(&pending, SIGSYS));
    return NULL;
}

int main(int argc, char **argv) {
    if (argc > 2)
        return act(argv[2]) != NULL;
    if (getenv("SIGSYS_EARLY"))
        treat_sigsys(*getenv("SIGSYS_EARLY"));
    struct input input = read_input(argc, argv);
    char *letters = (char *)input.bytes, *again[] = {argv[0], "again", letters, NULL};
    treat_sigsys(letters[0]);

    pthread_t thread;
    int status;
    switch (letters[1]) {
    case 't':
        CHECK(pthread_create(&thread, NULL, act, letters) == 0);
        return pthread_join(thread, NULL);
    case 'e':
        return execv(argv[0], again);
    case 's':
        CHECK(posix_spawn(NULL, argv[0], NULL, NULL, again, environ) == 0);
        break;
    default:
        if (letters[1] != 'f' || fork() == 0)
            return act(letters) != NULL;
    }
    CHECK(wait(&status) > 0);
    /* A crash in a child counts as the run's, so the native run must end likewise. */
    if (WIFSIGNALED(status)) {
        signal(SIGSYS, SIG_DFL);
        raise(WTERMSIG(status));
    }
    return WEXITSTATUS(status);
}
