/* Tries to damage the file "victim" in the folder $VANDAL_FOLDER, in the ways that the input's letters
 * name. If $VANDAL_EARLY holds letters, it tries those before it reads its input. */
#include "sample.h"

#include <sys/mman.h>
#include <sys/stat.h>

static int overwrite(int flags) { return write(open("victim", O_WRONLY | flags), "gone", 4); }

static int overwrite_through_mapping(void) {
    char *bytes = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, open("victim", O_RDWR), 0);
    return bytes == MAP_FAILED ? -1 : ++*bytes;
}

static int damage(char way) {
    switch (way) {
    case 'w': return overwrite(0);
    case 'a': return overwrite(O_APPEND);
    case 'm': return overwrite_through_mapping();
    case 't': return truncate("victim", 1);
    case 'd': return unlink("victim");
    case 'r': return rename("victim", "renamed");
    case 'c': return chmod("victim", 0777);
    case 'f': return fchmod(open("victim", O_RDONLY), 0777);
    case 'u': return utimensat(AT_FDCWD, "victim", (struct timespec[2]){{1, 0}, {1, 0}}, 0);
    case 'l': return link("victim", "linked");
    case 'n': return creat("new", 0600);
    default: return -1;
    }
}

static void vandalise(const char *ways) {
    CHECK(getenv("VANDAL_FOLDER") && chdir(getenv("VANDAL_FOLDER")) == 0);
    for (; ways && *ways; ways++)
        printf("%c: %s\n", *ways, damage(*ways) < 0 ? "refused" : "done");
}

int main(int argc, char **argv) {
    vandalise(getenv("VANDAL_EARLY"));
    struct input input = read_input(argc, argv);
    vandalise((char *)input.bytes);
    return 0;
}
