/* Five bugs. The first byte picks one, the second a path to it, and the rest how it goes wrong. */
#include "sample.h"

static volatile int sink;
static struct input input;

/* Near zero, or outside the address space. */
static OPAQUE void stores_through_junk(void) {
    *(volatile char *)((size_t)input.bytes[2] << (input.bytes[3] & 1 ? 56 : 0)) = 1;
    sink = 1;
}

static OPAQUE void divides(void) {
    sink = 100 / (input.bytes[2] & (sink - sink));
}

/* Over a part of the return address, all of it, or every frame above. */
static OPAQUE void smashes(void) {
    volatile char buffer[16];
    volatile char *return_address = (char *)__builtin_dwarf_cfa() - 8;
    static const size_t reaches[] = {6, 8, 64, 1 << 24};
    static volatile char *at, *end; /* Out of harm's way. */
    for (at = buffer, end = return_address + reaches[input.bytes[2] % 4]; at < end; at++)
        *at = input.bytes[3] & 1 ? 'A' : 0;
}

/* A parser that goes round by either of two functions, and may be entered at any of the three. */
static void value(unsigned depth);
static OPAQUE void array(unsigned depth) {
    value(depth + 1);
    sink = 2;
}
static OPAQUE void object(unsigned depth) {
    char key[100];
    snprintf(key, sizeof key, "%u", depth);
    value(depth + 1);
    sink = key[0];
}
static OPAQUE void value(unsigned depth) {
    if (sink == -1)
        return;
    if (input.bytes[3] >> depth % 2 & 1)
        object(depth);
    else
        array(depth);
    sink = 3;
}
static OPAQUE void recurses(void) {
    static void (*const entries[])(unsigned) = {value, array, object};
    entries[input.bytes[2] % 3](0);
}

/* A tail call, which leaves no frame. */
static OPAQUE void jumps_to_junk(void) {
    ((void (*)(void))((size_t)(input.bytes[2] & 3) << (input.bytes[3] & 1 ? 60 : 4)))();
}

#define PATH(number) \
    static OPAQUE void path##number(void) { \
        switch (input.bytes[0]) { \
        case 'a': stores_through_junk(); break; \
        case 'b': divides(); break; \
        case 'c': smashes(); break; \
        case 'd': recurses(); break; \
        case 'e': jumps_to_junk(); break; \
        } \
        sink = number; \
    }
PATH(0) PATH(1) PATH(2) PATH(3)

int main(int argc, char **argv) {
    static void (*const paths[])(void) = {path0, path1, path2, path3};
    input = read_input(argc, argv);
    fprintf(stderr, "reading %s\n", input.bytes + 4);
    paths[input.bytes[1] % 4]();
    return 0;
}
