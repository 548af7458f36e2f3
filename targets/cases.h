/* For samples that hold several cases: the input's first word picks one. */
#ifndef CASES_H
#define CASES_H

#include "sample.h"

#include <errno.h>
#include <signal.h>
#include <sys/wait.h>

/* The whole input, and the name of its file. */
static struct input input;
static const char *input_path;

struct named_case {
    const char *name;
    void (*run)(void);
};

/* A case calls this where its awkward part has worked. It faults if the input ends in '!'. */
static inline void crash_if_asked(void) {
    if (input.length > 0 && input.bytes[input.length - 1] == '!')
        *(volatile char *)8 = 0;
}

/* Burns time without a branch, which keeps the trace of a busy loop short. */
#define DAWDLE() __asm__ volatile(".rept 20; pause; .endr")

/* Waits for `child`, and gives its exit status or 128 plus its signal. */
static inline int status_of(pid_t child) {
    int status;
    while (waitpid(child, &status, 0) != child)
        CHECK(errno == EINTR);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

/* Exits with 0 after a case, and with 1 if the input names none. `--list` prints their names. */
static inline int run_case(int argc, char **argv, const struct named_case *cases) {
    if (argc > 1 && !strcmp(argv[1], "--list")) {
        for (; cases->name; cases++)
            puts(cases->name);
        return 0;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    input = read_input(argc, argv);
    input_path = argc > 1 ? argv[1] : "/dev/stdin";
    size_t length = strcspn((char *)input.bytes, " !");
    for (; cases->name; cases++)
        if (strlen(cases->name) == length && !memcmp(cases->name, input.bytes, length))
            return cases->run(), 0;
    return 1;
}

#define CASE(name) {#name, name}
#define MAIN(...) \
    int main(int argc, char **argv) { return run_case(argc, argv, (struct named_case[]){__VA_ARGS__, {0, 0}}); }

#endif
