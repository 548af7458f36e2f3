//! Follows every thread and process of a native run with ptrace.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use hashbrown::{HashMap, HashSet};
use linux_raw_sys::general::{
    __NR_clock_nanosleep, __NR_futex, __NR_getrandom, __NR_nanosleep, __NR_prctl, __NR_read,
    __NR_rt_sigreturn, __NR_seccomp, __NR_timerfd_settime, __NR_write, FUTEX_CLOCK_REALTIME,
    FUTEX_PRIVATE_FLAG, FUTEX_WAIT_BITSET,
};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ptfuzz_abi::buffers::{Overrun, PLAIN, RECEIVING, VECTORED, WITH_PATH};
use ptfuzz_abi::crash::{LastWords, STDERR};
use ptfuzz_abi::heap::{PACKED, PAGED};
use ptfuzz_abi::identity::Identity;
use ptfuzz_abi::steady::{RANDOM_DEVICES, Steady};

use super::autopsy::{Access, AccessKind, AddressSpace, Autopsy, Lead, Trail};
use super::fault::{Fault, Handler, is_caught};
use super::overrun::has_received_too_much;
use super::waits::{RealWait, skip_sleep, wait_for_deadline};
use crate::sandbox::seccomp::{Action, Filter};
use crate::sandbox::tracee::{CODE_SEGMENT_64, end_if_32_bit, steady_auxiliary_vector, wait_for};
use crate::{Instance, Outcome, ProcessMemory, Sandbox, SandboxKind};

/// The calls with which a handler ends its own process.
const ENDING_CALLS: [i64; 4] = [libc::SYS_exit_group, libc::SYS_kill, libc::SYS_tkill, libc::SYS_tgkill];
/// The same in a 32-bit process.
const ENDING_CALLS_32: [i64; 4] = [252, 37, 238, 270];

/// Stops only the calls that the tracer answers or must know of.
pub(super) fn filter(steady: bool, is_guarded: bool) -> Filter {
    let mut filter = Filter::new(Action::Allow);
    // A process that has a filter cannot enter strict mode.
    filter.when(__NR_seccomp, 0, libc::SECCOMP_SET_MODE_STRICT, Action::Trace);
    filter.when(__NR_prctl, 0, libc::PR_SET_SECCOMP as u32, Action::Trace);
    if is_guarded {
        filter.always(&VECTORED, Action::Trace);
        for (index, calls) in (0..).zip(WITH_PATH).chain([(1, &PLAIN[..])]) {
            for (&call, zone) in calls.iter().flat_map(|call| [(call, PAGED), (call, PACKED)]) {
                filter.when_within(call, index, zone.start..zone.start + zone.len, Action::Trace);
            }
        }
    }
    filter.always(&Identity::CALLS, Action::Trace);
    filter.always(&[__NR_rt_sigreturn], Action::Trace);
    filter.when(__NR_write, 0, STDERR, Action::Trace);
    if steady {
        filter.always(&Steady::CALLS, Action::Trace);
        filter.always(&[__NR_nanosleep, __NR_clock_nanosleep, __NR_timerfd_settime], Action::Trace);
        filter.when_masked(
            __NR_futex,
            1,
            !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME),
            FUTEX_WAIT_BITSET,
            Action::Trace,
        );
        // Any descriptor but stdin may be a device for random bytes.
        filter.when(__NR_read, 0, 0, Action::Allow);
        filter.always(&[__NR_read], Action::Trace);
    }
    filter
}

pub(super) struct Ending {
    pub outcome: Outcome,
    pub autopsy: Autopsy,
}

/// What the threads of a process share.
#[derive(Clone, Default)]
struct Process {
    steady: Option<Steady>,
    last_words: LastWords,
    trail: Trail,
}

struct Thread {
    identity: Identity,
    process: Rc<RefCell<Process>>,
    /// The fault that was passed on at the last stop.
    delivering: Option<Fault>,
    /// Whether the next stop is the first instruction of that fault's handler.
    entering_handler: bool,
    /// Outermost first.
    handlers: Vec<Handler>,
    real_wait: Option<RealWait>,
    /// That of the call under way, should it receive so much.
    overrun: Option<Overrun>,
}

struct Tracer {
    sandbox_kind: SandboxKind,
    is_daemon: bool,
    is_guarded: bool,
    lead: Lead,
    threads: HashMap<Pid, Thread>,
    /// New threads that stopped before their parent announced them.
    unannounced: HashSet<Pid>,
    crash: Option<Ending>,
    /// The first process, and the exit status with which it counts as crashed.
    crash_exit: Option<(Pid, u8)>,
}

/// Runs the instance until none of its processes is left. A crash ends them all.
pub(super) fn follow(instance: &Instance, sandbox: &Sandbox, steady: bool, lead: Lead) -> io::Result<Ending> {
    let first = instance.pid();
    let options = Options::PTRACE_O_EXITKILL
        | Options::PTRACE_O_TRACESECCOMP
        | Options::PTRACE_O_TRACESYSGOOD
        | Options::PTRACE_O_TRACECLONE
        | Options::PTRACE_O_TRACEFORK
        | Options::PTRACE_O_TRACEVFORK
        | Options::PTRACE_O_TRACEEXEC
        | Options::PTRACE_O_TRACEEXIT;
    // Here and below, a request fails only if the thread was killed, which a later wait reports.
    let _ = ptrace::setoptions(first, options);
    lead.arm(first);
    resume(first, libc::PTRACE_CONT, 0);
    let process = Process { steady: steady.then(Steady::default), ..Process::default() };
    let threads = [(first, Thread::new(sandbox.identity(), Rc::new(process.into())))].into();
    let crash_exit = sandbox.crash_exit_code().map(|status| (first, status));
    let mut tracer = Tracer {
        threads,
        unannounced: HashSet::new(),
        crash: None,
        crash_exit,
        sandbox_kind: sandbox.kind(),
        is_guarded: sandbox.guarded_end().is_some(),
        lead,
        is_daemon: sandbox.listen().is_some(),
    };
    let mut first_outcome = None;
    loop {
        let (pid, status) = match wait_for(Pid::from_raw(-1)) {
            Err(error) if error.raw_os_error() == Some(libc::ECHILD) => break,
            event => event?,
        };
        if libc::WIFSTOPPED(status) {
            let (request, signal) = tracer.on_stop(pid, status).unwrap_or((Some(libc::PTRACE_CONT), 0));
            request.inspect(|&request| resume(pid, request, signal));
            continue;
        }
        tracer.threads.remove(&pid);
        let outcome = outcome_of(status);
        if pid == first {
            first_outcome.get_or_insert(outcome);
        }
        if let Outcome::Crashed(_) = outcome {
            tracer.crash.get_or_insert(Ending { outcome, autopsy: Autopsy::default() });
        }
        if tracer.crash.is_some() {
            instance.kill_switch().pull();
        }
    }
    let outcome = first_outcome.unwrap_or(Outcome::Killed(libc::SIGKILL));
    Ok(tracer.crash.unwrap_or(Ending { outcome, autopsy: Autopsy::default() }))
}

fn outcome_of(status: i32) -> Outcome {
    if libc::WIFSIGNALED(status) {
        Outcome::from_signal(libc::WTERMSIG(status))
    } else {
        Outcome::Exited(libc::WEXITSTATUS(status) as u8)
    }
}

fn resume(pid: Pid, request: u32, signal: i32) {
    // SAFETY: the requests that resume a tracee take no pointer.
    unsafe { libc::ptrace(request, pid.as_raw(), 0usize, signal as usize) };
}

impl Tracer {
    /// How to resume the thread, if at all, and with which signal.
    fn on_stop(&mut self, pid: Pid, status: i32) -> nix::Result<(Option<u32>, i32)> {
        let (signal, event) = (libc::WSTOPSIG(status), status >> 16);
        if matches!(event, libc::PTRACE_EVENT_STOP | libc::PTRACE_EVENT_EXEC) {
            // A new thread or program starts with clear debug registers.
            self.lead.arm(pid);
        }
        let Some(thread) = self.threads.get_mut(&pid) else {
            let is_new = event == libc::PTRACE_EVENT_STOP && self.unannounced.insert(pid);
            return Ok(((!is_new).then_some(libc::PTRACE_CONT), 0));
        };
        match event {
            0 if signal == libc::SIGTRAP | 0x80 => {
                let overrun = thread.on_return(pid)?;
                self.end_for_overrun(pid, overrun, AccessKind::Write)?;
            }
            0 => {
                let info = ptrace::getsiginfo(pid)?;
                let fault = Fault::new(&info, ptrace::getregs(pid)?);
                let process = Rc::clone(&thread.process);
                let trail = &mut process.borrow_mut().trail;
                if signal == libc::SIGTRAP && trail.on_trap(pid, &self.lead, info.si_code, &fault.registers) {
                    return Ok((Some(libc::PTRACE_CONT), 0));
                }
                // A heap error counts whatever handler the program has.
                if let Some(autopsy) =
                    self.is_guarded.then(|| Autopsy::of_heap_error(pid, &fault, trail)).flatten()
                {
                    self.crash.get_or_insert(Ending { outcome: Outcome::Crashed(libc::SIGABRT), autopsy });
                    return Ok((Some(libc::PTRACE_CONT), libc::SIGKILL));
                }
                let (request, signal) = thread.on_signal(pid, fault);
                return Ok((Some(request), signal));
            }
            // A stop signal holds the thread until SIGCONT, as it would untraced.
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => return Ok((Some(libc::PTRACE_LISTEN), 0)),
            libc::PTRACE_EVENT_SECCOMP => {
                let overrun = if self.is_guarded { thread.check_buffers(pid)? } else { None };
                thread.on_call(pid, self.is_daemon)?;
                if thread.real_wait.is_some() || thread.overrun.is_some() {
                    return Ok((Some(libc::PTRACE_SYSCALL), 0));
                }
                self.end_for_overrun(pid, overrun, AccessKind::Read)?;
            }
            libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK => {
                let child = Pid::from_raw(ptrace::getevent(pid)? as i32);
                let process = match event {
                    libc::PTRACE_EVENT_CLONE => Rc::clone(&thread.process),
                    _ => Rc::new(RefCell::clone(&thread.process)),
                };
                let identity = thread.identity;
                self.threads.insert(child, Thread::new(identity, process));
                if self.unannounced.remove(&child) {
                    resume(child, libc::PTRACE_CONT, 0);
                }
            }
            libc::PTRACE_EVENT_EXEC => {
                // Whichever thread called `execve` now has the leader's id.
                let caller = Pid::from_raw(ptrace::getevent(pid)? as i32);
                let Thread { mut identity, process, .. } =
                    self.threads.remove(&caller).ok_or(Errno::ESRCH)?;
                identity.exec();
                end_if_32_bit(pid, self.sandbox_kind).map_err(|_| Errno::ESRCH)?;
                process.borrow_mut().last_words = LastWords::default();
                process.borrow_mut().trail.on_exec();
                if process.borrow().steady.is_some() {
                    let _ = steady_auxiliary_vector(pid);
                }
                self.threads.insert(pid, Thread::new(identity, process));
            }
            libc::PTRACE_EVENT_EXIT if self.crash.as_ref().is_none_or(|crash| crash.autopsy.is_blank()) => {
                let is_in = |first: Pid| std::path::Path::new(&format!("/proc/{first}/task/{pid}")).exists();
                let crash_exit_code =
                    self.crash_exit.filter(|&(first, _)| is_in(first)).map(|(_, status)| status);
                if let Some(fault) = thread.fatal_fault(pid, crash_exit_code)? {
                    let autopsy = Autopsy::of_crash(pid, &fault, &thread.process.borrow().trail);
                    self.crash = Some(Ending { outcome: Outcome::Crashed(fault.signal), autopsy });
                }
            }
            _ => {}
        }
        Ok((Some(libc::PTRACE_CONT), 0))
    }

    fn end_for_overrun(&mut self, pid: Pid, overrun: Option<Overrun>, kind: AccessKind) -> nix::Result<()> {
        let Some((Overrun { address, .. }, thread)) = overrun.zip(self.threads.get(&pid)) else {
            return Ok(());
        };
        let trail = &thread.process.borrow().trail;
        let autopsy = Autopsy::of_overrun(pid, ptrace::getregs(pid)?, Access { kind, address }, trail);
        self.crash.get_or_insert(Ending { outcome: Outcome::Crashed(libc::SIGABRT), autopsy });
        kill(pid, Signal::SIGKILL)
    }
}

impl Thread {
    fn new(identity: Identity, process: Rc<RefCell<Process>>) -> Self {
        Self {
            identity,
            process,
            delivering: None,
            entering_handler: false,
            handlers: Vec::new(),
            real_wait: None,
            overrun: None,
        }
    }

    fn on_signal(&mut self, pid: Pid, fault: Fault) -> (u32, i32) {
        let Fault { signal, registers, .. } = fault;
        let delivered = self.delivering.take();
        if std::mem::take(&mut self.entering_handler) && signal == libc::SIGTRAP {
            self.handlers.extend(delivered.and_then(|fault| Handler::enter(pid, fault, registers.rsp)));
            return (libc::PTRACE_CONT, 0);
        }
        if let Outcome::Crashed(_) = Outcome::from_signal(signal) {
            self.handlers.retain(|handler| handler.frame.is_live(&mut ProcessMemory(pid), registers.rsp));
            self.delivering = Some(fault);
            self.entering_handler = is_caught(pid, signal);
        }
        // A step that delivers a signal stops at its handler's first instruction.
        (if self.entering_handler { libc::PTRACE_SINGLESTEP } else { libc::PTRACE_CONT }, signal)
    }

    /// Gives the overrun of a call that sends. That of one which receives has to wait for its result.
    fn check_buffers(&mut self, pid: Pid) -> nix::Result<Option<Overrun>> {
        let registers = ptrace::getregs(pid)?;
        let number = registers.orig_rax as u32;
        let mut overrun = Overrun::of(number, &arguments(&registers), &mut ProcessMemory(pid));
        self.overrun = overrun.take_if(|_| RECEIVING.contains(&number));
        Ok(overrun)
    }

    /// Gives the call's overrun, if it has come about.
    fn on_return(&mut self, pid: Pid) -> nix::Result<Option<Overrun>> {
        let mut registers = ptrace::getregs(pid)?;
        if let Some((wait, steady)) = self.real_wait.take().zip(self.process.borrow_mut().steady.as_mut()) {
            wait.end(&mut registers, steady);
        }
        ptrace::setregs(pid, registers)?;
        Ok(self.overrun.take().filter(|&overrun| has_received_too_much(pid, overrun, &registers)))
    }

    fn on_call(&mut self, pid: Pid, is_daemon: bool) -> nix::Result<()> {
        let mut registers = ptrace::getregs(pid)?;
        let number = registers.orig_rax as u32;
        if number == __NR_rt_sigreturn {
            // The handler's `ret` has taken the return address off the frame.
            self.handlers.retain(|handler| handler.frame.address != registers.rsp.wrapping_sub(8));
            return Ok(());
        }
        let args = arguments(&registers);
        let memory = &mut ProcessMemory(pid);
        let process = &mut *self.process.borrow_mut();
        if number == __NR_write && args[0] as u32 == STDERR {
            process.last_words.note_write(memory, args[1], args[2]);
            if process.last_words.has_rust_panic() {
                process.trail.on_panic(pid, &registers);
            }
            return Ok(());
        }
        if let Some(steady) = process.steady.as_ref().filter(|_| is_daemon) {
            self.real_wait = RealWait::begin(&mut registers, steady, memory);
            if self.real_wait.is_some() {
                return ptrace::setregs(pid, registers);
            }
        }
        // With flags, the second is how libseccomp probes, and must fail.
        let is_strict_mode = [
            (__NR_prctl, libc::PR_SET_SECCOMP as u32, libc::SECCOMP_MODE_STRICT),
            (__NR_seccomp, libc::SECCOMP_SET_MODE_STRICT, 0),
        ]
        .contains(&(number, args[0] as u32, args[1] as u32));
        let answer = is_strict_mode
            .then_some(0)
            .or_else(|| self.identity.answer(number, &args, memory))
            .or_else(|| {
                let steady = process.steady.as_mut()?;
                if number == __NR_futex {
                    return wait_for_deadline(steady, &args, memory);
                }
                if number == __NR_read && is_random_device(pid, args[0] as i32) {
                    return steady.answer(__NR_getrandom, &[args[1], args[2], 0, 0, 0, 0], memory);
                }
                steady.answer(number, &args, memory).or_else(|| skip_sleep(steady, number, &args, memory))
            });
        let Some(result) = answer else { return Ok(()) };
        // Call number -1 makes the kernel skip the call.
        (registers.orig_rax, registers.rax) = (u64::MAX, result as u64);
        ptrace::setregs(pid, registers)
    }

    /// As the thread exits: the crash that ends its process, be it directly, from a handler or by an exit.
    fn fatal_fault(&self, pid: Pid, crash_exit_code: Option<u8>) -> nix::Result<Option<Fault>> {
        let registers = ptrace::getregs(pid)?;
        let outcome = outcome_of(ptrace::getevent(pid)? as i32);
        let direct = self.delivering.filter(|fault| outcome == Outcome::Crashed(fault.signal));
        let ending_calls = if registers.cs == CODE_SEGMENT_64 { ENDING_CALLS } else { ENDING_CALLS_32 };
        // A thread that another one's exit finds in a handler might yet have recovered.
        if direct.is_none() && !ending_calls.contains(&(registers.orig_rax as i64)) {
            return Ok(None);
        }
        // A frame can outlive its handler in a part of the stack that later calls have left untouched.
        let handled = self.handlers.iter().find(|handler| {
            handler.frame.is_live(&mut ProcessMemory(pid), registers.rsp)
                && AddressSpace::with(pid, |space| {
                    space.may_be_called_from(&registers, handler.frame.address)
                })
        });
        let reported = matches!(outcome, Outcome::Exited(status)
            if crash_exit_code == Some(status) || self.process.borrow().last_words.is_crash(status));
        let reported = reported.then_some(Fault { signal: 0, address: None, registers });
        Ok(handled.map(|handler| handler.fault).or(direct).or(reported))
    }
}

fn arguments(registers: &libc::user_regs_struct) -> [u64; 6] {
    [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9]
}

fn is_random_device(pid: Pid, fd: i32) -> bool {
    let path = std::fs::read_link(format!("/proc/{pid}/fd/{fd}"));
    path.is_ok_and(|path| RANDOM_DEVICES.contains(&path.as_os_str().as_encoded_bytes()))
}
