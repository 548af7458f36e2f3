/* Sets up as a language runtime does before it reads its input, then uses all of that in each run.
 * Aborts if a run finds anything left over. With the input "seed", prints its start-up's cycle counter. */
#include "sample.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <termios.h>
#include <x86intrin.h>

static int set;

static int watch(int operation, int fd, unsigned events) {
    return epoll_ctl(set, operation, fd, &(struct epoll_event){events, {.u64 = 0xabc00000000 + fd}});
}

int main(int argc, char **argv) {
    unsigned core;
    unsigned long long seed = __rdtsc(), later = __rdtscp(&core);
    int lock[2], pair[2], counter = eventfd(3, 0), semaphore = eventfd(2, EFD_SEMAPHORE | EFD_NONBLOCK);
    set = epoll_create1(0);
    CHECK(later > seed && dup(set) >= 0 && pipe(lock) == 0 && write(lock[1], "a", 1) == 1);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
    CHECK(watch(EPOLL_CTL_ADD, counter, EPOLLIN | EPOLLONESHOT) == 0 && watch(EPOLL_CTL_ADD, pair[0], EPOLLIN) == 0);

    if (!strcmp((char *)read_input(argc, argv).bytes, "seed"))
        printf("%llx\n", seed);

    struct epoll_event events[4];
    CHECK(epoll_wait(set, events, 4, 0) == 1 && events[0].data.u64 == 0xabc00000000ULL + counter);
    CHECK(watch(EPOLL_CTL_DEL, pair[0], 0) == 0 && watch(EPOLL_CTL_ADD, lock[0], EPOLLIN) == 0);

    eventfd_t count;
    CHECK(eventfd_read(counter, &count) == 0 && count == 3 && eventfd_write(counter, 7) == 0);
    CHECK(eventfd_read(semaphore, &count) == 0 && eventfd_read(semaphore, &count) == 0);
    CHECK(eventfd_read(semaphore, &count) != 0 && eventfd_write(semaphore, 5) == 0);

    char bytes[4];
    CHECK(read(lock[0], bytes, 4) == 1 && bytes[0] == 'a' && write(lock[1], "bc", 2) == 2);
    CHECK(read(pair[0], bytes, 4) < 0 && write(pair[1], "d", 1) == 1);

    /* Nobody else holds an end open. */
    CHECK(close(lock[1]) == 0 && read(lock[0], bytes, 4) == 2 && read(lock[0], bytes, 4) == 0);
    CHECK(close(pair[1]) == 0 && read(pair[0], bytes, 4) == 1 && read(pair[0], bytes, 4) == 0);
    CHECK(tcflush(lock[0], TCIFLUSH) != 0);
    return 0;
}
