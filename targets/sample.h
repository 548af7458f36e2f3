/* Shared by the sample targets: each reads the file named by its first argument, or else stdin. */
#ifndef SAMPLE_H
#define SAMPLE_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Keeps a function, and the branches that lead to it, in the optimised binary. */
#define OPAQUE __attribute__((noinline))

/* Aborts, naming the condition, unless it holds. */
#define CHECK(condition) \
    ((condition) ? (void)0 : (dprintf(2, "%s:%d: failed: %s\n", __func__, __LINE__, #condition), abort()))

struct input {
    size_t length;
    unsigned char bytes[256]; /* Zero past the length. */
};

static inline int open_input(int argc, char **argv) {
    int fd = argc > 1 ? open(argv[1], O_RDONLY) : STDIN_FILENO;
    if (fd < 0) {
        perror(argv[1]);
        exit(2);
    }
    return fd;
}

/* The descriptor stays open. */
static inline struct input read_input(int argc, char **argv) {
    struct input input = {0, {0}};
    ssize_t length = read(open_input(argc, argv), input.bytes, sizeof input.bytes - 1);
    input.length = length > 0 ? (size_t)length : 0;
    return input;
}

#endif
