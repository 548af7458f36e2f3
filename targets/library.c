/* A shared library for modules.c, which links one copy of it and loads another. */
#include "branches.h"

static unsigned offset;

__attribute__((constructor)) static void on_load(void) { offset = operations[0](3); }

unsigned library_entry(const unsigned char *bytes, unsigned length, unsigned (*callback)(unsigned)) {
    return offset + callback(take_branches(bytes, length));
}
