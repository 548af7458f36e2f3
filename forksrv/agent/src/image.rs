//! The agent as a free-standing image: what libc and the standard library would otherwise supply.
#![no_std]
#![no_main]

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    ptfuzz_agent::fail(format_args!("{info}"))
}

core::arch::global_asm!(
    ".globl memcpy, memmove, memset, memcmp, bcmp, strlen, rust_eh_personality",
    "memmove:",
    "    mov rax, rdi",
    "    sub rax, rsi",
    "    cmp rax, rdx",
    "    jae memcpy",
    "2:  mov al, [rsi + rdx - 1]",
    "    mov [rdi + rdx - 1], al",
    "    dec rdx",
    "    jnz 2b",
    "    mov rax, rdi",
    "    ret",
    "memcpy:",
    "    mov rax, rdi",
    "    mov rcx, rdx",
    "    rep movsb",
    "    ret",
    "memset:",
    "    mov eax, esi",
    "    mov rcx, rdx",
    "    mov rdx, rdi",
    "    rep stosb",
    "    mov rax, rdx",
    "    ret",
    "memcmp:",
    "bcmp:",
    "    xor eax, eax",
    "    xor ecx, ecx",
    "2:  cmp rcx, rdx",
    "    je 3f",
    "    movzx eax, byte ptr [rdi + rcx]",
    "    movzx r8d, byte ptr [rsi + rcx]",
    "    inc rcx",
    "    sub eax, r8d",
    "    jz 2b",
    "3:  ret",
    "strlen:",
    "    mov rax, -1",
    "2:  inc rax",
    "    cmp byte ptr [rdi + rax], 0",
    "    jne 2b",
    "    ret",
    "rust_eh_personality:",
    "    ud2",
);
