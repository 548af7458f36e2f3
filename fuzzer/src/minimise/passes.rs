//! The edits that the minimiser tries, from the boldest to the finest.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::Result;
use forksrv::conversation::{self, SEPARATOR};
use twox_hash::XxHash3_64;

use super::Verdict;

/// As with `afl-tmin`, bytes that do not matter become this one, which stands out in text and in a dump.
const FILLER: u8 = b'0';
/// Cuts finer than this fraction wait until the input is filled: in a run of filler, one try stands for all.
const COARSE: usize = 32;

/// The shortest and plainest form of `input` that `judge` calls the same. It is not empty unless `input` is.
///
/// Unless the judge stops it, no single byte of the result can be removed or replaced with `0`.
pub fn minimise(input: &[u8], judge: impl FnMut(&[u8]) -> Result<Verdict>) -> Result<Vec<u8>> {
    let mut work =
        Work { best: input.to_vec(), candidate: Vec::new(), refused: HashSet::new(), stopped: false, judge };
    work.cut_messages()?;
    work.cut_tail()?;
    work.cut_blocks(work.best.len() / COARSE)?;
    loop {
        let before = work.best.clone();
        work.fill(0..work.best.len())?;
        work.cut_blocks(1)?;
        work.fill_by_value()?;
        if work.stopped || work.best == before {
            return Ok(work.best);
        }
    }
}

struct Work<J> {
    best: Vec<u8>,
    candidate: Vec<u8>,
    /// Hashes of the candidates that have failed. The last round would try most of them again.
    refused: HashSet<u64>,
    stopped: bool,
    judge: J,
}

impl<J: FnMut(&[u8]) -> Result<Verdict>> Work<J> {
    /// Keeps the result of `edit` if the judge agrees.
    fn attempt(&mut self, edit: impl FnOnce(&mut Vec<u8>)) -> Result<bool> {
        if self.stopped {
            return Ok(false);
        }
        self.candidate.clone_from(&self.best);
        edit(&mut self.candidate);
        let hash = XxHash3_64::oneshot(&self.candidate);
        if self.candidate.is_empty() || self.refused.contains(&hash) {
            return Ok(false);
        }
        let verdict = (self.judge)(&self.candidate)?;
        match verdict {
            Verdict::Same => std::mem::swap(&mut self.best, &mut self.candidate),
            Verdict::Different => _ = self.refused.insert(hash),
            Verdict::Stop => self.stopped = true,
        }
        Ok(verdict == Verdict::Same)
    }

    /// Removes whole messages of a conversation, from the last, since later ones depend on earlier ones.
    fn cut_messages(&mut self) -> Result<()> {
        let input = self.best.clone();
        let mut messages: Vec<&[u8]> = conversation::messages(&input).collect();
        let mut size = messages.len().next_power_of_two() / 2;
        while size > 0 {
            for start in (0..messages.len()).step_by(size).rev() {
                let block = start..messages.len().min(start + size);
                let others = [&messages[..block.start], &messages[block.end..]].concat();
                if self.attempt(|input| *input = others.join(&SEPARATOR[..]))? {
                    messages = others;
                }
            }
            size /= 2;
        }
        Ok(())
    }

    /// Most programs never get to the end of an input that goes wrong, and bisection finds how far they do.
    fn cut_tail(&mut self) -> Result<()> {
        let mut too_short = 0;
        while too_short + 1 < self.best.len() {
            let len = too_short.midpoint(self.best.len());
            if !self.attempt(|input| input.truncate(len))? {
                too_short = len;
            }
        }
        Ok(())
    }

    /// Removes blocks of half the length, then a quarter, and so on down to `finest` bytes.
    fn cut_blocks(&mut self, finest: usize) -> Result<()> {
        let mut size = self.best.len().next_power_of_two() / 2;
        while size >= finest.max(1) {
            let mut at = 0;
            while at < self.best.len() && !self.stopped {
                let block = at..self.best.len().min(at + size);
                // Without this block, the input is what it was without its twin.
                let is_repeat = at >= size && self.best[at - size..at] == self.best[block.clone()];
                if is_repeat || !self.attempt(|input| _ = input.drain(block))? {
                    at += size;
                }
            }
            size /= 2;
        }
        Ok(())
    }

    /// Fills `range`, or else what it can of each half.
    fn fill(&mut self, range: Range<usize>) -> Result<()> {
        if self.stopped
            || self.best[range.clone()].iter().all(|&byte| byte == FILLER)
            || self.attempt(|input| input[range.clone()].fill(FILLER))?
            || range.len() == 1
        {
            return Ok(());
        }
        let middle = range.start.midpoint(range.end);
        self.fill(range.start..middle)?;
        self.fill(middle..range.end)
    }

    /// Replaces all bytes of one value at once, for those that must match, as in a tag and its closing tag.
    fn fill_by_value(&mut self) -> Result<()> {
        for value in (0..=u8::MAX).filter(|&value| value != FILLER) {
            if self.best.contains(&value) {
                self.attempt(|input| {
                    input.iter_mut().filter(|byte| **byte == value).for_each(|byte| *byte = FILLER);
                })?;
            }
        }
        Ok(())
    }
}
