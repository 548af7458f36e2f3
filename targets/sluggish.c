/* Hangs on an input that starts with "Hang", is slow on one with "Slow", and on one with "Late" takes about
 * half a second however busy the machine is. The others are quick, and with TALLY set so are the first and the last,
 * which a campaign would soon find. */
#include "sample.h"

#include <x86intrin.h>

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    const char *tally = getenv("TALLY");
    while (!tally && !memcmp(input.bytes, "Hang", 4))
        ;
    if (!tally && !memcmp(input.bytes, "Late", 4))
        for (unsigned long long start = __rdtsc(); __rdtsc() - start < 1500000000;)
            ;
    if (!memcmp(input.bytes, "Slow", 4)) {
        for (volatile int i = 0; i < 5000000; i++)
            ;
        /* Tells a test how often this has happened. */
        dprintf(open(tally ?: "/dev/null", O_WRONLY | O_APPEND), ".");
    }
    return 0;
}
