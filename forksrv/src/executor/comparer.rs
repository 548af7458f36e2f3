//! A second copy of the target, which logs what it compares and records no coverage.

use std::time::Duration;

use collafl_tables::SlotMap;

use super::Executor;
use crate::{Comparison, Config, Error, Outcome, Tracer};

/// Runs inputs under the software tracer for their comparisons. It shares nothing with an [`Executor`] of the
/// same target, whose runs therefore cost no more than without it.
pub struct Comparer(Executor);

impl Comparer {
    /// Starts the target, whatever tracer `config` names.
    pub fn start(config: &Config) -> Result<Self, Error> {
        let config = Config { tracer: Some(Tracer::Soft), no_observer: true, ..config.clone() };
        let mut executor = Executor::start(&config)?;
        executor.coverage.log_comparisons(executor.session.attachment())?;
        Ok(Self(executor))
    }

    /// Runs one input, and returns its comparisons in covered code in the order in which they were made. Those of
    /// a program that it executes come last. Only the first few of each instruction are there.
    pub fn run(&mut self, input: &[u8], limit: Duration) -> Result<(Outcome, Vec<Comparison>), Error> {
        // A busy machine must not cut a log short, and beside reading it the patience costs little.
        let outcome = self.0.run_patiently(input, limit)?;
        Ok((outcome, self.0.coverage.take_comparisons()))
    }

    /// As [`Executor::output`].
    pub fn output(&self) -> (&[u8], &[u8]) {
        self.0.output()
    }

    /// Names the modules of the comparisons' locations.
    pub fn slots(&self) -> &SlotMap {
        self.0.slots()
    }
}
