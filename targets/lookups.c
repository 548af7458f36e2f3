/* Looks at the files in $FOLDER, after it has read its input, in the ways that the input's letters name.
 * The folder holds "file", and "link", which leads to "absent". */
#include "sample.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/stat.h>

static const char *in_folder(const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("FOLDER"), name);
    return path;
}

/* Reads only a part, and so leaves an offset behind. */
static int show(int fd) {
    char bytes[4] = "";
    struct stat status;
    if (fd < 0)
        return printf("error %d\n", errno), fd;
    CHECK(fstat(fd, &status) == 0 && read(fd, bytes, 3) >= 0);
    printf("%d: %ld bytes, %s, flags %x %x\n", fd, status.st_size, bytes, fcntl(fd, F_GETFL), fcntl(fd, F_GETFD));
    return fd;
}

static int open_file(void) { return open(in_folder("file"), O_RDONLY); }

static void create(const char *name) {
    int fd = creat(in_folder(name), 0600);
    CHECK(write(fd, "new", 3) == 3 && close(fd) == 0);
}

static void act(char letter) {
    struct stat status;
    int fd, count = 0;
    switch (letter) {
    case 'r': close(show(open_file())); break;
    case 'k': show(open_file()); break;
    case 'e': close(show(open(in_folder("file"), O_RDONLY | O_CLOEXEC))); break;
    case 'd': fd = open_file(), show(dup(fd)), close(fd); break;
    case 'f': fd = open_file(), fcntl(fd, F_SETFL, O_NONBLOCK), close(show(fd)); break;
    case 'l': fd = open_file(), printf("lock %d\n", flock(fd, LOCK_EX | LOCK_NB)), close(fd); break;
    case 'a': close(show(open(in_folder("absent"), O_RDONLY))); break;
    case 's': printf("%d %d\n", stat(in_folder("link"), &status), lstat(in_folder("link"), &status)); break;
    case 'p':
        fd = open(in_folder(""), O_PATH);
        close(show(openat(fd, "file", O_RDONLY))), close(show(openat(fd, "absent", O_RDONLY))), close(fd);
        break;
    case 'n':
        for (DIR *list = opendir("/proc/self/fd"); readdir(list);)
            count++;
        fprintf(stderr, "%d\n", count);
        break;
    case 'C': create("absent"); break;
    case 'W': create("file"); break;
    case 'U': unlink(in_folder("file")), create("file"); break;
    }
}

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    for (size_t i = 0; i < input.length; i++)
        act(input.bytes[i]);
    return 0;
}
