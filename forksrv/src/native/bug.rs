//! The one meaning of "the same bug", for a campaign's findings, `triage` and `tmin`.

use std::fmt;

use super::{Cause, NativeRun};
use crate::Outcome;

/// A kind of failure at a place, in words that are safe to print. Inputs with equal ones have the same bug.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bug(pub String);

impl fmt::Display for Bug {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl NativeRun {
    /// `None` if the run did not crash.
    pub fn bug(&self) -> Option<Bug> {
        let Outcome::Crashed(signal) = self.outcome else { return None };
        let kind = match (self.cause(), signal) {
            (Some(cause), _) => cause.name(),
            // Which of the two a bad pointer gives depends on its value.
            (None, libc::SIGSEGV | libc::SIGBUS) => "bad memory access",
            (None, libc::SIGABRT) => "abort",
            (None, libc::SIGFPE) => "arithmetic error",
            (None, libc::SIGILL) => "illegal instruction",
            (None, libc::SIGTRAP) => "trap",
            (None, libc::SIGSYS) => "bad system call",
            (None, _) => "fatal exit",
        };
        let place = self.fault.as_ref().map_or("an unknown place", |place| &place.0);
        Some(Bug(format!("{kind} at {place}")))
    }

    /// What kind of bug it met, where more is known than the signal.
    pub fn cause(&self) -> Option<Cause> {
        self.crash.cause
    }
}
