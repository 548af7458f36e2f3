//! Why a capture failed.

use std::io;

use super::Missing;

/// A system call that capture depends on failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}; {}", self.fix())]
pub struct CaptureError {
    action: Action,
    cause: io::Error,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Action {
    #[error("open the trace event")]
    Open,
    #[error("map the trace ring")]
    Map,
    #[error("set the address filters")]
    Filter,
    #[error("start or stop the trace")]
    Switch,
}

impl Action {
    pub fn failed(self, cause: io::Error) -> CaptureError {
        CaptureError { action: self, cause }
    }
}

impl CaptureError {
    /// The condition that the failure shows to be unmet, where the error number tells.
    pub(super) fn missing(&self) -> Option<Missing> {
        match (self.action, self.cause.raw_os_error()?) {
            (Action::Open, libc::EBUSY) => Some(Missing::Busy),
            (Action::Map, libc::EPERM) => Some(Missing::LockedMemory),
            _ => None,
        }
    }

    pub(super) fn cause(&self) -> &io::Error {
        &self.cause
    }

    fn fix(&self) -> &'static str {
        match (self.missing(), self.action, self.cause.raw_os_error()) {
            (Some(missing), ..) => missing.fix(),
            (_, Action::Open, Some(libc::EACCES)) => {
                "a set-id or non-dumpable target can be traced only with CAP_PERFMON; grant it or use `--tracer soft`"
            }
            _ => "`--tracer soft` needs no PT",
        }
    }
}
