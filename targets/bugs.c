/* The first byte picks a bug, and the second one of eight paths to it. */
#include "sample.h"

#include <assert.h>
#include <sys/auxv.h>

static char *volatile pointer;
static volatile int sink;
static volatile size_t one = 1;

static OPAQUE __attribute__((noreturn)) void die(const char *why) {
    fprintf(stderr, "fatal: %s\n", why);
    abort();
}

static int is_under_the_fuzzer(void) {
    char line[512];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "memfd:ptfuzz"))
            return 1;
    return 0;
}

#define BUG(name, code) static OPAQUE void name(int on) { if (on) { code; } sink = __LINE__; }
BUG(writes_to_null, *pointer = 1)
BUG(aborts, abort())
BUG(aborts_too, abort())
BUG(asserts, assert(sink < 0))
BUG(asserts_too, assert(sink < -1))
BUG(dies, die("one"))
BUG(dies_too, die("another"))
/* A campaign hides the vDSO. */
BUG(needs_steady_conditions, if (!getauxval(AT_SYSINFO_EHDR)) *pointer = 2)
BUG(needs_the_fuzzer, if (is_under_the_fuzzer()) __builtin_trap())
/* Only a sanitizer notices these. */
BUG(overflows_heap, pointer = malloc(1); pointer[one] = 1)
BUG(overflows_heap_too, pointer = malloc(2); pointer[2 * one] = 1)
BUG(overflows_integer, sink = 0x7fffffff; sink = sink + 1)
BUG(reads_uninitialised, pointer = malloc(1); if (*pointer) puts(""))
BUG(leaks, for (int i = 0; i < 9; i++) pointer = malloc(99))

static void (*const bugs[])(int) = {
    writes_to_null, aborts, aborts_too, asserts, asserts_too, dies, dies_too, needs_steady_conditions,
    needs_the_fuzzer, overflows_heap, overflows_heap_too, overflows_integer, reads_uninitialised, leaks,
};

#define PATH(number) static OPAQUE void path##number(unsigned bug) { bugs[bug](one); sink = number; }
PATH(0) PATH(1) PATH(2) PATH(3) PATH(4) PATH(5) PATH(6) PATH(7)
static void (*const paths[])(unsigned) = {path0, path1, path2, path3, path4, path5, path6, path7};

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    unsigned bug = input.bytes[0] - 'a';
    if (bug < sizeof bugs / sizeof *bugs)
        paths[input.bytes[1] % 8](bug);
    return 0;
}
