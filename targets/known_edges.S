/* A program whose edges can be read off its labels. Build with -nostdlib -static. */
#include <sys/syscall.h>

    .file "known_edges.S"
    .text
    .globl _start
_start:
    call callee /* Before the input is touched, so its return does not count. */
    mov $SYS_open, %eax
    mov 16(%rsp), %rdi
    xor %esi, %esi
    syscall
    mov $300, %ecx
turn:
    dec %ecx
loop_branch:
    jnz turn
after_loop:
    call callee
after_call:
    lea leave(%rip), %rax
    jmp indirect_jump
callee:
    ret
indirect_jump:
    jmp *%rax
leave:
    mov $SYS_exit_group, %eax
    xor %edi, %edi
    syscall

    .section .note.GNU-stack, "", @progbits
