/* A custom mutator for sealed.c with every function of AFL++'s interface. It prints the name of each that was called. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "seal.h"

#define CALLED() do { static int said; if (!said++) printf("%s\n", __func__); } while (0)

struct state {
    unsigned seed;
    const char *word;
    unsigned char *whole; /* The fuzzer's buffer, during a trim. */
    size_t kept;
    unsigned char out[256];
};

void *afl_custom_init(void *afl, unsigned seed) {
    CALLED();
    struct state *state = calloc(1, sizeof *state);
    state->seed = seed + *(unsigned *)afl;
    return state;
}

void afl_custom_deinit(struct state *state) {
    CALLED();
    fflush(stdout);
    free(state);
}

size_t afl_custom_post_process(struct state *state, unsigned char *body, size_t length, unsigned char **out) {
    CALLED();
    if (length > sizeof state->out / 2 || memchr(body, '!', length)) return 0;
    struct seal seal = seal_of(body, length);
    memcpy(state->out, &seal, sizeof seal);
    memcpy(state->out + sizeof seal, body, length);
    *out = state->out;
    return sizeof seal + length;
}

#ifndef ONLY_POST_PROCESS
void afl_custom_splice_optout(void) {}

unsigned afl_custom_fuzz_count(void) {
    CALLED();
    return 3;
}

size_t afl_custom_fuzz(struct state *state, unsigned char *body, size_t length, unsigned char **out,
                       unsigned char *other, size_t other_length, size_t limit) {
    CALLED();
    if (other || other_length || length > limit) abort();
    static const char *const words[] = {"", "!", "list", "bug"};
    state->word = words[rand_r(&state->seed) % (body[0] == '(' ? 4 : 3)];
    *out = body;
    return *state->word ? snprintf((char *)body, limit, "(%s)", state->word) : 0;
}

const char *afl_custom_describe(struct state *state) {
    CALLED();
    return state->word;
}

unsigned char afl_custom_havoc_mutation_probability(void) {
    CALLED();
    return 50;
}

size_t afl_custom_havoc_mutation(void *state, unsigned char *body, size_t length, unsigned char **out) {
    CALLED();
    *out = body;
    return state ? length : 0;
}

unsigned char afl_custom_queue_get(void *state, const char *file) {
    CALLED();
    if (!state || access(file, R_OK) != 0) abort();
    return 1;
}

unsigned char afl_custom_queue_new_entry(void *state, const char *file, const char *parent) {
    CALLED();
    if (!state || access(file, R_OK) != 0 || (parent && access(parent, R_OK) != 0)) abort();
    return 0;
}

/* Takes off the last byte for as long as that makes no difference, down to two. */
int afl_custom_init_trim(struct state *state, unsigned char *body, size_t length) {
    CALLED();
    state->whole = body;
    state->kept = length;
    return length > 2;
}

size_t afl_custom_trim(struct state *state, unsigned char **out) {
    CALLED();
    *out = state->whole;
    return --state->kept;
}

int afl_custom_post_trim(struct state *state, unsigned char is_kept) {
    CALLED();
    return !is_kept || state->kept == 2;
}
#endif
