//! The run that opens a turn, and whether a changed input still runs like it.

use anyhow::Result;
use forksrv::{Hit, Outcome};

use super::{Campaign, Run};
use crate::output::Origin;
use crate::runner::Runner;
use crate::stage::Stage;

/// How an entry runs.
pub(super) struct Baseline {
    pub index: usize,
    pub run: Run,
    /// Empty unless the run was whole and ended as an entry should.
    pub hits: Vec<Hit>,
    signature: Option<u64>,
    /// Hundreds more comparisons like that one would cost far more than they can save.
    has_timed_out: bool,
}

impl Baseline {
    /// Whether comparing runs with it tells anything, at a fair price.
    pub fn is_sound(&self) -> bool {
        !self.hits.is_empty() && !self.has_timed_out
    }
}

impl<R: Runner> Campaign<'_, R> {
    pub(super) fn take_baseline(&mut self, index: usize, input: &[u8]) -> Result<Baseline> {
        let run = self.in_stage(Stage::Calibrate, |it| it.execute(input, it.time_limit))?;
        let hits =
            if run.is_whole && self.suits_queue(&run) { self.runner.hits().to_vec() } else { Vec::new() };
        Ok(Baseline { index, run, hits, signature: None, has_timed_out: false })
    }

    /// Runs and judges a changed input, and tells whether its outcome and its buckets are those of the baseline.
    pub(super) fn runs_like(&mut self, baseline: &mut Baseline, input: &[u8]) -> Result<bool> {
        let signature = *baseline.signature.get_or_insert_with(|| self.virgin.signature(&baseline.hits));
        let run = self.execute(input, self.time_limit)?;
        if run.is_whole
            && run.outcome == baseline.run.outcome
            && self.virgin.signature(self.runner.hits()) == signature
        {
            return Ok(true);
        }
        baseline.has_timed_out |= run.outcome == Outcome::TimedOut;
        let entry = &self.corpus.entries()[baseline.index];
        if self.judge(input, run, Origin::Stage { stage: self.stage, parent: entry.id }, entry.depth + 1)? {
            // Its calibration may have masked more cells.
            baseline.signature = None;
        }
        Ok(false)
    }
}
