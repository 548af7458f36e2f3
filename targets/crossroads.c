/* Costs next to nothing to run, and has an edge of its own for each of 131,072 inputs:  crossroads [FILE | tcp PORT]
 *
 * The first three bytes, as a little-endian number, pick one of 256 calls and one of 512 callees. An input that
 * has "!bug" and a digit anywhere crashes, at a place that the digit picks. */
#include "sample.h"

#include <netinet/in.h>
#include <sys/socket.h>

static unsigned char bytes[2 << 20];
static volatile int sink;
static int *volatile nowhere;

#define TIMES_8(each, n) each(n##0) each(n##1) each(n##2) each(n##3) each(n##4) each(n##5) each(n##6) each(n##7)
#define TIMES_64(each, n) \
    TIMES_8(each, n##0) TIMES_8(each, n##1) TIMES_8(each, n##2) TIMES_8(each, n##3) \
    TIMES_8(each, n##4) TIMES_8(each, n##5) TIMES_8(each, n##6) TIMES_8(each, n##7)
#define TIMES_256(each, a, b, c, d) TIMES_64(each, a) TIMES_64(each, b) TIMES_64(each, c) TIMES_64(each, d)

#define CALLEE(n) static void callee##n(void) { sink = n; }
#define CALLER(n) static void caller##n(void (*callee)(void)) { callee(); sink = n; }
#define BUG(n) static void bug##n(void) { *nowhere = n; }
#define CALLEE_NAME(n) callee##n,
#define CALLER_NAME(n) caller##n,
#define BUG_NAME(n) bug##n,

TIMES_256(CALLEE, 1, 2, 3, 4) TIMES_256(CALLEE, 5, 6, 7, 8) TIMES_256(CALLER, 1, 2, 3, 4) TIMES_8(BUG, 1)

static void (*const callees[])(void) = {TIMES_256(CALLEE_NAME, 1, 2, 3, 4) TIMES_256(CALLEE_NAME, 5, 6, 7, 8)};
static void (*const callers[])(void (*)(void)) = {TIMES_256(CALLER_NAME, 1, 2, 3, 4)};
static void (*const bugs[])(void) = {TIMES_8(BUG_NAME, 1)};

static void take(int fd) {
    size_t length = 0;
    for (ssize_t more; (more = read(fd, bytes + length, sizeof bytes - 8 - length)) > 0;)
        length += more;
    memset(bytes + length, 0, 8);
    unsigned number = bytes[0] | bytes[1] << 8 | bytes[2] << 16;
    callers[number % 256](callees[number / 256 % 512]);
    /* memchr is far quicker than memmem. */
    unsigned char *mark = memchr(bytes + 3, '!', length);
    if (mark && !memcmp(mark, "!bug", 4))
        bugs[mark[4] % 8]();
}

int main(int argc, char **argv) {
    if (argc < 3) {
        take(open_input(argc, argv));
        return 0;
    }
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[2])), {htonl(INADDR_LOOPBACK)}, {0}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 1) == 0);
    for (;;) {
        int client = accept(listener, NULL, NULL);
        take(client);
        close(client);
    }
}
