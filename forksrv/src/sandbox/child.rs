//! What runs in the fuzzer's children: init, and the target up to its `execve`.
//!
//! Both share the fuzzer's memory, so a launch costs the same however large the fuzzer has grown. They
//! share its thread-local storage too. Nothing here may allocate, lock or panic, and of libc's system calls
//! only `clone` and `close` are made. Some of `rustix`'s assert that they cannot fail or give zero, so read the source
//! of any that you add.

use std::ffi::{CStr, CString, c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result, read};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use super::scratch::remove_tree;
use super::step::Step;
use super::sys::{self, ShortPath, address, syscall};
use super::watch::{self, Watch};

/// Reports from the children are a pair of numbers: one of these tags or a step's index, and a value.
pub(super) const READY: i32 = -1;
/// The value is the target's wait status.
pub(super) const ENDED: i32 = -2;
/// The value is an `errno`, as it is for a step.
pub(super) const EXEC_FAILED: i32 = -3;
pub(super) const INIT_FAILED: i32 = -4;
/// The value is an [`Excess`](watch::Excess), for which init ends the instance.
pub(super) const TOOK_TOO_MUCH: i32 = -5;

/// Everything that the children need, made beforehand.
pub(super) struct Plan {
    /// Init's steps, then from `first_target_step` the target's.
    pub steps: Vec<Step>,
    pub first_target_step: usize,
    pub program: CString,
    pub argv: Strings,
    pub envp: Strings,
    /// Whether the last variable is `LISTEN_PID`, which only the target can fill in.
    pub tells_pid: bool,
    /// The children's end of the socket to the fuzzer. When the other end closes, the instance ends.
    pub channel: RawFd,
    /// The descriptors that the steps use, and `channel`, sorted.
    pub descriptors: Vec<RawFd>,
    /// Without namespaces, the directory for init to remove. It then also ends the processes itself.
    pub host_scratch: Option<CString>,
    pub resident_limit: u64,
}

/// Strings with the array of pointers that `execve` takes.
pub(super) struct Strings {
    pointers: Vec<AtomicUsize>,
    _strings: Vec<CString>,
}

impl Strings {
    pub(super) fn new(strings: Vec<CString>) -> Self {
        let pointers = strings.iter().map(|string| address(string.as_ptr())).chain([0]);
        Self { pointers: pointers.map(AtomicUsize::new).collect(), _strings: strings }
    }

    /// `string` must last for as long as the pointers are used.
    fn replace_last(&self, string: &CStr) {
        if let [.., last, _null] = &self.pointers[..] {
            last.store(address(string.as_ptr()), Ordering::Relaxed);
        }
    }
}

impl Plan {
    fn channel(&self) -> BorrowedFd<'_> {
        // SAFETY: the children never close it.
        unsafe { BorrowedFd::borrow_raw(self.channel) }
    }

    fn report(&self, tag: i32, value: i32) {
        // If this fails the fuzzer is gone, and nobody is left to tell.
        let _ = send(self.channel(), [tag, value].map(i32::to_ne_bytes).as_flattened(), SendFlags::NOSIGNAL);
    }

    fn fuzzer_says_go(&self) -> bool {
        // Not `read`, which a native run's filter hands to a tracer that is not there yet.
        recv(self.channel(), &mut [0], RecvFlags::empty()).is_ok_and(|(len, _)| len == 1)
    }

    fn run_steps(&self, range: std::ops::Range<usize>) -> bool {
        self.steps.iter().enumerate().take(range.end).skip(range.start).all(|(index, step)| {
            // SAFETY: this is a child of the fuzzer.
            unsafe { step.run() }.map_err(|errno| self.report(index as i32, errno.raw_os_error())).is_ok()
        })
    }
}

/// Init's `main`. It starts with every signal blocked, and keeps them so.
pub(super) extern "C" fn init(plan: *mut c_void) -> c_int {
    // SAFETY: the fuzzer keeps the plan until it has reaped this process.
    let plan = unsafe { &*plan.cast::<Plan>() };
    if let Err(errno) = start_and_serve(plan) {
        plan.report(INIT_FAILED, errno.raw_os_error());
    }
    if let Some(scratch) = &plan.host_scratch {
        let _ = end_descendants();
        remove_tree(scratch);
    }
    0
}

fn start_and_serve(plan: &Plan) -> Result<()> {
    // SAFETY: this process has its own table of descriptors, and uses only the plan's.
    unsafe { sys::close_all_but(&plan.descriptors) }?;
    sys::reset_signal_actions();
    // Its own session and name keep it alive to tidy up when the fuzzer is killed by group or by name.
    process::setsid()?;
    rustix::thread::set_name(c"sandbox-init")?;
    process::set_child_subreaper(Some(process::getpid()))?;
    if !plan.fuzzer_says_go() || !plan.run_steps(0..plan.first_target_step) {
        return Ok(());
    }

    let mut stack = std::mem::MaybeUninit::<[u128; 4096]>::uninit();
    // Sharing descriptors until `execve` is how init comes to hold the seccomp listener.
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::SIGCHLD;
    let argument = std::ptr::from_ref(plan).cast_mut().cast();
    // SAFETY: this process sleeps for as long as the child uses the stack.
    let pid = unsafe { libc::clone(target, stack.as_mut_ptr().add(1).cast(), flags, argument) };
    let target = Pid::from_raw(pid.max(0)).ok_or(Errno::AGAIN)?;

    let listener = plan.steps.iter().find_map(|step| match step {
        Step::Seccomp(filter) => filter.listener(),
        _ => None,
    });
    let other = listener.unwrap_or(plan.channel);
    // SAFETY: the rest were for the target, which has its own table by now.
    unsafe { sys::close_all_but(&[plan.channel.min(other), plan.channel.max(other)]) }?;
    // SAFETY: it was just kept open, and stays so.
    serve(plan, target, listener.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) }))
}

extern "C" fn target(plan: *mut c_void) -> c_int {
    // SAFETY: init holds the plan.
    let plan = unsafe { &*plan.cast::<Plan>() };
    if plan.run_steps(plan.first_target_step..plan.steps.len()) {
        plan.report(READY, 0);
        if plan.fuzzer_says_go() {
            sys::set_signal_mask(0);
            let own_id = ShortPath::new(format_args!("LISTEN_PID={}", process::getpid().as_raw_pid()));
            if plan.tells_pid {
                plan.envp.replace_last(own_id.as_c_str());
            }
            let [argv, envp] = [&plan.argv, &plan.envp].map(|strings| address(strings.pointers.as_ptr()));
            // SAFETY: the strings end in a zero byte, and the arrays in a null pointer.
            let result = unsafe { syscall(libc::SYS_execve, [address(plan.program.as_ptr()), argv, envp]) };
            if let Err(errno) = result {
                plan.report(EXEC_FAILED, errno.raw_os_error());
            }
        }
    }
    127
}

/// Reaps orphans until the fuzzer hangs up. The target's end is not the instance's: a daemon lives on.
fn serve(plan: &Plan, target: Pid, mut listener: Option<BorrowedFd>) -> Result<()> {
    let child_ended = 1u64 << (libc::SIGCHLD - 1);
    // SAFETY: the set has the size given, and the new descriptor has no other owner.
    let signals = unsafe {
        let args = [usize::MAX, address(&child_ended), size_of::<u64>(), libc::SFD_NONBLOCK as usize];
        OwnedFd::from_raw_fd(syscall(libc::SYS_signalfd4, args)? as RawFd)
    };
    let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK)?;
    let period = Timespec { tv_sec: 0, tv_nsec: watch::PERIOD.subsec_nanos().into() };
    timerfd_settime(
        &timer,
        TimerfdTimerFlags::empty(),
        &Itimerspec { it_interval: period, it_value: period },
    )?;
    let mut watch = Watch::new();
    loop {
        let _ = read(&signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            if pid == target {
                plan.report(ENDED, status.as_raw());
            }
        }
        let mut events = [
            PollFd::from_borrowed_fd(plan.channel(), PollFlags::RDHUP),
            PollFd::new(&signals, PollFlags::IN),
            PollFd::from_borrowed_fd(listener.unwrap_or(signals.as_fd()), PollFlags::IN),
            PollFd::new(&timer, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut events, None))?;
        let [hung_up, _, asked, due] = events.map(|event| event.revents());
        if !due.is_empty()
            && read(&timer, &mut [0; 8]).is_ok()
            && let Some(excess) = watch.find_excess(plan.resident_limit, plan.host_scratch.as_deref())
        {
            plan.report(TOOK_TOO_MUCH, excess as i32);
            return Ok(());
        }
        match listener {
            _ if !hung_up.is_empty() => return Ok(()),
            // It fails only if the asker has died or been interrupted.
            Some(listener) if asked.contains(PollFlags::IN) => judge_signal(listener, target).unwrap_or(()),
            _ if asked.contains(PollFlags::HUP) => listener = None,
            _ => {}
        }
    }
}

/// Lets a call that aims a signal go ahead if the receiver is in the instance's `session`.
fn judge_signal(listener: BorrowedFd, session: Pid) -> Result<()> {
    let fd = listener.as_raw_fd() as usize;
    // SAFETY: the structure is plain numbers, and is the one that this request fills.
    let request = unsafe {
        let mut request: libc::seccomp_notif = std::mem::zeroed();
        syscall(libc::SYS_ioctl, [fd, libc::SECCOMP_IOCTL_NOTIF_RECV as usize, address(&raw mut request)])?;
        request
    };
    let is_fcntl = i64::from(request.data.nr) == libc::SYS_fcntl;
    // 0 is the caller's own group, and a negative id the group with that leader.
    let verdict = match request.data.args[if is_fcntl { 2 } else { 0 }] as i32 {
        0 => Ok(true),
        -1 | i32::MIN => Ok(false),
        id => sys::session_of(id.abs()).map(|found| found == Some(session)),
    };
    let (error, flags) = match verdict {
        Ok(true) => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        Ok(false) => (-libc::EPERM, 0),
        Err(errno) => (-errno.raw_os_error(), 0),
    };
    let response = libc::seccomp_notif_resp { id: request.id, val: 0, error, flags };
    // SAFETY: the structure is the one that this request reads.
    unsafe { syscall(libc::SYS_ioctl, [fd, libc::SECCOMP_IOCTL_NOTIF_SEND as usize, address(&response)]) }
        .map(drop)
}

/// Kills init's children until it has none. As a subreaper it inherits theirs.
fn end_descendants() -> Result<()> {
    loop {
        let children = rustix::fs::open(c"/proc/thread-self/children", OFlags::RDONLY, Mode::empty())?;
        // No id can be reused before it is reaped here.
        sys::each_number(Some(children), |id| {
            if let Some(child) = id.try_into().ok().and_then(Pid::from_raw) {
                let _ = process::kill_process_group(child, Signal::KILL);
                let _ = process::kill_process(child, Signal::KILL);
            }
        });
        process::wait(WaitOptions::empty())?;
        while process::wait(WaitOptions::NOHANG)?.is_some() {}
    }
}
