//! The one interface that the fuzzing loop sees.

use std::time::Duration;

use collafl_tables::SlotMap;

use crate::{Config, Error, Hit, Outcome, Reset, Tracer};

/// A target held at its snapshot point. It stays on the thread that started it.
pub struct Executor;

impl Executor {
    /// Starts the target and runs it up to its first touch of the input.
    pub fn start(_config: &Config) -> Result<Self, Error> {
        unimplemented!()
    }

    /// Runs one input. Time spent translating does not count against `limit`.
    pub fn run(&mut self, _input: &[u8], _limit: Duration) -> Result<Outcome, Error> {
        unimplemented!()
    }

    /// The last run's bitmap as its non-zero cells, in no fixed order.
    pub fn hits(&self) -> &[Hit] {
        unimplemented!()
    }

    /// How long the target ran in the last run.
    pub fn elapsed(&self) -> Duration {
        unimplemented!()
    }

    /// The last run's stdout and stderr, under [`Output::Capture`](crate::Output).
    pub fn output(&self) -> (&[u8], &[u8]) {
        unimplemented!()
    }

    /// What the slots mean.
    pub fn slots(&self) -> &SlotMap {
        unimplemented!()
    }

    /// The tracer that really runs, and a few words on why.
    pub fn tracer(&self) -> (Tracer, &str) {
        unimplemented!()
    }

    /// The reset that really runs.
    pub fn reset(&self) -> Reset {
        unimplemented!()
    }

    /// The largest resident size that the target has had, in bytes.
    pub fn peak_memory(&self) -> u64 {
        unimplemented!()
    }
}
