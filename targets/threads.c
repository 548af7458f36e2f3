/* Sums its input in worker threads. With -DEARLY they exist, waiting, before the input is read. */
#include "sample.h"

#include <pthread.h>
#include <semaphore.h>

#define WORKERS 3

static struct input input;
static sem_t input_ready;
static pthread_t workers[WORKERS];
static __thread size_t sum;

static void *work(void *first) {
    while (sem_wait(&input_ready) != 0)
        ;
    for (size_t i = (size_t)first; i < input.length; i += WORKERS) {
        CHECK(input.bytes[i] != '!');
        sum += input.bytes[i];
    }
    return (void *)sum;
}

static void start_workers(void) {
    sem_init(&input_ready, 0, 0);
    for (size_t i = 0; i < WORKERS; i++)
        CHECK(pthread_create(&workers[i], NULL, work, (void *)i) == 0);
}

int main(int argc, char **argv) {
#ifdef EARLY
    start_workers();
    input = read_input(argc, argv);
#else
    input = read_input(argc, argv);
    start_workers();
#endif
    for (int i = 0; i < WORKERS; i++)
        sem_post(&input_ready);
    for (int i = 0; i < WORKERS; i++) {
        void *result;
        CHECK(pthread_join(workers[i], &result) == 0);
        printf("%zu\n", (size_t)result);
    }
    return 0;
}
