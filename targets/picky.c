/* Takes only a file that ends in .pic, or stdin through stdio up to its end. Aborts on "ok". */
#include "sample.h"

int main(int argc, char **argv) {
    const char *extension = argc > 1 ? strrchr(argv[1], '.') : ".pic";
    if (!extension || strcmp(extension, ".pic"))
        return fputs("not a .pic file\n", stderr), 2;
    FILE *file = argc > 1 ? fopen(argv[1], "r") : stdin;
    int length = 0;
    for (int byte, last = 0; (byte = getc(file)) != EOF; last = byte, length++)
        if (last == 'o' && length == 1 && byte == 'k')
            abort();
    return length;
}
