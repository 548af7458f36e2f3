//! The clock and the random bytes that every run sees, so that equal inputs give equal runs.
//!
//! The agent and the native runner that confirms crashes both answer from this model.

use core::time::Duration;

/// The wall clock when a target starts: 2026-01-01 00:00 UTC.
const WALL_CLOCK_START: Duration = Duration::from_secs(1_767_225_600);
/// The monotonic clocks when a target starts. Programs take zero for "never".
const UPTIME_START: Duration = Duration::from_secs(3600);
/// Each reading moves the clock, so that a loop that waits for it ends.
const TICK: Duration = Duration::from_micros(10);

/// The bytes behind `AT_RANDOM`, which seed the stack protector and pointer mangling.
pub const AT_RANDOM_BYTES: [u8; 16] = *b"\x5d\xc1\x8e\x27\xb4\x69\xf3\x1a\x90\x4b\xe6\x72\x0d\xa8\x35\xcf";

/// Time and randomness of one process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Steady {
    elapsed: Duration,
    draws: u64,
}

impl Steady {
    /// What `clock` (a `CLOCK_*` id) shows now.
    pub fn peek(&self, clock: i32) -> Duration {
        let start = match clock {
            // REALTIME, REALTIME_COARSE, REALTIME_ALARM, TAI
            0 | 5 | 8 | 11 => WALL_CLOCK_START,
            // The CPU-time clocks.
            ..0 | 2 | 3 => Duration::ZERO,
            _ => UPTIME_START,
        };
        start.saturating_add(self.elapsed)
    }

    /// Answers `clock_gettime`, `gettimeofday` and `time`.
    pub fn read(&mut self, clock: i32) -> Duration {
        self.sleep(TICK);
        self.peek(clock)
    }

    /// Lets `span` pass at no cost.
    pub fn sleep(&mut self, span: Duration) {
        self.elapsed = self.elapsed.saturating_add(span);
    }

    /// Answers `getrandom`, with SplitMix64.
    pub fn fill_random(&mut self, buffer: &mut [u8]) {
        for chunk in buffer.chunks_mut(8) {
            self.draws += 1;
            let mut word = self.draws.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            word ^= word >> 31;
            chunk.copy_from_slice(&word.to_le_bytes()[..chunk.len()]);
        }
    }
}
