/* Passes its input to a library, which aborts on a key of two bytes. With -DKEY it is that library. */
#include "sample.h"

#ifdef KEY
void gate(const volatile unsigned char *bytes) {
    if (bytes[0] == KEY[0])
        CHECK(bytes[1] != KEY[1]);
}
#else
void gate(const unsigned char *bytes);

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    gate(input.bytes);
    return 0;
}
#endif
