/* More indirect jumps than 16 bits can number, all to one place. Build with -nostdlib -static. */
#include <sys/syscall.h>

    .text
    .globl _start
_start:
    mov $SYS_open, %eax
    mov 16(%rsp), %rdi
    xor %esi, %esi
    syscall
    lea hub(%rip), %rbx
    .rept JUMPS
    lea 1f(%rip), %rbp
    jmp *%rbx
1:
    .endr
    mov $SYS_exit_group, %eax
    xor %edi, %edi
    syscall
hub:
    jmp *%rbp

    .section .note.GNU-stack, "", @progbits
