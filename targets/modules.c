/* Calls a linked library and, if the input starts with 'p', loads and unloads the one named by $PLUGIN.
 * With 'A' or 'B' it loads the one in that variable, and keeps it. */
#include "sample.h"

#include <dlfcn.h>

typedef unsigned entry(const unsigned char *bytes, unsigned length, unsigned (*callback)(unsigned));
extern entry library_entry;

static unsigned called_back(unsigned value) { return value % 1000; }

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    printf("%u\n", library_entry(input.bytes, input.length, called_back));
    const char *kept = getenv((char[]){input.bytes[0], 0});
    if (input.bytes[0] == 'p' || kept) {
        void *plugin = dlopen(kept ? kept : getenv("PLUGIN"), RTLD_NOW);
        CHECK(plugin != NULL);
        entry *plugin_entry = (entry *)dlsym(plugin, "library_entry");
        printf("%u\n", plugin_entry(input.bytes + 1, input.length - 1, called_back));
        if (!kept)
            dlclose(plugin);
    }
    return 0;
}
