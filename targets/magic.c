/* Aborts on the prefix "AFL". Each byte has a branch of its own, so coverage leads the way. */
#include "sample.h"

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    volatile unsigned char *bytes = input.bytes;
    if (bytes[0] == 'A')
        if (bytes[1] == 'F')
            if (bytes[2] == 'L')
                abort();
    return 0;
}
