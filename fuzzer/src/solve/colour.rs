//! Gives an input's bytes other values wherever that keeps its path.
//!
//! A zero may have come from any of a hundred places. Once those all differ, the operand says from which.

use std::collections::VecDeque;

use anyhow::Result;

use super::haystack::{Edit, is_text};
use super::{Job, Trace};
use crate::dice::Dice;

/// The lengths of a tail, which take turns. A short one keeps the input small, and a long one has room for a header.
const TAIL_LENS: [usize; 3] = [64, 64, 256];

/// Another byte. In text it is of the same class, so that it plays the same part.
fn recolour(byte: u8, is_text: bool, dice: &mut Dice) -> u8 {
    let mut rotate = |first: u8, count: u8| {
        first + (byte.saturating_sub(first) + dice.between(1, usize::from(count) - 1) as u8) % count
    };
    match byte {
        _ if !is_text => byte ^ dice.between(1, 255) as u8,
        b'0'..=b'9' => rotate(b'1', 9),
        b'a'..=b'z' => rotate(b'a', 26),
        b'A'..=b'Z' => rotate(b'A', 26),
        b'!'..=b'~' | b' ' | b'\t' | b'\n' | b'\r' => byte,
        _ => byte ^ dice.between(1, 255) as u8,
    }
}

/// At most `room` random bytes that suit the input.
pub fn tail(input: &[u8], room: usize, dice: &mut Dice) -> Vec<u8> {
    let is_text = is_text(input);
    (0..dice.pick(&TAIL_LENS).min(room))
        .map(|_| recolour(if is_text { b'a' } else { 0 }, is_text, dice))
        .collect()
}

impl Job<'_> {
    /// Colours as much as `runs` allow, large stretches first. `None` if nothing could be coloured.
    pub(super) fn colour(&mut self, trace: &Trace, runs: usize) -> Result<Option<Trace>> {
        let Some(path) = self.subject.path(&trace.input)? else { return Ok(None) };
        let (is_guarded, mut coloured) = (self.expects_repairs(trace), trace.input.clone());
        // A text without words is padding.
        let is_text = is_text(&coloured) && coloured.iter().any(u8::is_ascii_alphanumeric);
        let mut stretches = VecDeque::from_iter(std::iter::once(0..coloured.len()));
        for _ in 0..runs {
            let Some(range) = stretches.pop_front() else { break };
            let old = &coloured[range.clone()];
            let bytes: Vec<u8> =
                old.iter().map(|&byte| recolour(byte, is_text, &mut self.solver.dice)).collect();
            if bytes == old {
                continue;
            }
            let mut candidate = Edit { range: range.clone(), bytes }.apply(&coloured);
            if is_guarded {
                let Some(repaired) = self.trace_repaired(trace, candidate, &range)? else { break };
                candidate = repaired.input;
            }
            let Some(new_path) = self.subject.path(&candidate)? else { break };
            if new_path == path && candidate.len() == coloured.len() {
                coloured = candidate;
            } else if range.len() > 1 {
                // Fields tend to be aligned.
                let middle = range.start + range.len().next_power_of_two() / 2;
                stretches.extend([range.start..middle, middle..range.end]);
            }
        }
        if coloured == trace.input { Ok(None) } else { self.trace(coloured) }
    }
}
