/* Prints what differs between two ordinary runs. */
#include "cases.h"

#include <poll.h>
#include <sys/auxv.h>
#include <sys/random.h>
#include <sys/time.h>
#include <time.h>

static long nanos(clockid_t clock) {
    struct timespec now;
    CHECK(clock_gettime(clock, &now) == 0);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void clocks(void) {
    long first = nanos(CLOCK_MONOTONIC);
    CHECK(nanos(CLOCK_MONOTONIC) > first);
    printf("%ld %ld %ld %ld\n", first, nanos(CLOCK_REALTIME), (long)time(NULL), (long)clock());
}

static void random_bytes(void) {
    unsigned long words[4];
    CHECK(getrandom(&words[0], 8, 0) == 8 && read(open("/dev/urandom", O_RDONLY), &words[1], 8) == 8);
    CHECK(fread(&words[2], 8, 1, fopen("/dev/random", "r")) == 1 && words[0] != words[1] && words[1] != words[2]);
    memcpy(&words[3], (void *)getauxval(AT_RANDOM), 8);
    printf("%lx %lx %lx %lx\n", words[0], words[1], words[2], words[3]);
}

static void process_ids(void) {
    for (int i = 0; i < 3; i++) {
        pid_t child = fork();
        if (child == 0)
            exit(printf("%d of %d\n", getpid(), getppid()) < 0);
        printf("%d %d %d\n", child, status_of(child), getpgrp());
    }
}

static void addresses(void) {
    printf("%p %p %p %p\n", (void *)addresses, (void *)puts, malloc(10), __builtin_frame_address(0));
}

static void long_sleeps(void) {
    long start = nanos(CLOCK_MONOTONIC);
    sleep(86400);
    poll(NULL, 0, 86400000);
    select(0, NULL, NULL, NULL, &(struct timeval){86400, 0});
    printf("%ld\n", (nanos(CLOCK_MONOTONIC) - start) / 1000000000 / 86400);
    if (fork() == 0)
        _exit(sleep(86400));
    sleep(86400);
    wait(NULL);
}

/* The ids in a run go on from this one's. */
__attribute__((constructor)) static void use_a_helper(void) {
    if (getenv("HELPER"))
        system(":");
}

MAIN(CASE(clocks), CASE(random_bytes), CASE(process_ids), CASE(addresses), CASE(long_sleeps))
