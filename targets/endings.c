/* Ends in the way that its input names. Any other input exits with its length. */
#include "sample.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

static volatile int zero, seven = 7;
static volatile char *volatile pointer;

static OPAQUE int overflow_stack(int depth) {
    volatile char frame[512];
    frame[0] = depth;
    return zero ? 0 : overflow_stack(depth + 1) + frame[0];
}

static void exit_quietly(int number) { _exit(number); }

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
#define WHEN(word) if (!strcmp((char *)input.bytes, word))
    WHEN("segv") *pointer = 1;
    WHEN("wild-call") ((void (*)(void))pointer)();
    WHEN("data-call") ((void (*)(void))(void *)&seven)();
    WHEN("code-write") *(volatile char *)(void *)main = 0;
    WHEN("stack") return overflow_stack(0);
    WHEN("bus") return *(volatile char *)mmap(NULL, 1, PROT_READ, MAP_SHARED, memfd_create("empty", 0), 0);
    WHEN("fpe") return seven / zero;
    WHEN("ill") __asm__ volatile("ud2");
    WHEN("trap") __asm__ volatile("int3");
    WHEN("abort") abort();
    WHEN("sys") raise(SIGSYS);
    WHEN("term") raise(SIGTERM);
    WHEN("kill") raise(SIGKILL);
    WHEN("handled") {
        signal(SIGSEGV, exit_quietly);
        *pointer = 1;
    }
    WHEN("child") {
        if (fork() == 0)
            *pointer = 1;
        wait(NULL);
    }
    WHEN("spin") for (;;);
    WHEN("deaf-spin") {
        sigset_t all;
        sigfillset(&all);
        sigprocmask(SIG_BLOCK, &all, NULL);
        for (;;);
    }
    WHEN("pause") for (;;) pause();
    WHEN("allocate") return (pointer = malloc(512 << 20)) ? 0 : 100;
    return input.length;
}
