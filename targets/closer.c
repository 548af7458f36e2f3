/* Closes every descriptor, one at a time and as a range. With -DEARLY it first does so, sparing the
 * standard three, before it reads its input. */
#include "sample.h"

#include <sys/syscall.h>

static void close_from(int first) {
    for (int fd = first; fd < 1100; fd++)
        close(fd);
    syscall(SYS_close_range, first, ~0u, 0);
}

int main(int argc, char **argv) {
#ifdef EARLY
    close_from(3);
#endif
    struct input input = read_input(argc, argv);
    dprintf(STDOUT_FILENO, "%s\n", input.bytes);
    close_from(0);
    CHECK(write(STDOUT_FILENO, "closed", 6) < 0);
    CHECK(open("/dev/null", O_RDONLY) == 0);
    return input.length;
}
