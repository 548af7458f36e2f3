//! Signals as the target sees them.
//!
//! The kernel has one handler for everything, the agent's, and blocks nothing. The target's actions, masks and
//! pending signals are the agent's data, so they cost no system call, restoring them is a copy, and a target
//! cannot take away `SIGSEGV` or `SIGSYS` from the agent.

mod calls;
mod delivery;
mod handler;
mod timers;

use arrayvec::ArrayVec;
pub use handler::{
    ATTENTION, catch_all, die_by, discard_incoming, expect_step, forward_stops_to, holding_back, on_signal,
};
use linux_raw_sys::general::{
    __NR_rt_sigprocmask, __NR_rt_sigtimedwait, SIG_BLOCK, SIGCHLD, SIGCONT, SIGKILL, SIGSTOP, SIGTSTP,
    SIGTTIN, SIGTTOU, SIGURG, SIGWINCH,
};
use ptfuzz_abi::context::reg::RSP;
use ptfuzz_abi::crash::SignalFrame;
pub use timers::Timers;

use crate::machine::fixed::registers;
use crate::machine::user::User;

const SIG_DFL: u64 = 0;
const SIG_IGN: u64 = 1;
const LAST_SIGNAL: u32 = 64;

/// A signal's member in a mask.
pub const fn bit(signal: u32) -> u64 {
    1 << (signal - 1)
}

const UNCATCHABLE: u64 = bit(SIGKILL) | bit(SIGSTOP);
/// Nobody would continue a target that stops, so the signals of job control count as these do.
const IGNORED_BY_DEFAULT: u64 =
    bit(SIGCHLD) | bit(SIGURG) | bit(SIGWINCH) | bit(SIGCONT) | bit(SIGTSTP) | bit(SIGTTIN) | bit(SIGTTOU);

/// The kernel's `sigaction`.
#[derive(Clone, Copy, Default)]
struct Action {
    handler: u64,
    flags: u64,
    restorer: u64,
    mask: u64,
}

impl Action {
    fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }
}

/// The part of a `siginfo` that most signals use.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Info {
    signal: u32,
    errno: i32,
    code: i32,
    /// A fault's address or the sender's ids, then a status or a value.
    details: [u64; 2],
}

impl Info {
    /// As a whole `siginfo`.
    fn words(&self) -> [u64; 16] {
        let mut words = [0; 16];
        words[0] = u64::from(self.signal) | u64::from(self.errno as u32) << 32;
        words[1] = (self.code as u32).into();
        words[2..4].copy_from_slice(&self.details);
        words
    }
}

/// The process's share of the signal state.
#[derive(Clone)]
pub struct Signals {
    actions: [Action; LAST_SIGNAL as usize],
    infos: [Info; LAST_SIGNAL as usize],
    pending: u64,
    /// Real-time signals for the process that wait behind a pending one of their number.
    queued: ArrayVec<Info, 32>,
    /// Signals that a `signalfd` reads, which the kernel must therefore keep pending itself.
    left_to_kernel: u64,
}

impl Signals {
    pub fn new(ignored: u64) -> Self {
        let actions =
            core::array::from_fn(|index| Action { handler: ignored >> index & SIG_IGN, ..Action::default() });
        Self { actions, infos: [Info::default(); _], pending: 0, queued: ArrayVec::new(), left_to_kernel: 0 }
    }

    /// The signals that the target has asked to ignore, which `execve` keeps.
    pub fn ignored(&self) -> u64 {
        (1..=LAST_SIGNAL).filter(|&signal| self.action(signal).handler == SIG_IGN).map(bit).sum()
    }

    /// At the start of a run: has the kernel keep the signals for a `signalfd`, and drops an earlier run's.
    pub fn reset_kernels_share(&self) {
        if self.left_to_kernel != 0 {
            let _ = syscall!(__NR_rt_sigprocmask, SIG_BLOCK, &self.left_to_kernel, 0, 8);
            while syscall!(__NR_rt_sigtimedwait, &self.left_to_kernel, 0, &[0_u64; 2], 8).is_ok() {}
        }
    }

    pub fn has_pending(&self) -> bool {
        self.pending != 0
    }

    fn action(&self, signal: u32) -> Action {
        self.actions[signal as usize - 1]
    }

    fn has_no_effect(&self, signal: u32) -> bool {
        let handler = self.action(signal).handler;
        handler == SIG_IGN || handler == SIG_DFL && IGNORED_BY_DEFAULT & bit(signal) != 0
    }
}

/// A thread's share of the signal state.
#[derive(Clone, Copy, Default)]
pub struct ThreadSignals {
    pub mask: u64,
    pending: u64,
    /// The mask to go back to after a call that waits with another.
    mask_before_call: Option<u64>,
    /// The alternate stack's start and size.
    stack: Option<(u64, u64)>,
    /// A crash signal whose handler has not finished, and that handler's frame.
    crash_in_hand: Option<(u32, SignalFrame)>,
}

impl ThreadSignals {
    pub fn with_mask(mask: u64) -> Self {
        Self { mask, ..Self::default() }
    }

    pub fn has_pending(&self) -> bool {
        self.pending != 0
    }

    /// Called when a system call returns without running a handler.
    pub fn finish_call(&mut self) {
        self.mask = self.mask_before_call.take().unwrap_or(self.mask);
        // The sooner a jump out of a handler is noticed, the less its stale frame can mislead.
        self.crash_in_hand();
    }

    /// The crash that the running thread is handling. It is forgotten once the thread is seen outside.
    pub fn crash_in_hand(&mut self) -> Option<u32> {
        self.crash_in_hand.take_if(|(_, frame)| !frame.is_live(&mut User, registers().general[RSP]));
        self.crash_in_hand.map(|(signal, _)| signal)
    }
}
