/* Has edges and crashes that no fuzzer finds by itself, so an input that reaches one was handed over.
 * Each lies behind the hash of the words beside it. */
#include "sample.h"

static volatile int sink;
static char *volatile nowhere;

#define DOOR(key, code) if (hash == key##u) { code; }

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    volatile unsigned long hash = 0xcbf29ce484222325u;
    for (int i = 0; i < 32; i++)
        hash = (hash ^ input.bytes[i]) * 0x100000001b3u;
    DOOR(0xd673a553ddd75888, sink = 0) /* amber lantern */
    DOOR(0x708754155daa7f90, sink = 1) /* Quiet Meadow */
    DOOR(0x69067101413d89aa, sink = 2) /* 7 copper owls */
    DOOR(0xacdad99dbfb33f7e, sink = 3) /* violet/harbour */
    DOOR(0x27a5fdecf068d306, sink = 4) /* SALT AND IRON */
    DOOR(0x5003777b11d467d0, abort()) /* broken compass */
    DOOR(0x1bcd072b4be1a9ed, *nowhere = 1) /* Thin Ice 404 */
    DOOR(0xc4629713df41b775, __builtin_trap()) /* falling:piano */
    return 0;
}
