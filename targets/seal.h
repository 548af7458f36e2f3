/* The header of the format that sealed.c reads and mutator.c writes. */
#include <stddef.h>

struct seal {
    char magic[4];
    unsigned hash;
};

static inline struct seal seal_of(const unsigned char *body, size_t length) {
    struct seal seal = {{'S', 'E', 'A', 'L'}, 1};
    while (length--) seal.hash = seal.hash * 33 + *body++;
    return seal;
}
