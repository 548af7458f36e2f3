/* A 32-bit program, which gets no agent. Its argument's first letter says how it misbehaves. */

enum { FORK = 2, READ = 3, CLOSE = 6, WAITPID = 7, PAUSE = 29, PIPE = 42, SETSID = 66, SIGACTION = 67, EXIT = 252 };
enum { SIGSEGV = 11 };

static int call(int number, long a, long b, long c) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(a), "c"(b), "d"(c) : "memory");
    return number;
}

static int *volatile nowhere;

static void exit_quietly(void) { call(EXIT, 0, 0, 0); }

__attribute__((used)) static void run(char **stack) {
    char how = stack[2][0];
    if (how == 'h') {
        long action[4] = {(long)exit_quietly};
        call(SIGACTION, SIGSEGV, (long)action, 0);
    }
    if (how == 'c' && call(FORK, 0, 0, 0) != 0) {
        call(WAITPID, -1, 0, 0);
        exit_quietly();
    }
    if (how == 'd') {
        /* Leaves a daemon behind, once that is in a session of its own. */
        int ends[2];
        call(PIPE, (long)ends, 0, 0);
        if (call(FORK, 0, 0, 0) == 0)
            for (call(SETSID, 0, 0, 0), call(CLOSE, ends[1], 0, 0);;)
                call(PAUSE, 0, 0, 0);
        call(CLOSE, ends[1], 0, 0);
        call(READ, ends[0], (long)ends, 1);
        exit_quietly();
    }
    *nowhere = 1;
}

__asm__(".globl _start; _start: push %esp; call run");
