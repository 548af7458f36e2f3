//! Tries every way to make an input show its bug.

use std::time::Duration;

use anyhow::Result;
use forksrv::{Config, Error, GuardedEnd, Native, NativeRun, Outcome};

/// A native run includes the program's start, and gets this long on top of the executor's limit.
pub const NATIVE_MARGIN: Duration = Duration::from_secs(1);
/// How often an input is run under the machine's own conditions to tell whether it is flaky.
pub const REPLAYS: usize = 3;

pub struct Examiner {
    pub native: Native,
    pub limit: Duration,
    checks_heap: bool,
}

impl Examiner {
    /// `limit` is for a native run.
    pub fn new(config: &Config, limit: Duration) -> Result<Self> {
        let native = Native::new(&config.target)?.without_observer(config.no_observer);
        Ok(Self { native, limit, checks_heap: !config.target.no_heap_check })
    }

    /// The run that crashes, or else the one that has a heap error, or else an ordinary one.
    pub fn examine(&self, input: &[u8]) -> Result<NativeRun> {
        let run = self.native.confirm(input, self.limit)?.run;
        if let Outcome::Crashed(_) | Outcome::TimedOut = run.outcome {
            return Ok(run);
        }
        Ok(self.heap_error(input)?.unwrap_or(run))
    }

    pub fn heap_error(&self, input: &[u8]) -> Result<Option<NativeRun>> {
        match self.checks_heap.then(|| self.native.find_heap_error(input, self.limit, &GuardedEnd::BOTH)) {
            // A daemon need not survive another allocator.
            None | Some(Err(Error::Unguardable(_) | Error::NotListening { .. })) => Ok(None),
            Some(found) => Ok(found?),
        }
    }

    /// The runs that crash, of [`REPLAYS`].
    pub fn replay(&self, input: &[u8]) -> Result<Vec<NativeRun>> {
        let runs = (0..REPLAYS).map(|_| self.native.run(input, self.limit, false));
        let mut runs = runs.collect::<Result<Vec<_>, _>>()?;
        runs.retain(|run| run.bug().is_some());
        Ok(runs)
    }

    /// As [`examine`](Self::examine), for an input that has had a bug before and so deserves more tries.
    pub fn examine_finding(&self, input: &[u8]) -> Result<NativeRun> {
        let run = self.examine(input)?;
        let is_settled = matches!(run.outcome, Outcome::Crashed(_) | Outcome::TimedOut);
        Ok(if is_settled { run } else { self.replay(input)?.pop().unwrap_or(run) })
    }

    /// An overflow that runs on until it faults is the same bug as one that stops short. This gives such a
    /// crash the name and the sites of its heap error.
    pub fn deepen(&self, input: &[u8], run: NativeRun) -> Result<NativeRun> {
        if run.cause().is_some() || run.crash.access.is_none() {
            return Ok(run);
        }
        Ok(match self.heap_error(input)?.filter(|error| error.fault == run.fault) {
            Some(error) => NativeRun { crash: error.crash, ..run },
            None => run,
        })
    }
}
