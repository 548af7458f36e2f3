//! Making a process, with a chosen id where the kernel allows that.

use core::arch::asm;

use linux_raw_sys::general::{__NR_clone, __NR_clone3, CLONE_PIDFD, CLONE_VM, CSIGNAL};
use ptfuzz_abi::layout::{BASE, STACK};

use crate::machine::fixed::Global;
use crate::machine::kernel::{self, Argument, Reply, Stop};

/// The agent's frames, while a child that shares them runs.
static FRAMES: Global<[u8; STACK.len]> = Global::new([0; _]);

/// `clone` on the caller's own stack. With `CLONE_VM` the flags must also hold `CLONE_VFORK`, and no such call
/// may be under way in a parent.
pub fn clone_process(flags: u32, parent_tid: u64, child_tid: u64, wanted_id: Option<u32>) -> Reply {
    let make = if flags & CLONE_VM != 0 { call_and_keep_frames } else { kernel::call };
    let with_any_id = || make(__NR_clone, &kernel::padded([flags.into(), 0, parent_tid, child_tid]));
    let Some(wanted_id) = wanted_id else { return with_any_id() };
    let pidfd = if flags & CLONE_PIDFD != 0 { parent_tid } else { 0 };
    let (kind, signal) = ((flags & !CSIGNAL).into(), (flags & CSIGNAL).into());
    // A `struct clone_args`.
    let request = [kind, pidfd, child_tid, parent_tid, signal, 0, 0, 0, (&wanted_id).word(), 1];
    match make(__NR_clone3, &kernel::padded([(&request).word(), size_of_val(&request) as u64])) {
        Err(Stop::Errno(_)) => with_any_id(),
        made => made,
    }
}

/// Makes a call that returns first in a child on this same stack, and then here with the stack as it was.
fn call_and_keep_frames(number: u32, args: &[u64; 6]) -> Reply {
    let raw: i64;
    // SAFETY: the buffer is as large as the stack, and both copies span the frames above RSP. A signal's frame
    // goes below them.
    unsafe {
        asm!(
            "sub r13, rsp",
            "mov rsi, rsp", "mov rdi, r12", "mov rcx, r13", "rep movsb",
            "mov rdi, r14", "mov rsi, r15",
            "syscall",
            "test rax, rax",
            "jz 2f",
            "mov rsi, r12", "mov rdi, rsp", "mov rcx, r13", "rep movsb",
            "2:",
            inout("rax") i64::from(number) => raw,
            in("r12") FRAMES.get().as_mut_ptr(), inout("r13") BASE + u64::from(STACK.end()) => _,
            in("r14") args[0], in("r15") args[1], in("rdx") args[2], in("r10") args[3],
            out("rdi") _, out("rsi") _, out("rcx") _, out("r11") _,
        );
    }
    kernel::reply(raw)
}
