/* Hangs on an input that starts with "Hang", is slow on one with "Slow", and on one with "Late" takes about
 * half a second however busy the machine is. The others are quick. */
#include "sample.h"

#include <x86intrin.h>

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    while (!memcmp(input.bytes, "Hang", 4))
        ;
    if (!memcmp(input.bytes, "Late", 4))
        for (unsigned long long start = __rdtsc(); __rdtsc() - start < 1500000000;)
            ;
    if (!memcmp(input.bytes, "Slow", 4)) {
        for (volatile int i = 0; i < 5000000; i++)
            ;
        /* Tells a test how often this has happened. */
        dprintf(open(getenv("TALLY") ?: "/dev/null", O_WRONLY | O_APPEND), ".");
    }
    return 0;
}
