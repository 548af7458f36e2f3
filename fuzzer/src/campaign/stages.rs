//! What all stages share: their books, and the way to try a list of candidates.
//!
//! A stage asks [`Campaign::pays`], does its work inside [`Campaign::in_stage`], fills [`Candidates`] and hands
//! them to [`Campaign::try_candidates`].

use std::time::Duration;

use anyhow::Result;

use super::{Campaign, Run};
use crate::output::Origin;
use crate::runner::Runner;
use crate::stage::{ByStage, Stage, Tally};

/// Candidates that are made before any is run, by number and by size.
const BATCH: usize = 256;
const BATCH_BYTES: usize = 128 << 10;
/// While slow mutants are a burden, a mutant gets this many times its parent's time, but at least the floor.
const SHORT_LIMIT_FACTOR: u64 = 20;
const SHORT_LIMIT_FLOOR: Duration = Duration::from_millis(1);

/// Inputs that wait to be tried. The buffers are reused, so that a run allocates nothing.
#[derive(Default)]
pub(super) struct Candidates {
    inputs: Vec<Vec<u8>>,
    origins: Vec<Origin<'static>>,
    bytes: usize,
    tried: usize,
    last_len: usize,
}

impl Candidates {
    /// Adds the input that `write` puts into an empty buffer.
    pub fn add(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Origin<'static>) {
        let index = self.origins.len();
        if index == self.inputs.len() {
            self.inputs.push(Vec::new());
        }
        let input = &mut self.inputs[index];
        input.clear();
        self.origins.push(write(input));
        self.bytes += input.len();
    }

    pub fn len(&self) -> usize {
        self.origins.len()
    }

    /// Whether it is time to try them. More may be added all the same.
    pub fn is_full(&self) -> bool {
        self.len() >= BATCH || self.bytes >= BATCH_BYTES
    }

    pub fn tried(&self) -> usize {
        self.tried
    }

    pub fn has_untried(&self) -> bool {
        self.tried < self.len()
    }

    pub fn last_tried(&self) -> usize {
        self.tried - 1
    }

    /// The inputs that were here at the last [`clear`](Self::clear), until more are added.
    pub fn last_batch(&self) -> &[Vec<u8>] {
        &self.inputs[..self.last_len]
    }

    pub fn clear(&mut self) {
        self.last_len = self.len();
        self.origins.clear();
        (self.bytes, self.tried) = (0, 0);
    }
}

impl<R: Runner> Campaign<'_, R> {
    /// Whether a stage has earned more time. A long one asks again between batches.
    pub(super) fn pays(&self, stage: Stage) -> bool {
        self.rations.allows(stage) && !self.search.mutators.are_alone && !self.should_stop()
    }

    /// Books the runs, finds and time of `work` to `stage`.
    pub(super) fn in_stage<T>(&mut self, stage: Stage, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.switch_to(stage);
        let result = work(self);
        self.switch_to(outer);
        result
    }

    fn switch_to(&mut self, stage: Stage) -> Stage {
        let now = self.runner.clock();
        self.history.stages[self.stage].time += Duration::from_nanos(now - self.stage_started);
        self.stage_started = now;
        std::mem::replace(&mut self.stage, stage)
    }

    /// The tallies, with the time so far of the stage that is at work.
    pub(super) fn tallies(&self) -> ByStage<Tally> {
        let mut tallies = self.history.stages;
        tallies[self.stage].time += Duration::from_nanos(self.now.saturating_sub(self.stage_started));
        tallies
    }

    /// Runs and judges all the candidates, which descend from the entry `parent`, and clears the list.
    /// Returns how many joined the queue.
    pub(super) fn try_candidates(&mut self, parent: usize, candidates: &mut Candidates) -> Result<usize> {
        let mut finds = 0;
        while candidates.has_untried() && !self.should_stop() {
            finds += usize::from(self.try_next(parent, candidates)?.1);
        }
        candidates.clear();
        Ok(finds)
    }

    /// Runs untried candidates up to one that may be worth keeping. Returns its run, with the cost of all, and
    /// whether it joined the queue.
    pub(super) fn try_next(&mut self, parent: usize, candidates: &mut Candidates) -> Result<(Run, bool)> {
        let entry = &self.corpus.entries()[parent];
        let (depth, usual) = (entry.depth + 1, entry.cost.max(1));
        let short_limit =
            Duration::from_nanos(usual * SHORT_LIMIT_FACTOR).max(SHORT_LIMIT_FLOOR).min(self.time_limit);
        let is_impatient = self.ledger.slow_mutants_are_a_burden() && !self.settings.repeatable;
        let limit = if is_impatient { short_limit } else { self.time_limit };
        let untried = &candidates.inputs[candidates.tried..candidates.len()];
        let (runs, run) = self.execute_batch(untried, limit, usual)?;
        candidates.tried += runs;
        // Only the batch is timed, so a slow mutant shows as time that its others do not explain.
        let unexplained = run.time.saturating_sub(2 * (runs as u64 - 1) * usual);
        if u128::from(unexplained) >= short_limit.as_nanos() {
            self.ledger.slow_mutants += unexplained;
        }
        let last = candidates.last_tried();
        Ok((run, self.judge(&candidates.inputs[last], run, candidates.origins[last], depth)?))
    }
}
