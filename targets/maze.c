/* Has hundreds of edges that are easy to find, so that a campaign keeps saving files. Aborts on a leading '!'. */
#include "sample.h"

static volatile int sink;

#define ONE(n) if (hash % 512 == (n)) sink += (n);
#define EIGHT(n) ONE(n) ONE(n + 1) ONE(n + 2) ONE(n + 3) ONE(n + 4) ONE(n + 5) ONE(n + 6) ONE(n + 7)
#define MANY(n) EIGHT(n) EIGHT(n + 8) EIGHT(n + 16) EIGHT(n + 24) EIGHT(n + 32) EIGHT(n + 40) EIGHT(n + 48) EIGHT(n + 56)

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    volatile unsigned hash = 0;
    CHECK(input.bytes[0] != '!');
    for (size_t i = 0; i < sizeof input.bytes; i++)
        hash = hash * 31 + input.bytes[i];
    MANY(0) MANY(64) MANY(128) MANY(192)
    return 0;
}
