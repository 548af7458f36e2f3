/* Blocks ('b'), ignores ('i') or handles ('h') SIGSYS, the signal of syscall user dispatch, then raises it.
 * The letter comes from $SIGSYS_EARLY before the input is read, and from the input after. */
#include "sample.h"

#include <signal.h>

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

int main(int argc, char **argv) {
    if (getenv("SIGSYS_EARLY"))
        treat_sigsys(*getenv("SIGSYS_EARLY"));
    treat_sigsys(read_input(argc, argv).bytes[0]);
    raise(SIGSYS);

    struct sigaction action;
    sigset_t blocked, pending;
    sigaction(SIGSYS, NULL, &action);
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    sigpending(&pending);
    printf("handled %d, ignored %d, blocked %d, pending %d\n", handled, action.sa_handler == SIG_IGN,
           sigismember(&blocked, SIGSYS), sigismember(&pending, SIGSYS));
    return 0;
}
