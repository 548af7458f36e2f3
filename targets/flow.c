/* Plain branches, and the ways in which control passes through the C library and the kernel. */
#include "sample.h"

#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include "branches.h"

static jmp_buf surface;
static sigjmp_buf before_fault;
static volatile sig_atomic_t signals_seen;
static volatile int *volatile nowhere;

ROUTINE int by_value(const void *left, const void *right) {
    return *(const unsigned char *)left - *(const unsigned char *)right;
}

ROUTINE void dive(unsigned depth) {
    if (depth == 0)
        longjmp(surface, 1);
    if (depth < 100)
        dive(depth - 1);
    __asm__ volatile("");
}

ROUTINE void on_signal(int number, siginfo_t *info, void *context) {
    greg_t *rip = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    signals_seen++;
    if (number == SIGSEGV)
        siglongjmp(before_fault, 1);
    if (number == SIGILL) {
        /* The handler must see the program's own address of the ud2. */
        CHECK(info->si_addr == (void *)*rip && *(unsigned short *)*rip == 0x0b0f);
        *rip += 2;
    }
}

ROUTINE void take_signals(void) {
    raise(SIGUSR1);
    __asm__ volatile("ud2");
    if (!sigsetjmp(before_fault, 1))
        *nowhere = 1;
}

ROUTINE void on_exit_called(void) { printf("%d signals\n", signals_seen); }

int main(int argc, char **argv) {
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
    sigaction(SIGUSR1, &action, NULL);
    sigaction(SIGILL, &action, NULL);

    struct input input = read_input(argc, argv);
    sigaction(SIGSEGV, &action, NULL);
    atexit(on_exit_called);
    if (input.bytes[0] == '+')
        spin(66000);
    printf("%u\n", take_branches(input.bytes, input.length));
    qsort(input.bytes, input.length, 1, by_value);
    if (!setjmp(surface))
        dive(input.length % 16);
    take_signals();
    return input.bytes[0] % 64;
}
