/* Every kind of branch that a C compiler emits, in code that needs no C library. */
#ifndef BRANCHES_H
#define BRANCHES_H

#define ROUTINE static __attribute__((noinline))

ROUTINE unsigned jump_table(unsigned choice, unsigned value) {
    switch (choice % 9) {
    case 0: return value * 3;
    case 1: return value ^ 0x55;
    case 2: value += 7; /* fall through */
    case 3: return value << 2;
    case 4: return value / 5;
    case 5: return ~value;
    case 6: return value % 11;
    case 7: return value - choice;
    default: return value + 1;
    }
}

ROUTINE unsigned computed_goto(unsigned choice, unsigned value) {
    static const void *const labels[] = {&&doubled, &&halved, &&same};
    goto *labels[choice % 3];
doubled:
    return value * 2;
halved:
    return value / 2;
same:
    return value;
}

ROUTINE unsigned square(unsigned value) { return value * value; }
ROUTINE unsigned negate(unsigned value) { return -value; }
ROUTINE unsigned fibonacci(unsigned value) {
    value %= 8;
    return value < 2 ? value : fibonacci(value - 1) + fibonacci(value - 2);
}

static unsigned (*volatile operations[])(unsigned) = {square, negate, fibonacci};

ROUTINE unsigned tail_call(unsigned choice, unsigned value) { return operations[choice % 3](value); }

/* Deeper than a CPU's stack of return addresses. */
ROUTINE unsigned descend(unsigned depth) {
    volatile unsigned kept = depth;
    return depth ? descend(depth - 1) + kept : 0;
}

ROUTINE void spin(unsigned turns) {
    while (turns--)
        __asm__ volatile("");
}

ROUTINE unsigned take_branches(const unsigned char *bytes, unsigned length) {
    unsigned value = descend(70);
    for (unsigned i = 0; i < length; i++) {
        value += jump_table(bytes[i], value) + computed_goto(bytes[i], i);
        value += operations[i % 3](bytes[i]) + tail_call(bytes[i], i);
    }
    /* Inputs of a few lengths put this loop's count on each side of a counter's wrap. */
    spin(250 + length);
    return value;
}

#endif
