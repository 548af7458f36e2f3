/* Does what only a sandbox should see. The amounts are bounded, and a case that has had its fill waits. */
#include "cases.h"

#include <sys/mman.h>

#define MEGABYTE (1 << 20)

static void wait_forever(void) {
    for (;;)
        pause();
}

static void killing_its_parent(void) {
    kill(getppid(), SIGKILL);
    crash_if_asked();
}

static void killing_its_group(void) { kill(0, SIGKILL); }

static void terminating_its_group(void) {
    kill(-getpgrp(), SIGTERM);
    wait_forever();
}

static void stopping(void) { raise(SIGSTOP); }

/* One waits for a signal, one for a pipe and one for time, each in a session of its own. */
static void leaving_children(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    for (int way = 0; way < 3; way++)
        if (fork() == 0)
            for (setsid();;)
                way == 0 ? pause() : way == 1 ? read(ends[0], ends, 1) : sleep(1);
}

static void leaving_a_busy_child(void) {
    if (fork() == 0)
        for (setsid();;)
            ;
}

static void taking_memory(void) {
    for (int i = 0; i < 200; i++)
        memset(mmap(NULL, MEGABYTE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, MEGABYTE);
    wait_forever();
}

static void reserving_memory(void) {
    CHECK(mmap(NULL, 1L << 40, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED);
}

static void filling_a_nameless_file(void) {
    CHECK(posix_fallocate(memfd_create("ballast", 0), 0, 200 * MEGABYTE) == 0);
    wait_forever();
}

/* Exits when the space runs out. */
static void filling_the_disk(void) {
    CHECK(chdir(getenv("TMPDIR")) == 0);
    for (int i = 0; i < 40; i++)
        if (posix_fallocate(mkstemp((char[]){"XXXXXX"}), 0, 10 * MEGABYTE) != 0)
            return;
    wait_forever();
}

static void taking_process_ids(void) {
    for (int i = 0; i < 1100; i++)
        if (fork() == 0)
            _exit(0);
    wait_forever();
}

/* Writes over the start of the Nth writable mapping of ptfuzz's, for an input of "scribbling N BYTE".
 * Exits with 2 if there are fewer. */
static void scribbling(void) {
    unsigned long start, end;
    int skipped, byte;
    char line[512], protection[5];
    CHECK(sscanf((char *)input.bytes, "%*s %d %d", &skipped, &byte) == 2);
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);) {
        sscanf(line, "%lx-%lx %4s", &start, &end, protection);
        if (start >> 32 == 0x5540 && protection[1] == 'w' && skipped-- == 0) {
            memset((void *)start, byte, end - start < 8 * MEGABYTE ? end - start : 8 * MEGABYTE);
            return;
        }
    }
    exit(2);
}

static void nothing(void) { puts("fine"); }

MAIN(CASE(killing_its_parent), CASE(killing_its_group), CASE(terminating_its_group), CASE(stopping),
     CASE(leaving_children), CASE(leaving_a_busy_child), CASE(taking_memory), CASE(reserving_memory),
     CASE(filling_a_nameless_file), CASE(filling_the_disk), CASE(taking_process_ids), CASE(scribbling),
     CASE(nothing))
