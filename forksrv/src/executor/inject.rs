//! Putting the agent into a process that has just called `execve`, static or not.

use std::io;
use std::time::{Duration, Instant};

use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use ptfuzz_abi::layout::{CODE_CACHE, CONTROL_FD, IMAGE};

use super::shared::Shared;
use crate::SandboxKind;
use crate::sandbox::tracee::{
    CODE_SEGMENT_64, end_if_32_bit, make_call, run_until, steady_auxiliary_vector, wait_for,
};

static AGENT: &[u8] = include_bytes!(env!("AGENT_IMAGE"));

/// How long a process may take from announcing `execve` to its end.
const EXEC_PATIENCE: Duration = Duration::from_secs(5);

/// Copies the agent to its area of the memory file.
pub fn store_agent(shared: &Shared) -> io::Result<()> {
    let elf = Elf::parse(AGENT).expect("the build script made it");
    let mut segments = elf.program_headers.iter().filter(|header| header.p_type == PT_LOAD);
    segments.try_for_each(|segment| shared.write_at(&AGENT[segment.file_range()], segment.p_vaddr))
}

/// A free place for the code cache, if possible within 2 GB of the libraries, whose RIP-relative operands can
/// then stay so. They will lie just below the loader, where the process stands.
pub fn place_code_cache(pid: Pid) -> io::Result<u64> {
    let loader = ptrace::getregs(pid)?.rip;
    // Low addresses must stay unmapped, or a small integer that is taken for a pointer would not fault.
    Ok(if loader >> 40 == 0 { CODE_CACHE.address() } else { (loader - (3 << 29)) & !((2 << 20) - 1) })
}

/// Maps the agent into the stopped `pid`, and lets it go from there. With a `code_cache` of zero the program
/// runs its original code.
pub fn start_agent(pid: Pid, image: u32, code_cache: u64) -> io::Result<()> {
    let start = ptrace::getregs(pid)?;
    if start.cs != CODE_SEGMENT_64 {
        return Ok(ptrace::detach(pid, None)?);
    }
    let protection = (libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC) as u64;
    let flags = (libc::MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE) as u64;
    let args = [IMAGE.address(), IMAGE.len as u64, protection, flags, CONTROL_FD as u64, IMAGE.offset.into()];
    make_call(pid, libc::SYS_mmap, args)?;
    ptrace::setregs(
        pid,
        libc::user_regs_struct {
            rip: IMAGE.address(),
            r12: start.rip,
            r13: image.into(),
            r14: code_cache,
            ..start
        },
    )?;
    Ok(ptrace::detach(pid, None)?)
}

/// Lets `pid`, which waits for an answer, make its `execve`. If that succeeds, returns `true` with the process
/// ready for [`start_agent`]; otherwise it is no longer traced.
pub fn follow_exec(shared: &Shared, pid: Pid, kind: SandboxKind) -> io::Result<bool> {
    ptrace::seize(pid, Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD)?;
    shared.answer([0; 2]);
    let started = Instant::now();
    let mut giving_up = false;
    loop {
        match waitpid(pid, Some(WaitPidFlag::WNOHANG | WaitPidFlag::__WALL)) {
            Ok(WaitStatus::PtraceEvent(_, _, libc::PTRACE_EVENT_EXEC)) => break,
            Ok(WaitStatus::Exited(..) | WaitStatus::Signaled(..)) => return Ok(false),
            Ok(WaitStatus::StillAlive) => {
                // The next event is the failure, or one from another process, which then has to wait.
                let failed = shared.await_event(Duration::from_micros(50)) && shared.sender() == Some(pid);
                if !giving_up && (failed || started.elapsed() > EXEC_PATIENCE) {
                    giving_up = true;
                    ptrace::interrupt(pid)?;
                }
                std::thread::yield_now();
            }
            // `nix` cannot name a real-time signal, such as the request to stop, which is sent again anyway.
            stop @ (Ok(_) | Err(nix::errno::Errno::EINVAL)) => {
                let signal: Option<Signal> = stop.ok().and_then(|stop| match stop {
                    WaitStatus::Stopped(_, signal) => Some(signal),
                    _ => None,
                });
                if giving_up {
                    return Ok(ptrace::detach(pid, signal).map(|()| false)?);
                }
                ptrace::cont(pid, signal)?;
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    run_until(pid, libc::SIGTRAP | 0x80, |pid| ptrace::syscall(pid, None))?;
    if end_if_32_bit(pid, kind)? {
        // Its parent can reap it only after its tracer has.
        while libc::WIFSTOPPED(wait_for(pid)?.1) {}
        return Ok(false);
    }
    if ptrace::getregs(pid)?.cs == CODE_SEGMENT_64 {
        steady_auxiliary_vector(pid)?;
    }
    Ok(true)
}
