//! Reaching into a process that is stopped under ptrace.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Once;

use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use ptfuzz_abi::memory::{Fault, Memory};
use ptfuzz_abi::steady::AT_RANDOM_BYTES;

use super::SandboxKind;

/// What CS holds in a 64-bit program.
pub(crate) const CODE_SEGMENT_64: u64 = 0x33;

/// Another process's memory, with the protection that it has there.
pub(crate) struct ProcessMemory(pub Pid);

impl Memory for ProcessMemory {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        let remote = RemoteIoVec { base: address as usize, len: into.len() };
        let done = process_vm_readv(self.0, &mut [IoSliceMut::new(into)], &[remote]);
        if done == Ok(remote.len) { Ok(()) } else { Err(Fault) }
    }

    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), Fault> {
        let remote = RemoteIoVec { base: address as usize, len: from.len() };
        let done = process_vm_writev(self.0, &[IoSlice::new(from)], &[remote]);
        if done == Ok(remote.len) { Ok(()) } else { Err(Fault) }
    }
}

impl ProcessMemory {
    pub(crate) fn word(&mut self, address: u64) -> Result<u64, Fault> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes).map(|()| u64::from_ne_bytes(bytes))
    }
}

/// In a process that has just called `execve`, fixes the random bytes and hides the vDSO, so that reading a
/// clock is a system call.
pub(crate) fn steady_auxiliary_vector(pid: Pid) -> io::Result<()> {
    let stack = ptrace::getregs(pid)?.rsp;
    let mut memory = ProcessMemory(pid);
    let mut patch = || {
        // The stack holds argc, argv and envp, each list with a closing null, and then the vector.
        let mut at = stack.wrapping_add(memory.word(stack)?.wrapping_add(2).wrapping_mul(8));
        while memory.word(at)? != 0 {
            at += 8;
        }
        for entry in (at + 8..).step_by(16) {
            match memory.word(entry)? {
                libc::AT_NULL => break,
                libc::AT_SYSINFO_EHDR => memory.write(entry, &libc::AT_IGNORE.to_ne_bytes())?,
                libc::AT_RANDOM => {
                    let bytes = memory.word(entry + 8)?;
                    memory.write(bytes, &AT_RANDOM_BYTES)?;
                }
                _ => {}
            }
        }
        Ok(())
    };
    patch().map_err(|Fault| io::Error::other("its stack cannot be reached"))
}

/// Kills a process that has just called `execve` if it has become a 32-bit program, and tells whether it did.
/// A sandbox refuses such a program's system calls, so it would soon fault, and that would pass for a crash.
pub(crate) fn end_if_32_bit(pid: Pid, kind: SandboxKind) -> io::Result<bool> {
    static WARNED: Once = Once::new();
    if kind == SandboxKind::None || ptrace::getregs(pid)?.cs == CODE_SEGMENT_64 {
        return Ok(false);
    }
    WARNED.call_once(|| {
        tracing::warn!(
            "the target executes a 32-bit program, which is killed; it can run only with --no-sandbox"
        );
    });
    kill(pid, Signal::SIGKILL)?;
    Ok(true)
}

/// Waits for `pid`, or with -1 for any tracee or ordinary child of this thread. Gives its id and raw wait status,
/// because `nix` cannot express real-time signals.
pub(crate) fn wait_for(pid: Pid) -> io::Result<(Pid, i32)> {
    let mut status = 0;
    loop {
        // SAFETY: `status` is valid for writing.
        let found = unsafe { libc::waitpid(pid.as_raw(), &mut status, libc::__WNOTHREAD) };
        match nix::errno::Errno::result(found) {
            Err(nix::errno::Errno::EINTR) => {}
            found => return Ok((Pid::from_raw(found?), status)),
        }
    }
}

/// Resumes `pid` until it reports `stop`. No handler exists yet, so other signals are dropped.
pub(crate) fn run_until(pid: Pid, stop: i32, resume: impl Fn(Pid) -> nix::Result<()>) -> io::Result<()> {
    loop {
        resume(pid)?;
        match wait_for(pid)?.1 {
            status if !libc::WIFSTOPPED(status) => return Err(io::Error::other("the target was killed")),
            status if status >> 8 == stop => return Ok(()),
            _ => {}
        }
    }
}

/// Has a process that stands before its first instruction make a system call, and puts it back as it was.
pub(crate) fn make_call(pid: Pid, number: i64, args: [u64; 6]) -> io::Result<()> {
    const SYSCALL_THEN_TRAP: i64 = 0xcc_05_0f;
    let start = ptrace::getregs(pid)?;
    let first_instruction = start.rip as ptrace::AddressType;
    let original = ptrace::read(pid, first_instruction)?;
    ptrace::write(pid, first_instruction, SYSCALL_THEN_TRAP)?;
    let [rdi, rsi, rdx, r10, r8, r9] = args;
    ptrace::setregs(pid, libc::user_regs_struct { rax: number as u64, rdi, rsi, rdx, r10, r8, r9, ..start })?;
    run_until(pid, libc::SIGTRAP, |pid| ptrace::cont(pid, None))?;
    let result = ptrace::getregs(pid)?.rax as i64;
    ptrace::write(pid, first_instruction, original)?;
    ptrace::setregs(pid, start)?;
    if result < 0 { Err(io::Error::from_raw_os_error(-result as i32)) } else { Ok(()) }
}
