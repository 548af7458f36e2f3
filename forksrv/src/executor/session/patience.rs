//! Tells a run that is slow from one that has been waiting for a busy core.

use std::fs;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;

/// How long a run may wait for its core in all.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// The worker and the clocks when a run began.
pub struct Patience {
    worker: Pid,
    cpu_time: Duration,
    began: Instant,
}

fn cpu_time(worker: Pid) -> Option<Duration> {
    clock_getcpuclockid(worker).and_then(ClockId::now).ok().map(Duration::from)
}

impl Patience {
    pub fn begin(worker: Pid) -> Option<Self> {
        Some(Self { worker, cpu_time: cpu_time(worker)?, began: Instant::now() })
    }

    /// The processor time that the run has had, if it is only waiting for more.
    pub fn time_had(&self, limit: Duration) -> Option<Duration> {
        let stat = fs::read(format!("/proc/{}/stat", self.worker)).ok()?;
        // The state follows the name, which may hold anything.
        let is_runnable = stat.rsplit(|&byte| byte == b')').next()?.starts_with(b" R");
        let has_hope = is_runnable && self.began.elapsed() < limit.saturating_add(LONGEST_WAIT);
        has_hope.then(|| cpu_time(self.worker)?.checked_sub(self.cpu_time))?
    }
}
