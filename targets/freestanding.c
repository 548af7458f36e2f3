/* A static program without a C library. Build with -nostdlib -static -fno-stack-protector. */
#include <sys/syscall.h>

#include "branches.h"

static long system_call(long number, long first, long second, long third) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third) : "rcx", "r11", "memory");
    return number;
}

void start(long *stack) {
    static unsigned char bytes[256];
    long fd = stack[0] > 1 ? system_call(SYS_open, stack[2], 0, 0) : 0;
    long length = system_call(SYS_read, fd, (long)bytes, sizeof bytes);
    unsigned value = take_branches(bytes, length > 0 ? length : 0);
    system_call(SYS_write, 1, (long)&value, sizeof value);
    system_call(SYS_exit_group, value % 64, 0, 0);
}

__asm__(".text\n.globl _start\n_start: mov %rsp, %rdi\ncall start\nud2");
