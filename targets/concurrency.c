/* Threads that wait for each other in every usual way, and coroutines. */
#include "cases.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>
#include <ucontext.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static atomic_int flag;
static int turn, ends[2];

static pthread_t start(void *(*work)(void *), long argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, (void *)argument) == 0);
    return thread;
}

static long join(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return (long)result;
}

static void *take_turns(void *own) {
    pthread_mutex_lock(&lock);
    for (int round = 0; round < 3; round++) {
        while (turn % 4 != (long)own)
            pthread_cond_wait(&changed, &lock);
        printf("%d:%ld ", turn++, (long)own);
        sched_yield();
        pthread_cond_broadcast(&changed);
    }
    if (turn == 12)
        crash_if_asked();
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void condition_variables(void) {
    pthread_t threads[4];
    for (int i = 3; i >= 0; i--)
        threads[i] = start(take_turns, i);
    for (int i = 0; i < 4; i++)
        join(threads[i]);
}

static void *answer_spinning(void *unused) {
    while (flag != 1)
        DAWDLE();
    crash_if_asked();
    flag = 2;
    return unused;
}

static void spin_loops(void) {
    pthread_t thread = start(answer_spinning, 0);
    flag = 1;
    while (flag != 2)
        DAWDLE();
    join(thread);
}

static void *raise_flag_after(void *micros) {
    usleep((long)micros);
    flag = 1;
    return NULL;
}

static void spinning_for_a_sleeper(void) {
    start(raise_flag_after, 2000);
    while (!flag)
        DAWDLE();
    crash_if_asked();
}

static void yielding_to_a_sleeper(void) {
    start(raise_flag_after, 2000);
    while (!flag)
        sched_yield();
    crash_if_asked();
}

static void *compute(void *unused) {
    for (volatile int i = 0; i < 60000; i++)
        DAWDLE();
    pthread_mutex_lock(&lock);
    flag = 1;
    pthread_cond_signal(&changed);
    pthread_mutex_unlock(&lock);
    return unused;
}

static void a_watchdog_stays_quiet(void) {
    struct timespec deadline = {time(NULL) + 100, 0};
    pthread_mutex_lock(&lock);
    pthread_t thread = start(compute, 0);
    while (!flag)
        CHECK(pthread_cond_timedwait(&changed, &lock, &deadline) == 0);
    pthread_mutex_unlock(&lock);
    join(thread);
    crash_if_asked();
}

static void *drain(void *unused) {
    unsigned char buffer[5000];
    long total = (long)unused;
    for (ssize_t length; (length = read(ends[0], buffer, sizeof buffer)) > 0;)
        total += length;
    return (void *)total;
}

static void writes_larger_than_a_pipe(void) {
    static char plenty[400000];
    for (int is_socket = 0; is_socket < 2; is_socket++) {
        CHECK((is_socket ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends) : pipe(ends)) == 0);
        pthread_t reader = start(drain, 0);
        CHECK(write(ends[1], plenty, sizeof plenty) == sizeof plenty);
        CHECK(writev(ends[1], (struct iovec[]){{plenty, 5}, {plenty, 300000}}, 2) == 300005);
        close(ends[1]);
        CHECK(join(reader) == 700005);
    }
    crash_if_asked();
}

static void *wait_forever(void *unused) {
    for (;;)
        pause();
    return unused;
}

static void cancelling(void) {
    pthread_t thread = start(wait_forever, 0);
    usleep(1000);
    CHECK(pthread_cancel(thread) == 0 && join(thread) == (long)PTHREAD_CANCELED);
    crash_if_asked();
}

static void *outlive(void *first) {
    join((pthread_t)first);
    crash_if_asked();
    puts("last");
    return NULL;
}

static void the_first_thread_leaves_first(void) {
    start(outlive, (long)pthread_self());
    pthread_exit(NULL);
}

static void *run_shell(void *unused) {
    printf("%d\n", WEXITSTATUS(system("exit 7")));
    return unused;
}

static void a_thread_starts_a_process(void) {
    start(wait_forever, 0);
    join(start(run_shell, 0));
    crash_if_asked();
}

#ifdef __GLIBC__
static ucontext_t caller, coroutine;

static void produce(void) {
    for (turn = 1; turn < 300; turn++)
        swapcontext(&coroutine, &caller);
    crash_if_asked();
}

static void coroutines(void) {
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, produce, 0);
    while (turn < 300)
        swapcontext(&caller, &coroutine), flag += turn;
    printf("%d\n", flag);
}
#else
static void coroutines(void) { crash_if_asked(); }
#endif

MAIN(CASE(condition_variables), CASE(spin_loops), CASE(spinning_for_a_sleeper), CASE(yielding_to_a_sleeper),
     CASE(a_watchdog_stays_quiet), CASE(writes_larger_than_a_pipe), CASE(cancelling),
     CASE(the_first_thread_leaves_first), CASE(a_thread_starts_a_process), CASE(coroutines))
