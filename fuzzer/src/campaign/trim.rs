//! Cuts from an entry what makes no difference to its coverage.

use anyhow::Result;
use forksrv::Outcome;

use super::Campaign;
use crate::output::Origin;
use crate::runner::Runner;
use crate::stage::Stage;

const SMALLEST_CUT: usize = 4;
/// Cuts go from the first of these fractions of the input down to the second: some 500 runs at most.
const COARSEST: usize = 16;
const FINEST: usize = 256;

impl<R: Runner> Campaign<'_, R> {
    /// Trims `input`, which is the entry's, and the entry's file with it.
    pub(super) fn trim(&mut self, index: usize, input: &mut Vec<u8>) -> Result<()> {
        let len = input.len();
        let slots = self.cut_down(index, input)?;
        if input.len() < len {
            let entry = &self.corpus.entries()[index];
            self.folder.replace(&entry.path, input)?;
            self.favourites.nominate(index, entry.cost, input.len(), slots);
        }
        self.corpus.set_trimmed(index, input);
        Ok(())
    }

    /// Returns the slots that the input hits.
    fn cut_down(&mut self, index: usize, input: &mut Vec<u8>) -> Result<Box<[u32]>> {
        // With no coverage to keep, every cut would pass.
        let entry = &self.corpus.entries()[index];
        let (origin, depth) = (Origin::Stage { stage: Stage::Trim, parent: entry.id }, entry.depth + 1);
        if input.len() <= SMALLEST_CUT || entry.edges == 0 {
            return Ok(Box::default());
        }
        let whole = self.execute(input, self.time_limit)?;
        let hits = self.sorted_hits();
        let mut signature = self.virgin.signature(&hits);

        let mut candidate = Vec::with_capacity(input.len());
        let mut cut = (input.len().next_power_of_two() / COARSEST).max(SMALLEST_CUT);
        'passes: while cut >= (input.len().next_power_of_two() / FINEST).max(SMALLEST_CUT) {
            let mut at = 0;
            while at < input.len() {
                if !whole.ended_normally() || !whole.is_whole || self.should_stop() {
                    break 'passes;
                }
                candidate.clear();
                candidate.extend_from_slice(&input[..at]);
                candidate.extend_from_slice(input.get(at + cut..).unwrap_or_default());
                if candidate.len() < self.settings.lengths.min {
                    at += cut;
                    continue;
                }
                let run = self.execute(&candidate, self.time_limit)?;
                if run.is_whole
                    && run.outcome == whole.outcome
                    && self.virgin.signature(self.runner.hits()) == signature
                {
                    std::mem::swap(input, &mut candidate);
                    continue;
                }
                if self.judge(&candidate, run, origin, depth)? {
                    // Its calibration may have masked more cells.
                    signature = self.virgin.signature(&hits);
                }
                // Hundreds more like it would cost far more than trimming can save.
                if run.outcome == Outcome::TimedOut {
                    break 'passes;
                }
                at += cut;
            }
            cut /= 2;
        }
        Ok(hits.iter().map(|hit| hit.slot).collect())
    }
}
