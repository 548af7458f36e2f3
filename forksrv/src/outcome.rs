//! What a run gives back.

use ptfuzz_abi::mailbox::{NO_SIGNAL, is_crash};

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The target exited with this status.
    Exited(u8),
    /// A fault or abort with this signal ended a process of the run. Zero stands for a panic, a sanitizer's
    /// report or [`Target::crash_exit_code`](crate::Target).
    Crashed(i32),
    /// A signal that is no fault, such as `SIGTERM` or `SIGKILL`, ended the target.
    Killed(i32),
    /// The time limit passed.
    TimedOut,
}

impl Outcome {
    /// The outcome of a process that `signal` ended.
    pub fn from_signal(signal: i32) -> Self {
        if signal as u32 == NO_SIGNAL || is_crash(signal as u32) {
            Self::Crashed(signal)
        } else {
            Self::Killed(signal)
        }
    }
}

/// One non-zero cell of a run's bitmap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Hit {
    /// The edge's slot.
    pub slot: u32,
    /// For n hits, ((n − 1) mod 255) + 1.
    pub count: u8,
}
