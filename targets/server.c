/* One protocol, served in each of the ways that daemons do:  server STYLE SOCKET [SWITCH]...
 *
 * STYLE    blocking, select, poll, epoll, epoll-edge, threads, forks, pool, prefork, napping, relay, or inetd (SOCKET is ignored)
 * SOCKET   tcp:PORT, udp:PORT        every IPv4 address; tcp:PORT@ADDRESS binds one, IPv4 or IPv6
 *          tcp6:PORT, udp6:PORT      IPv6 only; tcp46:PORT and udp46:PORT take IPv4 as well
 *          unix:PATH, unixgram:PATH  a stream or datagram socket; a PATH that starts with @ is abstract
 *          systemd                   descriptor 3
 * SWITCH   background, pid=FILE, user=ID, log=FILE, options, timer (SIGALRM and timeouts), housekeeper (a thread),
 *          drowsy (the relay's worker sleeps long), restless (the housekeeper hardly does),
 *          forks=N (how many it takes to get into the background)
 *
 * A datagram socket is one client, which a style that has workers hands to one of them. */
#include "server_protocol.h"

#include <grp.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/time.h>
#include <sys/un.h>
#include <sys/wait.h>

enum { WORKERS = 3, MAX_FD = 256, TICK_MS = 100 };

static char **switches;
static int listener, datagrams, timeout_ms = -1;
static struct client *clients[MAX_FD];
static volatile sig_atomic_t ticks;

/* What follows `prefix` in `text`, or null. */
static const char *after(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) ? NULL : text + strlen(prefix);
}

static const char *given(const char *name) {
    for (char **next = switches; *next; next++)
        if (after(*next, name))
            return after(*next, name);
    return NULL;
}

static int must(int result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}

static int option(int fd, int level, int name) {
    int value;
    must(getsockopt(fd, level, name, &value, &(socklen_t){sizeof value}), "getsockopt");
    return value;
}

static void set_option(int fd, int level, int name, int value) {
    must(setsockopt(fd, level, name, &value, sizeof value), "setsockopt");
}

static int open_listener(const char *name) {
    if (!strcmp(name, "systemd")) {
        CHECK(getenv("LISTEN_PID") && atoi(getenv("LISTEN_PID")) == getpid() && atoi(getenv("LISTEN_FDS")) == 1);
        return 3;
    }
    CHECK(strchr(name, ':'));
    const char *place = strchr(name, ':') + 1, *host = strchr(place, '@');
    int type = after(name, "udp") || after(name, "unixgram") ? SOCK_DGRAM : SOCK_STREAM;
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
    } address;
    memset(&address, 0, sizeof address);
    socklen_t length = sizeof address.v6;
    if (after(name, "unix")) {
        address.local.sun_family = AF_UNIX;
        strncpy(address.local.sun_path, place, sizeof address.local.sun_path - 1);
        length = offsetof(struct sockaddr_un, sun_path) + strlen(place);
        if (*place == '@')
            address.local.sun_path[0] = 0;
    } else if (name[3] != ':' || (host && strchr(host, ':'))) {
        address.v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(atoi(place))};
        CHECK(!host || inet_pton(AF_INET6, host + 1, &address.v6.sin6_addr));
    } else {
        address.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(atoi(place))};
        CHECK(!host || inet_pton(AF_INET, host + 1, &address.v4.sin_addr));
        length = sizeof address.v4;
    }
    int fd = must(socket(address.any.sa_family, type, 0), "socket");
    if (address.any.sa_family == AF_INET6)
        set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, name[3] != '4');
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    must(bind(fd, &address.any, length), "bind");
    if (type == SOCK_STREAM)
        must(listen(fd, 16), "listen");
    return fd;
}

static void tune(int fd) {
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    CHECK(option(fd, SOL_SOCKET, SO_KEEPALIVE) == 1 && option(fd, SOL_SOCKET, SO_ERROR) == 0);
    CHECK(option(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM);
    if (option(fd, SOL_SOCKET, SO_DOMAIN) != AF_UNIX) {
        set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        CHECK(option(fd, IPPROTO_TCP, TCP_NODELAY) == 1);
    }
}

/* Null if the socket does not block and nobody is there. */
static struct client *accept_client(int flags) {
    static _Atomic int taken;
    if (datagrams) {
        while (taken++)
            pause();
        return open_client(listener, listener, 1);
    }
    int fd;
    while ((fd = accept4(listener, NULL, NULL, flags)) < 0 && errno == EINTR)
        ;
    if (fd < 0 && errno == EAGAIN)
        return NULL;
    CHECK(fd >= 0 && fd < MAX_FD);
    if (given("options"))
        tune(fd);
    return open_client(fd, fd, 0);
}

static void *serve_client(void *client) {
    while (serve_message(client) != CLOSED)
        ;
    close_client(client);
    return NULL;
}

static void start_thread(void *(*function)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, function, argument) == 0 && pthread_detach(thread) == 0);
}

static void serve_blocking(void) {
    for (;;)
        serve_client(accept_client(0));
}

static void prepare_event_loop(void) {
    fcntl(listener, F_SETFL, O_NONBLOCK);
    if (datagrams)
        clients[listener] = accept_client(0);
}

/* Serves a readable descriptor: once, or until it is drained. Gives a new connection's descriptor, or -1. */
static int on_readable(int fd, int drain) {
    if (!clients[fd]) {
        struct client *client = accept_client(SOCK_NONBLOCK);
        return client ? (clients[client->in] = client)->in : -1;
    }
    enum served served;
    while ((served = serve_message(clients[fd])) == ANSWERED && drain)
        ;
    if (served == CLOSED) {
        close_client(clients[fd]);
        clients[fd] = NULL;
    }
    return -1;
}

static void serve_select(void) {
    for (prepare_event_loop();;) {
        fd_set readable;
        FD_ZERO(&readable);
        for (int fd = 0; fd < MAX_FD; fd++)
            if (fd == listener || clients[fd])
                FD_SET(fd, &readable);
        if (select(MAX_FD, &readable, NULL, NULL, timeout_ms < 0 ? NULL : &(struct timeval){0, timeout_ms * 1000}) > 0)
            for (int fd = 0; fd < MAX_FD; fd++)
                if (FD_ISSET(fd, &readable))
                    on_readable(fd, 0);
    }
}

static void serve_poll(void) {
    for (prepare_event_loop();;) {
        struct pollfd watched[MAX_FD];
        int count = 0;
        for (int fd = 0; fd < MAX_FD; fd++)
            if (fd == listener || clients[fd])
                watched[count++] = (struct pollfd){fd, POLLIN, 0};
        if (poll(watched, count, timeout_ms) > 0)
            while (count--)
                if (watched[count].revents)
                    on_readable(watched[count].fd, 0);
    }
}

static void serve_epoll(unsigned edge) {
    int set = epoll_create1(0);
    prepare_event_loop();
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, listener, &(struct epoll_event){EPOLLIN | edge, {.fd = listener}}) == 0);
    for (;;) {
        struct epoll_event events[8];
        for (int count = epoll_wait(set, events, 8, timeout_ms), fd; count-- > 0;)
            while ((fd = on_readable(events[count].data.fd, edge != 0)) >= 0)
                CHECK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN | edge, {.fd = fd}}) == 0);
    }
}

static void serve_level(void) { serve_epoll(0); }
static void serve_edge(void) { serve_epoll(EPOLLET); }

static void serve_threads(void) {
    for (;;)
        start_thread(serve_client, accept_client(0));
}

static void serve_forks(void) {
    for (signal(SIGCHLD, SIG_IGN);;) {
        struct client *client = accept_client(0);
        if (must(fork(), "fork") == 0) {
            serve_client(client);
            _exit(0);
        }
        close_client(client);
    }
}

static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t pool_changed = PTHREAD_COND_INITIALIZER;
static struct client *waiting_client;

/* Waits until the pool's one place is full or empty, the opposite of `client`, and swaps the two. */
static struct client *exchange(struct client *client) {
    pthread_mutex_lock(&pool_lock);
    while (!client == !waiting_client)
        pthread_cond_wait(&pool_changed, &pool_lock);
    struct client *taken = waiting_client;
    waiting_client = client;
    pthread_cond_broadcast(&pool_changed);
    pthread_mutex_unlock(&pool_lock);
    return taken;
}

static void *work_in_pool(void *unused) {
    for (;;)
        serve_client(exchange(NULL));
    return unused;
}

static void serve_pool(void) {
    for (int worker = 0; worker < WORKERS; worker++)
        start_thread(work_in_pool, NULL);
    for (;;)
        exchange(accept_client(0));
}

/* The master replaces a worker that dies. */
static void serve_prefork(void) {
    for (int missing = datagrams ? 1 : WORKERS;; missing += wait(NULL) > 0)
        for (; missing; missing--)
            if (must(fork(), "fork") == 0)
                serve_blocking();
}

/* Looks for connections and messages between sleeps. */
static void serve_napping(void) {
    for (fcntl(listener, F_SETFL, O_NONBLOCK);;) {
        struct client *client;
        while (!(client = accept_client(SOCK_NONBLOCK)))
            poll(NULL, 0, 60);
        while (serve_message(client) != CLOSED)
            usleep(10000);
        close_client(client);
    }
}

static struct client *_Atomic handed_over;

static void *look_for_work(void *unused) {
    for (;; usleep(given("drowsy") ? 200000 : 10000))
        if (handed_over)
            serve_client(handed_over), handed_over = NULL;
    return unused;
}

/* Nothing wakes its worker. */
static void serve_relay(void) {
    for (start_thread(look_for_work, NULL);;)
        handed_over = accept_client(0);
}

static void serve_inetd(void) { serve_client(open_client(0, 1, datagrams)); }

static void tick(int signal) { ticks += signal != 0; }

static void *keep_house(void *unused) {
    for (;; ticks++)
        usleep(given("restless") ? 1000 : TICK_MS * 1000);
    return unused;
}

static void go_into_background(void) {
    if (must(fork(), "fork"))
        _exit(0);
    must(setsid(), "setsid");
    for (int forks = given("forks=") ? atoi(given("forks=")) : 2; forks > 1; forks--)
        if (must(fork(), "fork"))
            _exit(0);
    int null = must(open("/dev/null", O_RDWR), "/dev/null");
    for (int fd = 0; fd < 3; fd++)
        dup2(null, fd);
    close(null);
    must(chdir("/"), "chdir");
}

static void apply_switches(void) {
    const char *value;
    /* As with a real daemon, a pid file that is there already means that another one runs. */
    int pid_fd = (value = given("pid=")) ? must(open(value, O_WRONLY | O_CREAT | O_EXCL, 0644), value) : -1;
    if ((value = given("log=")))
        log_fd = must(open(value, O_WRONLY | O_CREAT | O_APPEND, 0644), value);
    if (given("background"))
        go_into_background();
    if (pid_fd >= 0) {
        dprintf(pid_fd, "%d\n", getpid());
        close(pid_fd);
    }
    if ((value = given("user=")) && getuid() == 0) {
        CHECK(setgroups(0, NULL) == 0 && setgid(atoi(value)) == 0 && setuid(atoi(value)) == 0);
        CHECK(setuid(0) != 0);
    }
    if (given("timer")) {
        timeout_ms = TICK_MS;
        sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, TICK_MS * 1000}, {0, TICK_MS * 1000}}, NULL);
    }
    if (given("housekeeper"))
        start_thread(keep_house, NULL);
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*serve)(void);
    } styles[] = {
        {"blocking", serve_blocking}, {"select", serve_select},   {"poll", serve_poll},   {"epoll", serve_level},
        {"epoll-edge", serve_edge},   {"threads", serve_threads}, {"forks", serve_forks}, {"pool", serve_pool},
        {"prefork", serve_prefork},   {"inetd", serve_inetd},     {"napping", serve_napping},
        {"relay", serve_relay},
    };
    for (size_t style = 0; argc > 2 && style < sizeof styles / sizeof *styles; style++) {
        if (strcmp(argv[1], styles[style].name))
            continue;
        switches = argv + 3;
        listener = styles[style].serve == serve_inetd ? 0 : open_listener(argv[2]);
        datagrams = option(listener, SOL_SOCKET, SO_TYPE) == SOCK_DGRAM;
        apply_switches();
        styles[style].serve();
        return 0;
    }
    fputs("usage: server STYLE SOCKET [SWITCH]...\n", stderr);
    return 2;
}
