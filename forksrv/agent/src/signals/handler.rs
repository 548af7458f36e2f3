//! The one real signal handler.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use linux_raw_sys::errno::ENOSYS;
use linux_raw_sys::general::*;
use ptfuzz_abi::context::reg::{RAX, RCX};
use ptfuzz_abi::layout::{BASE, PROBE_LOG, STACK};
use ptfuzz_abi::mailbox::{STOP_SIGNAL, STOP_WORKER, is_crash};

use super::{Info, LAST_SIGNAL, SIG_DFL, bit};
use crate::machine::cpu::{FRAME_ORDER, SignalContext, TRAP_FLAG};
use crate::machine::entry::{self, Leave};
use crate::machine::fixed::{Global, context, mailbox, registers};
use crate::machine::{kernel, user};
use crate::start::agent;
use crate::{Agent, fail, fuzzer, memory, server};

const SYS_USER_DISPATCH: i32 = 2;
const AUDIT_ARCH_X86_64: u64 = 0xc000_003e;
const WRITE_ACCESS: u64 = 2;

/// Set when a signal has arrived that the agent has not looked at.
pub static ATTENTION: AtomicBool = AtomicBool::new(false);
static INCOMING: AtomicU64 = AtomicU64::new(0);
static INCOMING_INFOS: Global<[Info; LAST_SIGNAL as usize]> =
    Global::new([Info { signal: 0, errno: 0, code: 0, details: [0; 2] }; _]);
static TICKED: AtomicBool = AtomicBool::new(false);
static STEPPING: AtomicBool = AtomicBool::new(false);
/// In the server, the worker that requests to stop are for.
static WORKER: AtomicI32 = AtomicI32::new(0);

/// Gives the kernel the agent's handler for every signal.
pub fn catch_all() {
    let _ = syscall!(__NR_sigaltstack, &[STACK.address(), 0, STACK.len as u64], 0);
    (1..=LAST_SIGNAL).for_each(|signal| catch(signal, 0));
    // A `signalfd` before `execve` leaves its signals blocked.
    let _ = syscall!(__NR_rt_sigprocmask, SIG_SETMASK, &0_u64, 0, 8);
}

pub fn catch(signal: u32, more_flags: u32) {
    // The handler often does not return, so it must leave the mask as it is.
    let flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTORER | more_flags;
    let _ = syscall!(__NR_rt_sigaction, signal, &[entry::signal(), flags.into(), entry::restorer(), 0], 0, 8);
}

/// Has the kernel keep every signal pending during `action`, which must not touch the target's memory.
pub fn holding_back<T>(action: impl FnOnce() -> T) -> T {
    let mut before = 0_u64;
    let _ = syscall!(__NR_rt_sigprocmask, SIG_SETMASK, &u64::MAX, &mut before, 8);
    let result = action();
    let _ = syscall!(__NR_rt_sigprocmask, SIG_SETMASK, &before, 0, 8);
    result
}

/// Ends this process by a real signal.
pub fn die_by(signal: u32) -> ! {
    let _ = syscall!(__NR_rt_sigaction, signal, &[SIG_DFL, 0, 0, 0], 0, 8);
    let _ = syscall!(__NR_getpid).and_then(|pid| syscall!(__NR_kill, pid, signal));
    kernel::exit(128 + signal as u8)
}

/// Has the server pass requests to stop on to `worker`; zero for none.
pub fn forward_stops_to(worker: i32) {
    WORKER.store(worker, Relaxed);
}

/// Says that the next trap comes from the agent's own single step.
pub fn expect_step() {
    STEPPING.store(true, Relaxed);
}

/// Drops signals that arrived for an earlier run.
pub fn discard_incoming() {
    INCOMING.store(0, Relaxed);
    TICKED.store(false, Relaxed);
    STEPPING.store(false, Relaxed);
}

pub extern "C" fn on_signal(signal: u32, info: &Info, frame: &mut SignalContext) -> Leave {
    let in_agent = entry::code().contains(&frame.rip);
    let from_instruction = info.code > 0 && is_crash(signal);
    let address = info.details[0];

    if signal == SIGSEGV && from_instruction && frame.trap[0] & WRITE_ACCESS != 0 {
        if info.code == SEGV_ACCERR as i32 && memory::on_write_fault(address) {
            return carry_on(frame, in_agent);
        }
        if address == BASE + u64::from(PROBE_LOG.end()) && !in_agent {
            fuzzer::flush_probe_log();
            frame.general[FRAME_ORDER[RCX]] = 0;
            return carry_on(frame, in_agent);
        }
    }
    if matches!(signal, SIGSEGV | SIGBUS) && from_instruction && frame.rip == context().peek && frame.rip != 0
    {
        frame.rip = context().peek_failed;
        return carry_on(frame, in_agent);
    }
    let stepped = signal == SIGTRAP && info.code == TRAP_TRACE as i32 && STEPPING.swap(false, Relaxed);
    if stepped || !in_agent && STEPPING.swap(false, Relaxed) {
        frame.rflags &= !TRAP_FLAG;
    }
    let fault = from_instruction && !stepped;
    if !from_instruction {
        note_incoming(signal, info);
    }

    if in_agent {
        if !fault {
            if (entry::resume()..entry::resume_end()).contains(&frame.rip) {
                frame.rip = entry::resume();
            }
            return Leave::Return;
        } else if frame.rip == entry::jump() {
            frame.rip = context().resume;
        } else if let Some(recovery) = user::recovery(frame.rip) {
            frame.rip = recovery;
            return Leave::Return;
        } else {
            fail(format_args!("signal {signal} at {:#x}, for address {address:#x}", frame.rip));
        }
    }

    frame.adopt();
    let agent = agent();
    agent.stand_at(frame.rip);
    if signal == SIGSYS && info.code == SYS_USER_DISPATCH && agent.leave_cache() {
        if info.details[1] >> 32 == AUDIT_ARCH_X86_64 {
            return agent.enter_call();
        }
        registers().general[RAX] = u64::from(ENOSYS).wrapping_neg();
    } else if fault && !(signal == SIGSEGV && agent.snapshot.is_none() && agent.read_cycle_counter()) {
        agent.take_fault(*info, frame);
    }
    agent.proceed()
}

/// Goes on after a fault that was the agent's own business. A signal that came meanwhile must not be left waiting
/// for a system call, which a busy loop never makes.
fn carry_on(frame: &SignalContext, in_agent: bool) -> Leave {
    if in_agent || STEPPING.load(Relaxed) || !ATTENTION.load(Relaxed) {
        return Leave::Return;
    }
    frame.adopt();
    agent().stand_at(frame.rip);
    agent().proceed()
}

fn note_incoming(signal: u32, info: &Info) {
    if signal == SIGCHLD && matches!(info.code as u32, CLD_KILLED | CLD_DUMPED) {
        // Nobody can wait for the children of a process that ignores this signal.
        server::note_child_death(info.details[1] as u32);
    }
    if signal != STOP_SIGNAL as u32 {
        INCOMING_INFOS.get()[signal as usize - 1] = *info;
        INCOMING.fetch_or(bit(signal), Relaxed);
    } else if info.code == SI_TIMER {
        TICKED.store(true, Relaxed);
    } else if let worker @ 1.. = WORKER.load(Relaxed) {
        let signal = if mailbox().stop.load(Relaxed) == STOP_WORKER { SIGKILL } else { signal };
        let _ = syscall!(__NR_kill, worker, signal);
    }
    ATTENTION.store(true, Relaxed);
}

impl Agent {
    /// Makes the signals that have arrived pending for the target.
    pub fn collect_signals(&mut self) {
        // A request to stop stays noticed until the run has ended.
        ATTENTION.store(false, Relaxed);
        ATTENTION.fetch_or(mailbox().stop.load(Relaxed) != 0, Relaxed);
        if TICKED.swap(false, Relaxed) {
            self.threads.tick();
        }
        let incoming = INCOMING.swap(0, Relaxed);
        for signal in (1..=LAST_SIGNAL).filter(|&signal| incoming & bit(signal) != 0) {
            let mut info = INCOMING_INFOS.get()[signal as usize - 1];
            if matches!(info.code, 0 | SI_QUEUE) {
                let sender = &mut info.details[0];
                *sender = *sender & !u64::from(u32::MAX) | u64::from(self.ids.seen(*sender as u32));
            }
            if signal == SIGALRM && info.code == SI_KERNEL as i32 {
                self.catch_up_with_alarm();
            } else {
                self.raise(info, None);
            }
        }
    }

    /// Deals with a fault of the target's own.
    fn take_fault(&mut self, mut info: Info, frame: &SignalContext) {
        let located = self.leave_cache();
        if info.signal == SIGTRAP && located && self.take_breakpoint() {
            return;
        }
        if info.details[0] == frame.rip {
            info.details[0] = registers().rip;
        }
        let blocked = self.threads.current().signals.mask & bit(info.signal) != 0;
        if !located || blocked || self.process.signals.has_no_effect(info.signal) {
            self.die_of(info.signal);
        } else {
            self.deliver(info, frame.trap);
        }
    }
}
