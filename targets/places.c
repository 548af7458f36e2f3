/* Needs --snapshot-at and --exit-at: it opens its input before a slow start, and never ends by itself. */
#include "sample.h"

static volatile unsigned long spent;

static OPAQUE void serve(int fd) {
    unsigned char bytes[4] = {0};
    CHECK(read(fd, bytes, sizeof bytes) >= 0);
    if (bytes[0] == '!')
        abort();
}

static OPAQUE void linger(void) {
    for (;;)
        spent++;
}

int main(int argc, char **argv) {
    int fd = open_input(argc, argv);
    while (spent < 1000)
        spent++;
    serve(fd);
    linger();
}
