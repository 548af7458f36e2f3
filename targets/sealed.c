/* Reads "SEAL", a hash of the body, and the body. Aborts on a body that starts with "(bug)". */
#include "sample.h"
#include "seal.h"

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    if (input.length < sizeof(struct seal)) return 1;
    const unsigned char *body = input.bytes + sizeof(struct seal);
    struct seal expected = seal_of(body, input.length - sizeof expected);
    if (memcmp(input.bytes, &expected, sizeof expected) != 0) return 1;
    if (memcmp(body, "(bug)", 5) == 0) abort();
    if (body[0] == '(') puts("a list");
    return 0;
}
