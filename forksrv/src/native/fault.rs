//! A fault as it reaches a traced thread, and the handler that takes it.

use nix::unistd::Pid;
use ptfuzz_abi::crash::SignalFrame;

use crate::{ProcessMemory, ProcessStatus};

/// A signal of the kinds that count as a crash, or zero for an exit that counts as one.
#[derive(Clone, Copy)]
pub(super) struct Fault {
    pub signal: i32,
    /// What the instruction could not reach, where the kernel tells.
    pub address: Option<u64>,
    pub registers: libc::user_regs_struct,
}

impl Fault {
    /// For a thread that has stopped to receive a signal.
    pub(super) fn new(info: &libc::siginfo_t, registers: libc::user_regs_struct) -> Self {
        let has_address = matches!(info.si_signo, libc::SIGSEGV | libc::SIGBUS)
            && (1..libc::SI_KERNEL).contains(&info.si_code);
        // SAFETY: these signals have that field when an instruction raises them.
        let address = has_address.then(|| unsafe { info.si_addr() } as u64);
        Self { signal: info.si_signo, address, registers }
    }
}

/// A handler that was entered for a fault and has not returned. It may have left by `longjmp`.
pub(super) struct Handler {
    pub fault: Fault,
    pub frame: SignalFrame,
}

impl Handler {
    pub(super) fn enter(pid: Pid, fault: Fault, stack: u64) -> Option<Self> {
        Some(Self { fault, frame: SignalFrame::at(&mut ProcessMemory(pid), stack)? })
    }
}

/// Whether the process has a handler for `signal`.
pub(super) fn is_caught(pid: Pid, signal: i32) -> bool {
    ProcessStatus::read(format!("/proc/{pid}")).has_signal("SigCgt", signal)
}
