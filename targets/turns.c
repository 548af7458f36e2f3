/* Makes as many indirect calls as its input says, or for ever if that is negative. */
#include "sample.h"

static OPAQUE void nothing(void) { __asm__ volatile(""); }

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    void (*volatile call)(void) = nothing;
    for (long turns = atol((char *)input.bytes); turns != 0; turns--)
        call();
    return 0;
}
