/* `hoarder WHAT COUNT` has so many files, locks or wiped mappings when it reads its input. */
#include "sample.h"

#include <sys/mman.h>

int main(int argc, char **argv) {
    CHECK(argc == 3);
    int count = atoi(argv[2]);
    if (!strcmp(argv[1], "files")) {
        for (int open_files = 3; open_files < count; open_files++)
            CHECK(open("/dev/null", O_RDONLY) >= 0);
    } else if (!strcmp(argv[1], "locks")) {
        int file = fileno(tmpfile());
        /* With gaps, since the kernel joins neighbours. */
        for (int i = 0; i < count; i++)
            CHECK(!fcntl(file, F_SETLK, &(struct flock){.l_type = F_WRLCK, .l_start = 2 * i, .l_len = 1}));
    } else {
        for (int i = 0; i < count; i++) {
            char *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            CHECK(!madvise(pages, 4096, MADV_WIPEONFORK));
        }
    }
    return getchar() == 'x';
}
