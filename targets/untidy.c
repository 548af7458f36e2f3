/* Treats its input, its folder and its descriptors roughly. Each case first checks that no earlier run did. */
#include "cases.h"

#include <limits.h>
#include <sys/stat.h>

static char *beside(const char *path, const char *suffix) {
    char *joined;
    CHECK(asprintf(&joined, "%s%s", path, suffix) > 0);
    return joined;
}

/* Only a real file, with the input in it and a link to it, passes. */
static const char *real_input(void) {
    static char path[PATH_MAX];
    struct stat status;
    CHECK(realpath(input_path, path) && stat(path, &status) == 0);
    CHECK(S_ISREG(status.st_mode) && status.st_nlink == 1 && (size_t)status.st_size == input.length);
    return path;
}

static void deleting_the_input(void) {
    CHECK(unlink(real_input()) == 0);
    crash_if_asked();
}

static void renaming_the_input(void) {
    const char *path = real_input(), *other = beside(path, ".old");
    CHECK(access(other, F_OK) < 0 && rename(path, other) == 0);
    crash_if_asked();
}

static void overwriting_the_input(void) {
    CHECK(write(open(real_input(), O_WRONLY | O_APPEND), "tail", 4) == 4);
    crash_if_asked();
}

static void output_beside_the_input(void) {
    CHECK(write(open(beside(real_input(), ".out"), O_WRONLY | O_CREAT | O_EXCL, 0600), "x", 1) == 1);
    crash_if_asked();
}

static void the_input_by_its_descriptor(void) {
    char path[32], start[3];
    sprintf(path, "/dev/fd/%d", open(input_path, O_RDONLY));
    CHECK(read(open(path, O_RDONLY), start, 3) == 3 && !memcmp(start, "the", 3));
    crash_if_asked();
}

static void temporary_files(void) {
    char *folder = beside(getenv("TMPDIR"), "/work");
    CHECK(mkdir(folder, 0700) == 0 && write(mkstemp(beside(folder, "/XXXXXX")), "x", 1) == 1);
    crash_if_asked();
    raise(SIGKILL);
}

static void flooding_stdout(void) {
    static char plenty[1 << 16];
    for (int i = 0; i < 32; i++)
        CHECK(fwrite(plenty, sizeof plenty, 1, stdout) == 1);
    crash_if_asked();
}

static void leaking_descriptors(void) {
    struct stat status;
    for (int count = 0, fd; count < 1100 && (fd = open("/dev/null", O_RDONLY)) >= 0; count++)
        CHECK(fstat(fd, &status) == 0 && S_ISCHR(status.st_mode));
    crash_if_asked();
}

MAIN(CASE(deleting_the_input), CASE(renaming_the_input), CASE(overwriting_the_input),
     CASE(output_beside_the_input), CASE(the_input_by_its_descriptor), CASE(temporary_files),
     CASE(flooding_stdout), CASE(leaking_descriptors))
