//! Native runs under the guarded allocator.

use std::time::Duration;

use super::{Native, NativeRun};
use crate::{Error, GuardedEnd, Outcome, Unguardable};

/// Each allocation costs system calls there, so a run gets so many times its usual limit.
const SLOWDOWN: u32 = 4;

impl Native {
    /// The same, with the guarded allocator in the target.
    pub fn guarded(&self, end: GuardedEnd) -> Result<Self, Unguardable> {
        let surveyed = self.guarded.get_or_init(|| self.sandbox.guarded(end));
        Ok(Self { sandbox: surveyed.as_ref().map_err(Clone::clone)?.guarded(end)?, ..self.clone() })
    }

    /// Runs `input` with each of `ends` guarded in turn, and gives the first run that has a heap error.
    pub fn find_heap_error(
        &self,
        input: &[u8],
        limit: Duration,
        ends: &[GuardedEnd],
    ) -> Result<Option<NativeRun>, Error> {
        for &end in ends {
            let run = self.guarded(end)?.run(input, limit.saturating_mul(SLOWDOWN), true)?;
            if run.needs_guard.is_some() {
                return Ok(Some(run));
            }
        }
        Ok(None)
    }

    /// A damaged heap fails in whichever `malloc` or `free` comes upon it. This blames the error that did it.
    pub(super) fn blame_heap_error(&self, input: &[u8], limit: Duration, run: NativeRun) -> NativeRun {
        // Some versions of `free` leave no frame of their own.
        let last_words = run.stderr.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        let has_complained = run.outcome == Outcome::Crashed(libc::SIGABRT)
            && ["free()", "malloc", "realloc()", "munmap_chunk()", "double free", "corrupted "]
                .iter()
                .any(|opening| last_words.starts_with(opening.as_bytes()));
        if !self.sandbox.may_check_heap() || !run.crash.is_in_allocator && !has_complained {
            return run;
        }
        match self.find_heap_error(input, limit, &GuardedEnd::BOTH) {
            Ok(Some(error)) => NativeRun { fault: error.fault, crash: error.crash, ..run },
            // The crash stands without an explanation.
            _ => run,
        }
    }
}
