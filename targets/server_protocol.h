/* The sample server's protocol. One read is one message, and its first bytes decide the reply:
 *
 *   peer           "peer ADDRESS PORT"           bulk   a megabyte of dots
 *   quit           "bye", and the connection is closed
 *   spin           none, ever                    doze   "ok N", after a sleep; "doze long" takes 0.6 s
 *   file           8 MiB by sendfile, "ok N"     more   waits for 8 more bytes, and says how many came
 *   HI, ID, GO     "ok N", but in this order on one connection the third faults
 *   anything else  "ok N"
 *
 * N counts the process's requests, so a reply shows state that an earlier run has left. */
#include "sample.h"

#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

/* Whether spin, doze and bulk exist. A campaign spends most of its time on them. */
#ifndef SLOW_COMMANDS
#define SLOW_COMMANDS 1
#endif

struct client {
    int in, out;
    int datagrams; /* Whether it is the bound socket, and each message brings its own peer. */
    int stage;
    struct sockaddr_storage peer;
    socklen_t peer_length;
};

enum served { CLOSED, ANSWERED, DRAINED };

static int log_fd = -1;
static _Atomic int requests;
static int *volatile nowhere;

static void reply(struct client *client, const char *bytes, size_t length) {
    if (client->datagrams) {
        sendto(client->out, bytes, length, 0, (struct sockaddr *)&client->peer, client->peer_length);
        return;
    }
    while (length) {
        ssize_t sent = send(client->out, bytes, length, MSG_NOSIGNAL);
        if (sent >= 0)
            bytes += sent, length -= sent;
        else if (errno == EAGAIN)
            poll(&(struct pollfd){client->out, POLLOUT, 0}, 1, -1);
        else if (errno != EINTR)
            return;
    }
}

static void say(struct client *client, const char *text) { reply(client, text, strlen(text)); }

static void describe_peer(struct client *client, char *text) {
    char host[INET6_ADDRSTRLEN] = "unix";
    if (!client->datagrams) {
        client->peer_length = sizeof client->peer;
        CHECK(getpeername(client->in, (struct sockaddr *)&client->peer, &client->peer_length) == 0);
    }
    struct sockaddr_in *v4 = (void *)&client->peer;
    struct sockaddr_in6 *v6 = (void *)&client->peer;
    int family = client->peer.ss_family;
    if (family != AF_UNIX)
        inet_ntop(family, family == AF_INET ? (void *)&v4->sin_addr : (void *)&v6->sin6_addr, host, sizeof host);
    sprintf(text, "peer %s %d\n", host, family == AF_UNIX ? 0 : ntohs(v4->sin_port));
}

/* Volatile, so that each byte has a branch of its own. */
OPAQUE static void advance(struct client *client, const volatile char *message) {
    if (client->stage == 0 && message[0] == 'H' && message[1] == 'I')
        client->stage = 1;
    else if (client->stage == 1 && message[0] == 'I' && message[1] == 'D')
        client->stage = 2;
    else if (client->stage == 2 && message[0] == 'G' && message[1] == 'O')
        *nowhere = 1;
}

/* Reads one message and answers it. */
static enum served serve_message(struct client *client) {
    char message[4096] = "", text[128];
    ssize_t length;
    do {
        client->peer_length = sizeof client->peer;
        length = client->datagrams ? recvfrom(client->in, message, sizeof message, 0,
                                              (struct sockaddr *)&client->peer, &client->peer_length)
                                   : read(client->in, message, sizeof message);
    } while (length < 0 && errno == EINTR);
    if (length < 0 && errno == EAGAIN)
        return DRAINED;
    if (length <= 0 && !client->datagrams)
        return CLOSED;

    int number = ++requests;
    if (log_fd >= 0)
        dprintf(log_fd, "request %d of %zd bytes\n", number, length);
    advance(client, message);
    if (!memcmp(message, "quit", 4)) {
        say(client, "bye\n");
        return client->datagrams ? ANSWERED : CLOSED;
    }
    if (SLOW_COMMANDS && !memcmp(message, "spin", 4))
        for (;;)
            __asm__ volatile("");
    if (SLOW_COMMANDS && !memcmp(message, "doze", 4))
        usleep(memcmp(message + 4, " long", 5) ? 2000 : 600000);
    if (SLOW_COMMANDS && !memcmp(message, "bulk", 4) && !client->datagrams) {
        memset(message, '.', sizeof message);
        for (int part = 0; part < 256; part++)
            reply(client, message, sizeof message);
        return ANSWERED;
    }
    if (SLOW_COMMANDS && !memcmp(message, "file", 4) && !client->datagrams) {
        int file = memfd_create("", 0);
        CHECK(ftruncate(file, 8 << 20) == 0 && sendfile(client->out, file, NULL, 9 << 20) == 8 << 20);
        close(file);
    }
    if (SLOW_COMMANDS && !memcmp(message, "more", 4) && !client->datagrams)
        number = recv(client->in, message, 8, MSG_WAITALL);
    if (!memcmp(message, "peer", 4))
        describe_peer(client, text);
    else
        sprintf(text, "ok %d\n", number);
    say(client, text);
    return ANSWERED;
}

static struct client *open_client(int in, int out, int datagrams) {
    struct client *client = calloc(1, sizeof *client);
    *client = (struct client){.in = in, .out = out, .datagrams = datagrams};
    if (!datagrams)
        say(client, "hello\n");
    return client;
}

static void close_client(struct client *client) {
    close(client->in);
    free(client);
}
