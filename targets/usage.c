/* Never reads its input, like a program that was given the wrong options. */
#include <stdio.h>

int main(void) {
    fputs("usage: pass --frobnicate\n", stderr);
    return 64;
}
