//! The ways into the agent and out of it.

use core::mem::offset_of;
use core::ops::Range;

use linux_raw_sys::general::{__NR_arch_prctl, __NR_mmap, __NR_rt_sigreturn};
use linux_raw_sys::general::{MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use ptfuzz_abi::context::Context;
use ptfuzz_abi::layout::{BASE, STACK};

use super::cpu::TRAP_FLAG;

const ARCH_SET_GS: u32 = 0x1001;

/// How to leave the agent.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Leave {
    /// Load the context's registers and jump to its `resume`.
    Resume = 0,
    /// The same, and trap after one instruction.
    Step = 1,
    /// Return from the signal handler to whatever it interrupted.
    Return = 2,
}

core::arch::global_asm!(
    r#"
    .macro each_register operation
        .set number, 0
        .irp register, rax,rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15
            \operation \register
            .set number, number + 1
        .endr
    .endm
    .macro save register
        mov gs:[{general} + 8 * number], \register
    .endm
    .macro load register
        .if number != 4
            mov \register, gs:[{general} + 8 * number]
        .endif
    .endm
    .macro save_all
        each_register save
        movabs rsp, {stack_top}
        pushfq
        pop qword ptr gs:[{rflags}]
        cld
        .irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
            movaps gs:[{xmm} + 16 * \n], xmm\n
        .endr
    .endm
    .macro load_all_but_rsp
        .irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
            movaps xmm\n, gs:[{xmm} + 16 * \n]
        .endr
        each_register load
    .endm

    .globl agent_start, agent_syscall, agent_link, agent_signal, agent_restorer
    .globl agent_resume, agent_jump, agent_resume_end

    # The fuzzer sends a new process here, with its real entry point in R12, its image in R13 and the
    # address for its code cache in R14.
    .pushsection .text.agent_start, "ax"
    agent_start:
        movabs rdi, {base}
        mov esi, {private_len}
        mov edx, {read_write}
        mov r10d, {private_flags}
        mov r8, -1
        xor r9d, r9d
        mov eax, {mmap}
        syscall
        mov rsi, rdi
        mov edi, {set_gs}
        mov eax, {arch_prctl}
        syscall
        mov rdi, r12
        mov rsi, rsp
        mov rdx, r13
        mov rcx, r14
        movabs rsp, {stack_top}
        call {start}
        jmp agent_leave
    .popsection

    agent_link:
        save_all
        call {link}
        jmp agent_leave
    agent_syscall:
        save_all
        call {syscall}
    agent_leave:
        test eax, eax
        jnz agent_step

    # A signal that arrives in here makes it start again, and so be noticed.
    agent_resume:
        movabs rsp, {stack_top}
        cmp byte ptr [rip + {attention}], 0
        jne 2f
        push qword ptr gs:[{rflags}]
        popfq
        load_all_but_rsp
        mov rsp, gs:[{general} + 8 * 4]
    agent_jump:
        jmp gs:[{resume}]
    agent_resume_end:
    2:  cld
        call {again}
        jmp agent_leave

    agent_step:
        mov eax, ss
        push rax
        push qword ptr gs:[{general} + 8 * 4]
        push qword ptr gs:[{rflags}]
        or qword ptr [rsp], {trap_flag}
        mov eax, cs
        push rax
        push qword ptr gs:[{resume}]
        load_all_but_rsp
        iretq

    agent_signal:
        push rax
        call {signal}
        pop rcx
        cmp eax, 2
        jne agent_leave
        ret
    agent_restorer:
        mov eax, {sigreturn}
        syscall
    "#,
    general = const offset_of!(Context, registers.general),
    rflags = const offset_of!(Context, registers.rflags),
    xmm = const offset_of!(Context, xmm),
    resume = const offset_of!(Context, resume),
    base = const BASE,
    private_len = const STACK.end(),
    stack_top = const BASE + STACK.end() as u64,
    read_write = const PROT_READ | PROT_WRITE,
    private_flags = const MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE,
    trap_flag = const TRAP_FLAG,
    set_gs = const ARCH_SET_GS,
    mmap = const __NR_mmap,
    arch_prctl = const __NR_arch_prctl,
    sigreturn = const __NR_rt_sigreturn,
    attention = sym crate::signals::ATTENTION,
    start = sym crate::start::on_start,
    link = sym crate::proceed::on_link,
    syscall = sym crate::proceed::on_syscall,
    again = sym crate::proceed::on_attention,
    signal = sym crate::signals::on_signal,
);

macro_rules! labels {
    ($($(#[$doc:meta])* $name:ident = $label:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name() -> u64 {
            unsafe extern "C" {
                fn $label();
            }
            $label as *const () as u64
        }
    )*};
}

labels! {
    syscall = agent_syscall;
    link = agent_link;
    signal = agent_signal;
    restorer = agent_restorer;
    /// The jump back to the target, which faults here if its destination is no address at all.
    jump = agent_jump;
    resume = agent_resume;
    /// The end of the stretch that may be started again from `resume`.
    resume_end = agent_resume_end;
    code_start = agent_code_start;
    code_end = agent_code_end;
}

/// The agent's code.
pub fn code() -> Range<u64> {
    code_start()..code_end()
}
