//! How long a mutant may be. Long inputs run slowly, so room is granted only when short ones stop paying.

const FIRST_LIMIT: usize = 256;
/// The limit doubles after this many fruitless runs for each of its bytes.
const PATIENCE: u64 = 32;

/// Each message costs a round through the daemon, so their number grows with the limit too, up to the maximum.
const BYTES_PER_MESSAGE: usize = 32;
const MAX_MESSAGES: usize = 32;

/// The least and the greatest length, both included. `min` is at least 1.
#[derive(Clone, Copy, Debug)]
pub struct Lengths {
    pub min: usize,
    pub max: usize,
}

impl Lengths {
    /// Cuts `input`, or pads it with zeros.
    pub fn enforce(self, input: &mut Vec<u8>) {
        input.resize(input.len().clamp(self.min, self.max), 0);
    }
}

/// A limit that grows towards the user's `-G`.
pub struct LengthLimit {
    allowed: Lengths,
    limit: usize,
    /// The run count when the limit last grew.
    grown_at: u64,
}

impl LengthLimit {
    pub fn new(allowed: Lengths) -> Self {
        Self { allowed, limit: FIRST_LIMIT.max(allowed.min), grown_at: 0 }
    }

    /// Takes note of the run count now and at the latest find.
    pub fn update(&mut self, runs: u64, runs_at_last_find: u64) {
        let fruitless = runs - self.grown_at.max(runs_at_last_find);
        if self.limit < self.allowed.max && fruitless > PATIENCE * self.limit as u64 {
            self.limit *= 2;
            self.grown_at = runs;
        }
    }

    /// How many messages a conversation may grow to.
    pub fn messages(&self) -> usize {
        MAX_MESSAGES.min(self.limit / BYTES_PER_MESSAGE)
    }

    /// The lengths for mutants of an input of `len` bytes, which may always grow a little.
    pub fn around(&self, len: usize) -> Lengths {
        Lengths { min: self.allowed.min, max: self.limit.max(len + len / 4).min(self.allowed.max) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_grows_only_without_finds_and_stops_at_the_maximum() {
        let mut limit = LengthLimit::new(Lengths { min: 1, max: 3000 });
        (0..1_000_000).step_by(1000).for_each(|runs| limit.update(runs, runs.saturating_sub(5000)));
        assert_eq!((limit.around(10).max, limit.around(1000).max), (FIRST_LIMIT, 1250));
        (1_000_000..2_000_000).step_by(1000).for_each(|runs| limit.update(runs, 1_000_000));
        assert_eq!(limit.around(10).max, 3000);
    }
}
