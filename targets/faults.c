/* Faults where its input says, and hides that from its exit status or recovers. It exits with 3 if it can. */
#include "sample.h"

#include <linux/seccomp.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>

static char *guard;
static sigjmp_buf recovery;
static volatile int zero;

static OPAQUE void *fault(void *unused) {
    *(volatile char *)guard = 1;
    return unused;
}

static OPAQUE void *overflow_stack(void *from) {
    volatile char frame[512];
    frame[0] = (long)from;
    return zero ? NULL : (char *)overflow_stack((void *)frame) + frame[0];
}

/* Exits from below the place where a handler's frame was. */
static OPAQUE void exit_from_the_deep(int depth) {
    volatile long frame[4] = {depth, depth, depth, depth};
    if (depth == 0)
        _exit(3);
    if (!zero)
        exit_from_the_deep(depth - 1);
    frame[0] = frame[1];
}

/* The same, but leaves the old frame as it was. */
static OPAQUE void exit_past_a_buffer(void) {
    volatile char buffer[1 << 16];
    buffer[0] = 3;
    _exit(buffer[0]);
}

static void log_and_exit(int number) { dprintf(2, "caught signal %d\n", number), exit(1); }
static void raise_again(int number) { signal(number, SIG_DFL), raise(number); }
static void give_up(int number) { abort(); }
static void kill_self(int number) { kill(getpid(), SIGKILL); }
static void unguard(int number) { mprotect(guard, 1, PROT_READ | PROT_WRITE); }
static void jump_back(int number) { siglongjmp(recovery, 1); }

static void unmask_and_exit(int number) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    _exit(1);
}

static void skip_instruction(int number, siginfo_t *info, void *context) {
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] += 2;
}

static void handle(void (*handler)(int), int flags) {
    static char stack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL);
}

static void in_thread(void *(*work)(void *)) {
    pthread_t thread;
    pthread_create(&thread, NULL, work, NULL);
    pthread_join(thread, NULL);
}

/* Returns only in a child, once the parent has exited. */
static void outlive_parent(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    if (fork() != 0)
        exit(3);
    close(ends[1]);
    CHECK(read(ends[0], ends, 1) == 0);
}

int main(int argc, char **argv) {
    guard = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (argc > 2)
        fault(NULL);
    struct input input = read_input(argc, argv);
    /* The words are steps, so that they combine: "child handler-exits fault". */
    for (char *step = strtok((char *)input.bytes, " "); step; step = strtok(NULL, " ")) {
#define WHEN(word) if (!strcmp(step, word))
        WHEN("fault") fault(NULL);
        WHEN("overflow") overflow_stack(NULL);
        WHEN("thread-fault") in_thread(fault);
        WHEN("thread-overflow") in_thread(overflow_stack);
        WHEN("exec-fault") execl(argv[0], argv[0], "fault", "now", NULL);
        WHEN("child") if (fork() != 0) return wait(NULL), 3;
        WHEN("orphan") outlive_parent();
        WHEN("ignore-children") signal(SIGCHLD, SIG_IGN);
        WHEN("sleep") usleep(20000);
        WHEN("pause") for (;;) pause();
        WHEN("block") {
            sigset_t all;
            sigfillset(&all);
            sigprocmask(SIG_BLOCK, &all, NULL);
        }
        WHEN("handler-exits") handle(log_and_exit, SA_ONSTACK);
        WHEN("handler-raises") handle(raise_again, 0);
        WHEN("handler-aborts") handle(give_up, 0);
        WHEN("handler-kills") handle(kill_self, 0);
        WHEN("handler-unmasks") handle(unmask_and_exit, 0);
        WHEN("handler-unguards") handle(unguard, 0);
        WHEN("handler-jumps") handle(jump_back, SA_NODEFER);
        WHEN("handler-jumps-stacks") handle(jump_back, SA_ONSTACK);
        WHEN("try") if (!sigsetjmp(recovery, 1)) fault(NULL);
        WHEN("try-quietly") if (!sigsetjmp(recovery, 0)) fault(NULL);
        WHEN("probe-cpu") {
            sigaction(SIGILL, &(struct sigaction){.sa_sigaction = skip_instruction, .sa_flags = SA_SIGINFO}, NULL);
            __asm__ volatile("ud2");
        }
        WHEN("deep-exit") exit_from_the_deep(1000);
        WHEN("buffer-exit") exit_past_a_buffer();
        WHEN("broken-pipe") {
            int ends[2];
            CHECK(pipe(ends) == 0 && close(ends[0]) == 0 && write(ends[1], "", 1) < 0);
        }
        WHEN("quote-rust") return dprintf(2, "bad line: thread 'main' panicked at a.rs:1:1\n"), 101;
        WHEN("quote-go") return fputs("fatal error: ", stderr), fputs("no goroutine here\n", stderr), 2;
        WHEN("strict-prctl") if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT)) return 4;
        WHEN("strict-seccomp") if (syscall(SYS_seccomp, SECCOMP_SET_MODE_STRICT, 0, 0)) return 4;
        WHEN("probe-seccomp") if (!syscall(SYS_seccomp, SECCOMP_SET_MODE_STRICT, 1, 0)) return 4;
        WHEN("exit-86") return 86;
        WHEN("exit-23") return 23;
    }
    return 3;
}
