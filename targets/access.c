/* Gets at its input in every usual way, and prints what each one saw. */
#include "sample.h"

#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

static void show(const char *way, const void *bytes, long length) {
    unsigned hash = 0;
    for (long i = 0; i < length; i++)
        hash = hash * 31 + ((const unsigned char *)bytes)[i];
    printf("%s: %ld bytes, hash %x\n", way, length, hash);
}

static void by_name(const char *path) {
    struct stat status;
    CHECK(stat(path, &status) == 0 && access(path, R_OK) == 0);
    printf("stat: %ld bytes, regular %d\n", (long)status.st_size, S_ISREG(status.st_mode));

    char bytes[16];
    FILE *file = fopen(path, "rb");
    CHECK(file != NULL && fseek(file, 0, SEEK_END) == 0);
    printf("ftell: %ld\n", ftell(file));
    rewind(file);
    show("fread", bytes, fread(bytes, 1, sizeof bytes, file));
    fclose(file);
}

static void by_mapping(int fd, long size) {
    char *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    if (mapped == MAP_FAILED)
        return;
    /* The rest of the last page is zeros, whatever an earlier, longer input held. */
    show("mmap", mapped, (size + 4095) & ~4095);
    mapped[0]++;
}

int main(int argc, char **argv) {
    if (argc > 1)
        by_name(argv[1]);
    int fd = open_input(argc, argv), unread = -1;
    struct stat status;
    CHECK(fstat(fd, &status) == 0);
    static char bytes[1 << 16];
    show("up to the last offset", bytes, pread(fd, bytes, 1, INT64_MAX - 1));
    show("beyond it", bytes, pread(fd, bytes, 1, INT64_MAX));
    by_mapping(fd, status.st_size);

    show("read", bytes, read(fd, bytes, 3));
    show("pread", bytes, pread(fd, bytes, 5, 1));
    show("dup", bytes, read(dup(fd), bytes, 2));
    show("readv", bytes, readv(fd, (struct iovec[]){{bytes, 2}, {bytes + 2, 3}}, 2));
    ioctl(fd, FIONREAD, &unread);
    printf("offset %ld, unread %d, terminal %d\n", (long)lseek(fd, 0, SEEK_CUR), unread, isatty(fd));
    show("rest", bytes, read(fd, bytes, sizeof bytes));
    printf("from the end: %ld\n", (long)lseek(fd, -4, SEEK_END));
    show("tail", bytes, read(fd, bytes, 16));
    printf("past the end: %ld\n", (long)lseek(fd, 100, SEEK_END));
    show("nothing", bytes, read(fd, bytes, 16));
    lseek(fd, 0, SEEK_SET);
    char *volatile unwritable = (char *)"constant";
    show("bad buffer", NULL, read(fd, unwritable, 1));
    return 0;
}
