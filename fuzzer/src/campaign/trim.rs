//! Cuts from an entry what makes no difference to its coverage.

use std::ops::Range;

use anyhow::{Result, ensure};
use forksrv::conversation::{SEPARATOR, messages};
use serde::{Deserialize, Serialize};

use super::Campaign;
use super::baseline::Baseline;
use super::news::{Enclosed, News};
use crate::inputs::Form;
use crate::runner::Runner;

const SMALLEST_CUT: usize = 4;
/// Cuts go from the first of these fractions of the input down to the second: some 500 runs at most.
const COARSEST: usize = 16;
const FINEST: usize = 256;

/// What trimming has made of an entry. It comes with the entry's hits if the input has changed.
#[derive(Serialize, Deserialize)]
pub(super) struct Trimmed {
    index: usize,
    is_changed: bool,
    changed: Option<[usize; 2]>,
}

/// Where the messages are, or else the whole input. No cut leaves one of these.
fn pieces(input: &[u8], form: Form) -> Vec<Range<usize>> {
    let lengths = match form {
        Form::Plain => vec![input.len()],
        Form::Conversation => messages(input).map(<[u8]>::len).collect(),
    };
    let place = |next: &mut usize, len| {
        let start = std::mem::replace(next, *next + len + SEPARATOR.len());
        Some(start..start + len)
    };
    lengths.into_iter().scan(0, place).collect()
}

impl<R: Runner> Campaign<'_, R> {
    /// Trims `input`, which is the entry's, and the entry's file with it.
    pub(super) fn trim(&mut self, baseline: &mut Baseline, input: &mut Vec<u8>) -> Result<()> {
        let (index, whole) = (baseline.index, input.clone());
        let libraries = &self.search.mutators.libraries;
        let trimmers: Vec<_> = (0..libraries.len()).filter(|&number| libraries[number].trims()).collect();
        if trimmers.is_empty() && !self.search.mutators.are_alone {
            if self.settings.form == Form::Conversation {
                self.drop_messages(baseline, input)?;
            }
            self.cut_down(baseline, input)?;
        }
        trimmers.into_iter().try_for_each(|number| self.trim_with_library(number, baseline, input))?;
        let (entry, is_changed) = (&self.corpus.entries()[index], *input != whole);
        let news = News::Trimmed(Trimmed { index, is_changed, changed: entry.changed });
        if is_changed {
            self.folder.replace(&entry.path, input)?;
        }
        let pen = self.take_pen()?;
        self.write(pen, news, if is_changed { &baseline.hits } else { &[] }, Some(input))
    }

    pub(super) fn note_trimmed(&mut self, trimmed: Trimmed, Enclosed { hits, filed, input }: Enclosed) {
        let (index, entry) = (trimmed.index, &self.corpus.entries()[trimmed.index]);
        let input = trimmed.is_changed.then(|| self.input_or_file(input, &entry.path));
        if let Some(input) = &input {
            self.favourites.nominate(
                index,
                entry.cost,
                input.len(),
                hits.iter().map(|hit| hit.slot).collect(),
            );
            self.favourites.refer(index, filed);
        }
        self.corpus.set_trimmed(index, trimmed.changed, input.as_deref());
    }

    /// From the last, since later messages depend on earlier ones.
    fn drop_messages(&mut self, baseline: &mut Baseline, input: &mut Vec<u8>) -> Result<()> {
        let mut candidate = Vec::with_capacity(input.len());
        for piece in pieces(input, Form::Conversation).into_iter().rev().take(FINEST) {
            let with_separator = match piece.start.checked_sub(SEPARATOR.len()) {
                Some(start) => start..piece.end,
                None => 0..input.len().min(piece.end + SEPARATOR.len()),
            };
            self.try_cut(baseline, input, with_separator, &mut candidate)?;
        }
        Ok(())
    }

    fn cut_down(&mut self, baseline: &mut Baseline, input: &mut Vec<u8>) -> Result<()> {
        let mut candidate = Vec::with_capacity(input.len());
        let mut cut = (input.len().next_power_of_two() / COARSEST).max(SMALLEST_CUT);
        while cut >= (input.len().next_power_of_two() / FINEST).max(SMALLEST_CUT) {
            // From the last, so that a cut moves no piece that is still to come.
            for Range { start: mut at, mut end } in
                pieces(input, self.settings.form).into_iter().rev().take(FINEST)
            {
                while at < end && baseline.is_sound() && !self.should_stop() {
                    let len = cut.min(end - at);
                    if self.try_cut(baseline, input, at..at + len, &mut candidate)? {
                        end -= len;
                    } else {
                        at += len;
                    }
                }
            }
            cut /= 2;
        }
        Ok(())
    }

    /// Cuts `range` out of `input` if it runs the same without, and tells whether it did.
    fn try_cut(
        &mut self,
        baseline: &mut Baseline,
        input: &mut Vec<u8>,
        range: Range<usize>,
        candidate: &mut Vec<u8>,
    ) -> Result<bool> {
        candidate.clear();
        candidate.extend_from_slice(&input[..range.start]);
        candidate.extend_from_slice(&input[range.end..]);
        let may_try =
            candidate.len() >= self.settings.lengths.min && baseline.is_sound() && !self.should_stop();
        let is_cut = may_try && self.runs_like(baseline, candidate)?;
        if is_cut {
            std::mem::swap(input, candidate);
            self.corpus.note_cut(baseline.index, range.start, range.len());
        }
        Ok(is_cut)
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
