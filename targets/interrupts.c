/* Timers and signals that arrive while the program is busy or waiting. */
#include "cases.h"

#include <setjmp.h>
#include <sys/time.h>
#include <time.h>

static volatile sig_atomic_t seen, sum;
static sigjmp_buf way_out;

static void count(int number, siginfo_t *info, void *context) {
    (void)context;
    seen++;
    if (number >= SIGRTMIN)
        sum = sum * 10 + info->si_value.sival_int;
    if (number == SIGUSR2)
        siglongjmp(way_out, 1);
}

static void catch(int number) {
    sigaction(number, &(struct sigaction){.sa_sigaction = count, .sa_flags = SA_SIGINFO}, NULL);
}

static void repeat(int timer, int micros) { setitimer(timer, &(struct itimerval){{0, micros}, {0, micros}}, NULL); }

static void start_timer(int number) {
    timer_t timer;
    catch(number);
    CHECK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = number}, &timer) == 0);
    CHECK(timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1000000}}, NULL) == 0);
}

static OPAQUE unsigned long step(unsigned long value) { return value % 2 ? 3 * value + 1 : value / 2; }

/* Calls, returns, flags and vector registers must all survive wherever a signal lands. */
static void a_busy_loop(void) {
    unsigned long (*volatile indirect)(unsigned long) = step;
    catch(SIGALRM);
    repeat(ITIMER_REAL, 300);
    while (seen < 20) {
        double steps = 0;
        for (unsigned long value = 27; value != 1; value = indirect(value))
            steps += 0.5;
        CHECK(steps == 55.5);
    }
    repeat(ITIMER_REAL, 0);
    crash_if_asked();
}

static void a_profiling_timer(void) {
    catch(SIGPROF);
    repeat(ITIMER_PROF, 1000);
    while (seen < 2)
        DAWDLE();
    crash_if_asked();
}

static void jumping_out_of_a_loop(void) {
    if (!sigsetjmp(way_out, 1))
        for (start_timer(SIGUSR2);;)
            ;
    crash_if_asked();
}

static void an_interrupted_read(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    catch(SIGALRM);
    repeat(ITIMER_REAL, 2000);
    CHECK(read(ends[0], ends, 1) < 0 && errno == EINTR);
    repeat(ITIMER_REAL, 0);
    crash_if_asked();
}

static void queued_signals(void) {
    sigset_t all, before;
    sigfillset(&all);
    catch(SIGRTMIN);
    sigprocmask(SIG_BLOCK, &all, &before);
    for (int value = 1; value <= 3; value++)
        sigqueue(getpid(), SIGRTMIN, (union sigval){value});
    sigprocmask(SIG_SETMASK, &before, NULL);
    CHECK(sum == 123);
    crash_if_asked();
}

MAIN(CASE(a_busy_loop), CASE(a_profiling_timer), CASE(jumping_out_of_a_loop), CASE(an_interrupted_read),
     CASE(queued_signals))
