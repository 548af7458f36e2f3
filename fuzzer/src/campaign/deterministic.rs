//! The deterministic stages. Each works through an entry a stretch at a time, starting where the entry differs from
//! its parent, and skips the bytes that have no effect.

use std::ops::Range;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Campaign;
use super::baseline::Baseline;
use super::news::News;
use super::stages::Candidates;
use crate::mutate::Sweep;
use crate::output::Origin;
use crate::runner::Runner;
use crate::stage::Stage;

const SWEEPS: [(Stage, Sweep); 4] = [
    (Stage::Flip, Sweep::Flip),
    (Stage::Arith, Sweep::Arith),
    (Stage::Interest, Sweep::Interest),
    (Stage::Tokens, Sweep::Tokens),
];
const STRETCH: usize = u16::BITS as usize;
/// In an input this short every byte counts. Coverage does not show the effect of a byte within a magic value.
const SHORT: usize = 2 * STRETCH;
/// An entry that costs more than this many typical ones is left to havoc.
const COSTLIEST: f64 = 4.0;

/// How far the deterministic stages have got with one entry.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The length that the rest is true for.
    len: usize,
    /// How many bytes each stage has done, a short last stretch counting as a whole one.
    done: [usize; SWEEPS.len()],
    /// The effector map: for each stretch that has been probed, a bit for each byte whose inversion shows.
    effective: Vec<u16>,
}

/// An entry's progress after a turn, less the first `known` stretches of its effector map.
#[derive(Serialize, Deserialize)]
pub(super) struct Advance {
    index: usize,
    known: usize,
    progress: Progress,
}

impl<R: Runner> Campaign<'_, R> {
    pub(super) fn note_sweep(&mut self, Advance { index, known, progress }: Advance) {
        let kept = self.sweeps.entry(index).or_default();
        (kept.len, kept.done) = (progress.len, progress.done);
        kept.effective.splice(known.., progress.effective);
    }

    /// Gives each stage that pays a stretch of the entry, and more for as long as it finds.
    pub(super) fn sweep(
        &mut self,
        baseline: &mut Baseline,
        input: &mut [u8],
        candidates: &mut Candidates,
    ) -> Result<()> {
        let (index, options) = (baseline.index, &self.search.options);
        let is_forced = options.always_sweep && !self.search.mutators.are_alone;
        let is_cheap = self.corpus.entries()[index].cost as f64 <= COSTLIEST * self.corpus.typical_cost();
        if options.never_sweep || !(is_forced || is_cheap && self.favourites.contains(index)) {
            return Ok(());
        }
        let kept = self.sweeps.remove(&index).filter(|progress| progress.len == input.len());
        let mut progress = kept.unwrap_or(Progress { len: input.len(), ..Progress::default() });
        let (known, done_before) = (progress.effective.len(), progress.done);
        for (number, (stage, _)) in SWEEPS.into_iter().enumerate() {
            let may_go_on = |it: &Self| if is_forced { !it.should_stop() } else { it.pays(stage) };
            while progress.done[number] < input.len().next_multiple_of(STRETCH) && may_go_on(self) {
                let is_fruitless = self.in_stage(stage, |it| {
                    it.sweep_stretch(number, &mut progress, baseline, input, candidates, may_go_on)
                })?;
                if is_fruitless && !is_forced {
                    break;
                }
            }
        }
        let news = Progress { effective: progress.effective.split_off(known), ..progress };
        self.sweeps.insert(index, progress);
        if news.done == done_before && news.effective.is_empty() {
            return Ok(());
        }
        self.tell(News::Swept(Advance { index, known, progress: news }), &[])
    }

    /// Takes one of the [`SWEEPS`] to the end of its stretch. True if that had bytes to change, and gave nothing.
    fn sweep_stretch(
        &mut self,
        number: usize,
        progress: &mut Progress,
        baseline: &mut Baseline,
        input: &mut [u8],
        candidates: &mut Candidates,
        may_go_on: impl Fn(&Self) -> bool,
    ) -> Result<bool> {
        let (index, finds, done) =
            (baseline.index, self.history.stages[self.stage].finds, &mut progress.done[number]);
        let first = self.corpus.entries()[index].changed.map_or(0, |[start, _]| start / STRETCH);
        let stretch = *done / STRETCH;
        let start = (first + stretch) % input.len().div_ceil(STRETCH) * STRETCH;
        if progress.effective.len() == stretch {
            let end = input.len().min(start + STRETCH);
            progress.effective.push(self.probe(baseline, input, start..end)?);
        }
        let effective = progress.effective[stretch];
        while *done / STRETCH == stretch && may_go_on(self) {
            if effective >> (*done % STRETCH) & 1 != 0 {
                self.edit_at(index, SWEEPS[number].1, input, start + *done % STRETCH, candidates)?;
            }
            *done += 1;
        }
        self.try_candidates(index, candidates)?;
        Ok(effective != 0 && self.history.stages[self.stage].finds == finds)
    }

    /// A bit for each byte of `part` whose inversion changes the run, found by halving.
    fn probe(&mut self, baseline: &mut Baseline, input: &mut [u8], part: Range<usize>) -> Result<u16> {
        if input.len() <= SHORT || !baseline.is_sound() || self.should_stop() {
            return Ok(u16::MAX >> (STRETCH - part.len()));
        }
        let invert = |input: &mut [u8]| input[part.clone()].iter_mut().for_each(|byte| *byte = !*byte);
        invert(input);
        let is_same = self.runs_like(baseline, input)?;
        invert(input);
        if is_same || part.len() == 1 {
            return Ok((!is_same).into());
        }
        let half = part.len() / 2;
        let front = self.probe(baseline, input, part.start..part.start + half)?;
        Ok(front | self.probe(baseline, input, part.start + half..part.end)? << half)
    }

    fn edit_at(
        &mut self,
        index: usize,
        sweep: Sweep,
        input: &[u8],
        at: usize,
        candidates: &mut Candidates,
    ) -> Result<()> {
        let origin = Origin::Stage { stage: self.stage, parent: self.corpus.entries()[index].id };
        let lengths = self.settings.lengths;
        // Listed first, since so many copies of a long input would not fit a batch.
        let (mut edits, mut bytes) = (Vec::with_capacity(128), Vec::with_capacity(256));
        sweep.edits(&input[at..], &self.search.tokens, &mut self.dice, |gone, new| {
            if (lengths.min..=lengths.max).contains(&(input.len() - gone + new.len())) {
                edits.push((gone, bytes.len()..bytes.len() + new.len()));
                bytes.extend_from_slice(new);
            }
        });
        for (gone, new) in edits {
            candidates.add(|candidate| {
                [&input[..at], &bytes[new], &input[at + gone..]]
                    .iter()
                    .for_each(|part| candidate.extend_from_slice(part));
                origin
            });
            if candidates.is_full() {
                self.try_candidates(index, candidates)?;
            }
        }
        Ok(())
    }
}
