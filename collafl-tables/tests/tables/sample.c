/* Each kind of control flow that recovery has to find. It is analysed, never run. */
#include <stdio.h>
#include <stdlib.h>

volatile int sink;

/* Cases differ, so that no compiler merges them or turns a switch into arithmetic. */
#define CASE(n) case n: sink = sink * (n + 3) + n; if (sink == n) puts(#n); break;
#define SEVEN_CASES CASE(0) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#define KEEP __attribute__((noinline, used))

KEEP static void checked_switch(int value) {
    switch (value) { SEVEN_CASES }
}

/* The table's address is loaded once, before the loop. */
KEEP static void looping_switch(const unsigned char *text) {
    for (; sink != 200; text++)
        switch (*text) { SEVEN_CASES CASE(7) CASE(8) }
}

/* No range check tells these tables' lengths, and the second is reached only through the first. */
KEEP static void unchecked_switches(const unsigned *values) {
    for (; *values != 200; values++)
        switch (*values) {
            SEVEN_CASES
            case 7:
                switch (values[1]) { CASE(0) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) default: __builtin_unreachable(); }
                break;
            default: __builtin_unreachable();
        }
}

KEEP static void through_data(int value) { if (value > 3) puts("data"); sink++; }
KEEP static void through_code(void) { if (sink) puts("code"); sink++; }
__attribute__((constructor)) static void before_main(void) { if (getenv("A")) puts("early"); sink++; }

void (*volatile handler)(int) = through_data;
void (*volatile callback)(void);

int main(int count, char **arguments) {
    callback = through_code;
    handler(count);
    checked_switch(count);
    looping_switch((const unsigned char *)arguments[0]);
    unchecked_switches((const unsigned *)arguments[0]);
    return 0;
}
