/* Fills MEGABYTES of memory before it reads its input, then writes one page of it. */
#include "sample.h"

#ifndef MEGABYTES
#define MEGABYTES 64
#endif
#define SIZE (((size_t)MEGABYTES << 20) + 4096)

unsigned char *volatile ballast;

int main(int argc, char **argv) {
    ballast = malloc(SIZE);
    CHECK(ballast != NULL);
    memset(ballast, 1, SIZE);

    struct input input = read_input(argc, argv);
    CHECK(ballast[SIZE / 2] == 1);
    ballast[SIZE / 2] = 2;
    return input.bytes[0] & 1;
}
