/* Hides different amounts of code behind a hash, a keyword, an option and the cases of a switch. Aborts on '!'. */
#include "sample.h"

#define STEP(n) if (sink % (n) == 1) sink += (n);
#define STEPS(n) STEP(n) STEP(n + 2) STEP(n + 4) STEP(n + 6)

static volatile int sink;
static int verbose;

OPAQUE static void inner_chamber(void) { STEPS(3) STEPS(13) STEPS(23) STEPS(33) STEPS(43) STEPS(53) }
OPAQUE static void common_room(void) { STEPS(63) }

OPAQUE static void treasury(void) {
    puts("the treasury is open");
    inner_chamber();
    common_room();
}

OPAQUE static void archive(void) {
    puts("the archive is open");
    STEPS(73) STEPS(83) STEPS(93)
    common_room();
}

OPAQUE static void explain(void) { STEPS(103) }

OPAQUE static unsigned hash(const struct input *input) {
    unsigned value = 0;
    for (size_t i = 0; i < input->length; i++)
        value = value * 0x01000193 + input->bytes[i];
    return value;
}

OPAQUE static void dispatch(unsigned char command) {
    switch (command) {
    case 'a': sink += 3; break;
    case 'b': sink *= 5; break;
    case 'c': sink ^= 7; break;
    case 'd': sink -= 11; break;
    case 'e': sink <<= 2; break;
    case 'f': sink /= 13; break;
    }
}

int main(int argc, char **argv) {
    verbose = getenv("CASTLE_VERBOSE") != NULL;
    struct input input = read_input(argc, argv);
    if (input.bytes[0] == '!')
        abort();
    if (input.bytes[0] == 'x') {
        puts("leaving early");
        exit(3);
    }
    if (hash(&input) == 0x5ec2e7ed)
        treasury();
    if (strcmp((const char *)input.bytes, "open sesame") == 0)
        archive();
    if (verbose)
        explain();
    dispatch(input.bytes[0]);
    puts("done");
    return 0;
}
