//! When figures are taken, and the speed that they show. Times are in nanoseconds.

use std::collections::VecDeque;
use std::time::SystemTime;

const SECOND: u64 = 1_000_000_000;
const MINUTE: u64 = 60 * SECOND;
/// How often the screen gets figures, and how often the output folder does.
pub const TICK: u64 = SECOND / 2;
pub const PUBLISH_PERIOD: u64 = 5 * SECOND;

/// The clock and the run count at each tick of the last minute.
pub struct Pace(VecDeque<(u64, u64)>);

impl Pace {
    pub fn new(now: u64, runs: u64) -> Self {
        Self([(now, runs)].into())
    }

    pub fn note(&mut self, now: u64, runs: u64) {
        self.0.push_back((now, runs));
        while self.0[1].0 + MINUTE <= now {
            self.0.pop_front();
        }
    }

    /// Runs per second over about the last few seconds, and the last minute.
    pub fn rates(&self, now: u64, runs: u64) -> [f64; 2] {
        [PUBLISH_PERIOD, MINUTE].map(|span| {
            let (then, runs_then) =
                self.0.iter().rfind(|sample| sample.0 + span <= now).unwrap_or(&self.0[0]);
            runs.saturating_sub(*runs_then) as f64 * SECOND as f64 / (now - then).max(1) as f64
        })
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
