//! Cuts from an entry what makes no difference to its coverage.

use anyhow::{Result, ensure};

use super::Campaign;
use super::baseline::Baseline;
use crate::runner::Runner;

const SMALLEST_CUT: usize = 4;
/// Cuts go from the first of these fractions of the input down to the second: some 500 runs at most.
const COARSEST: usize = 16;
const FINEST: usize = 256;

impl<R: Runner> Campaign<'_, R> {
    /// Trims `input`, which is the entry's, and the entry's file with it.
    pub(super) fn trim(&mut self, baseline: &mut Baseline, input: &mut Vec<u8>) -> Result<()> {
        let (index, whole) = (baseline.index, input.clone());
        let libraries = &self.search.mutators.libraries;
        let trimmers: Vec<_> = (0..libraries.len()).filter(|&number| libraries[number].trims()).collect();
        if trimmers.is_empty() && !self.search.mutators.are_alone {
            self.cut_down(baseline, input)?;
        }
        trimmers.into_iter().try_for_each(|number| self.trim_with_library(number, baseline, input))?;
        if *input != whole {
            let entry = &self.corpus.entries()[index];
            self.folder.replace(&entry.path, input)?;
            self.favourites.nominate(
                index,
                entry.cost,
                input.len(),
                baseline.hits.iter().map(|hit| hit.slot).collect(),
            );
        }
        self.corpus.set_trimmed(index, input);
        Ok(())
    }

    fn cut_down(&mut self, baseline: &mut Baseline, input: &mut Vec<u8>) -> Result<()> {
        let mut candidate = Vec::with_capacity(input.len());
        let mut cut = (input.len().next_power_of_two() / COARSEST).max(SMALLEST_CUT);
        while cut >= (input.len().next_power_of_two() / FINEST).max(SMALLEST_CUT) {
            let mut at = 0;
            while at < input.len() && baseline.is_sound() && !self.should_stop() {
                candidate.clear();
                candidate.extend_from_slice(&input[..at]);
                candidate.extend_from_slice(input.get(at + cut..).unwrap_or_default());
                if candidate.len() >= self.settings.lengths.min && self.runs_like(baseline, &candidate)? {
                    std::mem::swap(input, &mut candidate);
                    self.corpus.note_cut(baseline.index, at, cut);
                } else {
                    at += cut;
                }
            }
            cut /= 2;
        }
        Ok(())
    }

    fn trim_with_library(
        &mut self,
        number: usize,
        baseline: &mut Baseline,
        input: &mut Vec<u8>,
    ) -> Result<()> {
        let steps = self.search.mutators.libraries[number].begin_trim(input);
        let (mut step, mut candidate) = (0, Vec::new());
        while (0..steps).contains(&step) && baseline.is_sound() && !self.should_stop() {
            let is_fit = self.search.mutators.libraries[number].trim(&mut candidate)
                && (self.settings.lengths.min..=input.len()).contains(&candidate.len());
            let is_kept = if is_fit {
                self.runs_like(baseline, &candidate)?
            } else {
                self.forgo_run().map(|_| false)?
            };
            if is_kept {
                std::mem::swap(input, &mut candidate);
            }
            step = self.search.mutators.libraries[number].end_trim_step(is_kept);
        }
        ensure!(
            steps >= 0 && step >= 0,
            "custom mutator {} reports an error in trimming; fix it, or build it without afl_custom_trim",
            number + 1
        );
        Ok(())
    }
}
