/* Hangs on an input that starts with "Hang", and is slow on one with "Slow". The others are quick. */
#include "sample.h"

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    while (!memcmp(input.bytes, "Hang", 4))
        ;
    if (!memcmp(input.bytes, "Slow", 4)) {
        for (volatile int i = 0; i < 30000000; i++)
            ;
        /* Tells a test how often this has happened. */
        dprintf(open(getenv("TALLY") ?: "/dev/null", O_WRONLY | O_APPEND), ".");
    }
    return 0;
}
