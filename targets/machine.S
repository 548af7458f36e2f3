/* What a translator could disturb. Each case starts from known registers, flags and red zone,
 * and all of them are recorded at its end. See machine.c. */

#define REGISTERS rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
#define VECTORS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define REGISTER_BYTES ((15 + 2 + 32) * 8)
#define RECORD_BYTES (32 + REGISTER_BYTES + 128)
#define MOST_RECORDS 160

.macro begin
    call reset
    .set at, 8
    .rept 16
        movq $-at, -at(%rsp)
        .set at, at + 8
    .endr
.endm

.macro end name
    lea -128(%rsp), %rsp
    call record
    .pushsection .rodata
.Lname\@:
    .ascii "\name"
    .org .Lname\@ + 32
    .popsection
    lea .Lname\@(%rip), %rsi
    call append
    mov stack_base(%rip), %rsp
.endm

/* A case whose instructions are first in the block after a conditional branch, where a counter goes. */
.macro after_branch name, setup, body
    begin
    \setup
    jc 1f
    nop
1:  jo 2f
    \body
    jmp 3f
2:  \body
3:  end "\name"
.endm

.macro single name, body
    begin
    \body
    end "\name"
.endm

    .text
reset:
    .set at, 0
    .irp register, REGISTERS
        movabs $0x0101010101010101 * (at + 1), %\register
        .set at, at + 1
    .endr
    .irp n, VECTORS
        movdqu pattern + \n(%rip), %xmm\n
    .endr
    pushq initial_flags(%rip)
    popfq
    ret

record:
    .set at, 0
    .irp register, REGISTERS
        mov %\register, saved + at(%rip)
        .set at, at + 8
    .endr
    pushfq
    popq saved + 128(%rip)
    andq $0xcd5, saved + 128(%rip)
    cld
    lea 136(%rsp), %rax
    sub stack_base(%rip), %rax
    mov %rax, saved + 120(%rip)
    .irp n, VECTORS
        movdqu %xmm\n, saved + 136 + 16 * \n(%rip)
    .endr
    ret

append:
    mov next_record(%rip), %rdi
    mov $4, %ecx
    rep movsq
    lea saved(%rip), %rsi
    mov $REGISTER_BYTES / 8, %ecx
    rep movsq
    lea 8(%rsp), %rsi
    mov $16, %ecx
    rep movsq
    mov %rdi, next_record(%rip)
    ret

leaf:
    ret
leaf_with_prefix:
    rep ret
leaf_that_pops:
    ret $16
leaf_that_skips:
    pop %rax
    lea 2(%rax), %rax
    push %rax
    ret

    .globl run_cases
run_cases:
    .irp register, rbx, rbp, r12, r13, r14, r15
        push %\register
    .endr
    mov %edi, has_avx2(%rip)
    mov %esi, has_avx512(%rip)
    mov %rsp, stack_base(%rip)

    /* Branches with everything live. */
    .irp condition, o, no, b, ae, e, ne, be, a, s, ns, p, np, l, ge, le, g
        single j\condition, "j\condition 1f; not %rax; 1:"
    .endr
    .irp register, REGISTERS
        single jmp-\register, "lea 1f(%rip), %\register; jmp *%\register; ud2; 1:"
        single call-\register, "lea leaf(%rip), %\register; call *%\register"
    .endr
    single direction-flag, "std; jz 1f; 1: call *leaf_pointer(%rip)"
    single call, "call leaf"
    single rep-ret, "call leaf_with_prefix"
    single ret-imm16, "push %rax; push %rbx; call leaf_that_pops"
    single changed-return, "call leaf_that_skips; ud2"
    single call-pop, "call 1f; 1: pop %rdx"
    single call-over-data, "call 1f; .byte 0x06, 0xe8, 0x0f; 1: pop %rsi; movzwl (%rsi), %edi"
    single push-ret, "lea 1f(%rip), %rax; push %rax; ret; ud2; 1:"
    single call-rip, "call *leaf_pointer(%rip)"
    single call-indexed, "lea leaf_pointer-16(%rip), %rax; mov $2, %ecx; call *(%rax,%rcx,8)"
    single call-stack, "pushq leaf_pointer(%rip); call *(%rsp)"
    single call-red-zone, "lea leaf(%rip), %rax; mov %rax, -8(%rsp); call *-8(%rsp)"
    single call-fs, "lea leaf(%rip), %rax; mov %rax, %fs:thread_slot@tpoff; call *%fs:thread_slot@tpoff"
    single jmp-rip, "lea 1f(%rip), %rax; mov %rax, cell(%rip); jmp *cell(%rip); ud2; 1:"
    single jmp-red-zone, "lea 1f(%rip), %rax; mov %rax, -128(%rsp); jmp *-128(%rsp); ud2; 1:"
    single jmp-notrack, "lea 1f(%rip), %rax; notrack jmp *%rax; ud2; 1: endbr64"
    single bnd, "bnd call leaf; bnd jz 1f; not %rax; 1:"
    single skipped-prefix, "jz 1f; lock; 1: incq cell(%rip); mov cell(%rip), %rax"
    single overlapping, "jc 1f + 1; 1: mov $0x9090d0f7, %eax"
    single loop, "mov $5, %ecx; 1: lea 1(%rax), %rax; loop 1b"
    single loope, "mov $5, %ecx; 1: lea 1(%rax), %rax; loope 1b"
    single loopne, "mov $5, %ecx; 1: lea 1(%rax), %rax; loopne 1b"
    single loop-ecx, "movabs $0x500000003, %rcx; 1: lea 1(%rax), %rax; addr32 loop 1b"
    single jrcxz, "jrcxz 1f; mov $0, %ecx; jrcxz 1f; ud2; 1:"
    single jecxz, "movabs $1 << 32, %rcx; jecxz 1f; ud2; 1:"
    single syscall, "mov $24, %eax; syscall; mov $0, %ecx; mov $0, %r11d" /* sched_yield */

    /* Instructions that seem to overwrite flags or a register, and leave some or all of it. */
    after_branch inc, "", "inc %rax"
    after_branch adc, "", "adc %rbx, %rax"
    after_branch sahf, "", "sahf"
    after_branch rotate, "", "rol $1, %rax"
    after_branch shift-by-zero, "mov $0, %ecx", "shl %cl, %rax"
    after_branch shift-by-width, "", "shl $32, %eax"
    after_branch empty-cmps, "mov $0, %ecx", "repe cmpsb"
    after_branch cmov, "", "cmovz %rbx, %rax; cmovs %edx, %ecx"
    after_branch low-bytes, "", "mov $1, %al; mov $2, %cx; mov $3, %dh; setc %r11b"
    after_branch bsf-of-zero, "mov $0, %ebx", "bsf %rbx, %rax"
    after_branch all-dead, "", "xor %eax, %eax; mov $1, %ecx; cmp %rbx, %rdx"

    /* Flags that the manuals call undefined, and that some processors keep. */
    after_branch multiply, "", "mul %rbx"
    after_branch signed-multiply, "", "imul %rbx, %rax"
    after_branch divide, "mov $0, %edx; mov $7, %ebx", "div %rbx"
    after_branch bit-test, "", "bt $3, %rbx"
    after_branch bsr, "", "bsr %rbx, %rax"
    after_branch shift-by-five, "", "shl $5, %rax"
    after_branch rotate-by-five, "", "sahf; rol $5, %rax"
    after_branch and, "", "and %rbx, %rax"
    after_branch or, "", "or %rbx, %rax"
    after_branch xor, "", "xor %rbx, %rax"
    after_branch test, "", "test %rbx, %rax"

    /* RIP-relative operands. */
    single rip-imm8, "movb $0x7f, cell(%rip); cmpb $0x7f, cell(%rip); movzbl cell(%rip), %eax"
    single rip-imm16, "movw $0x1234, cell(%rip); movzwl cell(%rip), %eax"
    single rip-imm32, "movq $-77777, cell(%rip); addq $99999, cell(%rip); imul $1000, cell(%rip), %rax"
    single rip-high-byte, "mov pattern+3(%rip), %ah; mov %bh, cell(%rip); mov cell(%rip), %rdx"
    single rip-implicit, "mulq pattern(%rip); shlq %cl, cell(%rip); xchg %rbx, cell(%rip)"
    single rip-push-pop, "pushq pattern(%rip); popq cell(%rip); mov cell(%rip), %rax"
    single rip-own-code, "mov 1f(%rip), %rax; 1: lea 1b(%rip), %rbx; jz 2f; 2: nopl 8(%rax); nop; nop"
    single rip-hints, "prefetcht0 pattern(%rip); nopl pattern(%rip)"
    single rip-x87, "fildl pattern(%rip); fistpq cell(%rip); mov cell(%rip), %rax"
    single rip-sse, "paddb pattern(%rip), %xmm1; pshufd $0x1b, pattern(%rip), %xmm9"
    single rip-sse-imm, "pextrd $2, %xmm3, cell(%rip); pinsrw $5, cell(%rip), %xmm12"
    single rip-cmpxchg16b, "lock cmpxchg16b cell(%rip); lock cmpxchg16b cell(%rip); mov cell+8(%rip), %rsi"

    /* String instructions. */
    single movs, "lea pattern(%rip), %rsi; lea cell(%rip), %rdi; mov $13, %ecx; rep movsb; mov -8(%rdi), %rax"
    single stos-down, "lea cell+12(%rip), %rdi; mov $3, %ecx; std; rep stosl; mov cell+8(%rip), %rbx"
    single scas, "lea pattern(%rip), %rdi; mov $0x94, %al; mov $64, %ecx; repne scasb"
    single cmps, "lea pattern(%rip), %rsi; lea cell(%rip), %rdi; mov $16, %ecx; repe cmpsb"

    cmpl $0, has_avx2(%rip)
    je .Ldone
    single rip-avx2, "vpermq $0x4e, pattern(%rip), %ymm2; vpbroadcastw pattern+2(%rip), %ymm10"
    single ymm-live, "vmovdqu pattern(%rip), %ymm0; call *leaf_pointer(%rip); vextracti128 $1, %ymm0, %xmm1"
    vzeroupper

    cmpl $0, has_avx512(%rip)
    je .Ldone
    begin
    kmovw pattern + 1(%rip), %k1
    vmovdqu32 pattern(%rip), %zmm17
    vpaddd pattern + 4(%rip){1to16}, %zmm17, %zmm30{%k1}{z}
    vpternlogd $0x96, pattern + 8(%rip), %zmm17, %zmm30
    jz 1f
1:  call *leaf_pointer(%rip)
    mov $24, %eax
    syscall
    vextracti32x4 $3, %zmm30, %xmm0
    kmovw %k1, %ecx
    mov $0, %r11d
    end avx512
    vzeroupper

.Ldone:
    .irp register, r15, r14, r13, r12, rbp, rbx
        pop %\register
    .endr
    ret

    .section .rodata
    .balign 64
pattern:
    .set at, 0
    .rept 128
        .byte (at * 37) & 0xff
        .set at, at + 1
    .endr

    .data
    .globl next_record, initial_flags, records
next_record:   .quad records
leaf_pointer:  .quad leaf

    .bss
    .balign 16
cell:          .zero 16
initial_flags: .zero 8
stack_base:    .zero 8
has_avx2:      .zero 4
has_avx512:    .zero 4
saved:         .zero REGISTER_BYTES
records:       .zero MOST_RECORDS * RECORD_BYTES

    .section .tbss, "awT", @nobits
    .balign 8
thread_slot:   .zero 8

    .section .note.GNU-stack, "", @progbits
