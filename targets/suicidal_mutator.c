/* A custom mutator that crashes its process: always, or only when it can remove the file that FUSE names. */
#include <stdlib.h>
#include <unistd.h>

void *afl_custom_init(void) { return malloc(1); }

void afl_custom_deinit(void *state) { free(state); }

size_t afl_custom_fuzz(void *state, unsigned char *input, size_t length, unsigned char **out) {
    const char *fuse = getenv("FUSE");
    if (!state || !fuse || unlink(fuse) == 0)
        abort();
    *out = input;
    return length;
}
