/* Branches on the processor's cycle counter, which nothing can steady. */
#include "sample.h"

#include <x86intrin.h>

static volatile int sink;

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    unsigned long long noise = __rdtsc() * 0x9e3779b97f4a7c15ULL;
#define TOSS(bit) if (noise >> (bit) & 1) for (int i = noise >> (bit - 8) & 255; i > 0; i--) sink++;
    TOSS(63) TOSS(60) TOSS(57) TOSS(54) TOSS(51) TOSS(48)
    if (input.bytes[0] == 'o' && (sink++, input.bytes[1] == 'k'))
        abort();
    return 0;
}
