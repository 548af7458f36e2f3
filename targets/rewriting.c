/* Writes machine code and runs it. */
#include "cases.h"

#include <sys/mman.h>

typedef int function(void);

static unsigned char *map_page(int protection, int flags, int fd) {
    unsigned char *page = mmap(NULL, 4096, protection, flags, fd, 0);
    CHECK(page != MAP_FAILED);
    return page;
}

/* mov $value, %eax; ret */
static void emit(unsigned char *at, int value) {
    at[0] = 0xb8, at[5] = 0xc3;
    memcpy(at + 1, &value, 4);
}

static OPAQUE int call(void *code) { return ((function *)code)(); }

static void writable_and_executable(void) {
    unsigned char *page = map_page(PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    for (int value = input.length; value < (int)input.length + 20; value++) {
        emit(page, value);
        CHECK(call(page) == value);
    }
    crash_if_asked();
}

static void writable_or_executable(void) {
    unsigned char *page = map_page(PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    for (int value = 0; value < 3; value++) {
        mprotect(page, 4096, PROT_READ | PROT_WRITE);
        emit(page, value);
        mprotect(page, 4096, PROT_READ | PROT_EXEC);
        CHECK(call(page) == value);
    }
    /* The last fault is a call to code that has gone. */
    munmap(page, 4096);
    if (strchr((char *)input.bytes, '!'))
        call(page);
}

static void two_views_of_one_page(void) {
    int fd = memfd_create("code", 0);
    CHECK(ftruncate(fd, 4096) == 0);
    unsigned char *written = map_page(PROT_WRITE, MAP_SHARED, fd);
    unsigned char *run = map_page(PROT_READ | PROT_EXEC, MAP_SHARED, fd);
    for (int value = 0; value < 3; value++) {
        emit(written, value);
        CHECK(call(run) == value);
    }
    crash_if_asked();
}

int patchable(void);
__asm__(".text; .balign 16; patchable: mov $1000, %eax; ret");

static void patching_itself(void) {
    function *volatile target = patchable;
    CHECK(patchable() == 1000 && target() == 1000);
    CHECK(mprotect((void *)((long)target & -4096), 4096, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    emit((unsigned char *)target, 7);
    CHECK(patchable() == 7 && target() == 7);
    crash_if_asked();
}

MAIN(CASE(writable_and_executable), CASE(writable_or_executable), CASE(two_views_of_one_page),
     CASE(patching_itself))
