/* Runs the cases in machine.S and writes the state that each left behind, as `struct record`s.
 * The input's first byte sets the flags that every case starts with. */
#include "sample.h"

#include <stdint.h>

struct record {
    char name[32];
    uint64_t words[15 + 2 + 32 + 16]; /* Registers; stack depth and flags; XMM0-15; the red zone. */
};

extern char __executable_start[], _end[];
extern struct record records[], *next_record;
extern uint64_t initial_flags;
void run_cases(int avx2, int avx512);

int main(int argc, char **argv) {
    static const int flag_bits[] = {0, 2, 4, 6, 7, 11}; /* CF, PF, AF, ZF, SF, OF */
    unsigned choice = read_input(argc, argv).bytes[0];
    for (int i = 0; i < 6; i++)
        initial_flags |= (uint64_t)(choice >> i & 1) << flag_bits[i];

    run_cases(__builtin_cpu_supports("avx2"), __builtin_cpu_supports("avx512f"));

    /* Addresses become offsets, so that the output is the same wherever the program is loaded. */
    uint64_t base = (uintptr_t)__executable_start, size = (uintptr_t)_end - base;
    for (struct record *record = records; record < next_record; record++)
        for (size_t i = 0; i < sizeof record->words / sizeof *record->words; i++)
            if (record->words[i] - base < size)
                record->words[i] -= base;
    fwrite(records, sizeof *records, next_record - records, stdout);
    return 0;
}
