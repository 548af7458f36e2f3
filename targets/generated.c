/* Writes machine code that depends on its input, and has that code call back into the program. */
#include "sample.h"

#include <sys/mman.h>

static volatile int calls;

static OPAQUE void callback(void) {
    if (++calls % 3 == 0)
        write(STDOUT_FILENO, "third\n", 6);
}

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    unsigned char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(code != MAP_FAILED);
    unsigned char *end = mempcpy(code, "\x53\x48\x89\xfb", 4); /* push %rbx; mov %rdi, %rbx */
    for (size_t i = 0; i < input.length; i++) {
        if (input.bytes[i] == 'c')
            end = mempcpy(end, "\xff\xd3", 2); /* call *%rbx */
        else
            end = mempcpy(end, "\x31\xc0\x74\x01\x90", 5); /* xor %eax, %eax; jz over a nop */
    }
    memcpy(end, "\x5b\xc3", 2); /* pop %rbx; ret */
    CHECK(mprotect(code, 4096, PROT_READ | PROT_EXEC) == 0);
    ((void (*)(void (*)(void)))code)(callback);
    return calls;
}
