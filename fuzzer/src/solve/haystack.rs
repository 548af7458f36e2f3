//! Finding an operand's bytes in an input, and replacing them.

use std::ops::Range;

use memchr::memchr2_iter;

use crate::dice::Dice;

/// The most places that are tried for one operand.
pub const MAX_PLACES: usize = 16;
/// The most positions that one search looks at closely.
const MAX_LOOKS: usize = 2048;
/// How far from an earlier edit a field may lie and count as its neighbour.
const NEIGHBOURHOOD: usize = 12;

/// Puts `bytes` in the place of `range`, which may reach past the input's end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edit {
    pub range: Range<usize>,
    pub bytes: Vec<u8>,
}

impl Edit {
    pub fn overwrite(at: usize, bytes: Vec<u8>) -> Self {
        Self { range: at..at + bytes.len(), bytes }
    }

    pub fn apply(&self, input: &[u8]) -> Vec<u8> {
        [&input[..self.range.start], &self.bytes, input.get(self.range.end..).unwrap_or_default()].concat()
    }

    /// The same without the bytes at either end that `input` has already. A field may be narrower than it looks.
    pub fn narrowed(&self, input: &[u8]) -> Self {
        let Some(old) = input.get(self.range.clone()).filter(|old| old.len() == self.bytes.len()) else {
            return self.clone();
        };
        let differs = |&at: &usize| old[at] != self.bytes[at];
        let start = (0..old.len()).find(differs).unwrap_or(0);
        let end = (0..old.len()).rfind(differs).map_or(0, |last| last + 1);
        Self::overwrite(self.range.start + start, self.bytes[start..end].into())
    }

    /// Where the new bytes lie afterwards.
    pub fn written(&self) -> Range<usize> {
        self.range.start..self.range.start + self.bytes.len()
    }
}

/// An input to search. Letter case never matters, since a program may have folded it before comparing.
#[derive(Clone)]
pub struct Haystack<'a> {
    pub input: &'a [u8],
    /// An input that takes the same path with other bytes, or else the same input.
    twin: &'a [u8],
    /// How often each byte occurs in the twin.
    counts: [u32; 256],
    /// Only matches that overlap this count.
    window: Range<usize>,
    /// Where searches start and end, so that each attempt at a common value gets other places.
    origin: usize,
    /// The end of an earlier edit, after which a new field may start.
    pub seam: Option<usize>,
    pub is_text: bool,
}

pub fn is_text(input: &[u8]) -> bool {
    let odd = input.iter().filter(|byte| !byte.is_ascii_graphic() && !byte.is_ascii_whitespace()).count();
    odd <= input.len() / 8
}

fn counts(bytes: &[u8]) -> [u32; 256] {
    let mut counts = [0; 256];
    bytes.iter().for_each(|byte| counts[usize::from(byte.to_ascii_lowercase())] += 1);
    counts
}

impl<'a> Haystack<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        let window = 0..input.len();
        Self {
            input,
            twin: input,
            counts: counts(input),
            window,
            origin: 0,
            seam: None,
            is_text: is_text(input),
        }
    }

    pub fn with_twin<'b>(&self, twin: &'b [u8]) -> Haystack<'b>
    where
        'a: 'b,
    {
        Haystack { twin, counts: counts(twin), ..self.clone() }
    }

    /// Only the neighbours of `edited`, those after it first.
    pub fn around(&self, edited: &Range<usize>) -> Self {
        // A repair may have shortened the input since.
        let edited = edited.start.min(self.input.len())..edited.end.min(self.input.len());
        let window =
            edited.start.saturating_sub(NEIGHBOURHOOD)..self.input.len().min(edited.end + NEIGHBOURHOOD);
        Self { window, origin: edited.end, seam: Some(edited.end), ..self.clone() }
    }

    pub fn look_after(&mut self, at: usize) {
        self.window.start = at.min(self.window.end);
    }

    pub fn start_anywhere(&mut self, dice: &mut Dice) {
        // Headers come first, and so they often do here.
        let offset = if dice.one_in(2) { 0 } else { dice.below(self.window.len()) };
        self.origin = self.window.start + offset;
    }

    /// The positions to look at, in two stretches.
    pub fn stretches(&self) -> [Range<usize>; 2] {
        let origin = self.origin.max(self.window.start).min(self.window.end);
        [origin..self.window.end, self.window.start..origin]
    }

    /// Where the input has `pattern`, and the twin has `twin_pattern` with the same end.
    pub fn find(&self, pattern: &[u8], twin_pattern: &[u8]) -> impl Iterator<Item = Range<usize>> {
        let count = |byte: u8| self.counts[usize::from(byte.to_ascii_lowercase())];
        let rarest = twin_pattern.iter().copied().enumerate().min_by_key(|&(_, byte)| count(byte));
        let ends = rarest.filter(|&(_, byte)| count(byte) > 0).into_iter().flat_map(move |(offset, byte)| {
            // Each match is found in the stretch that holds its last byte, or else in the first.
            let after = twin_pattern.len() - 1 - offset;
            let [mut first, second] = self.stretches();
            first.end += twin_pattern.len() - 1;
            [first, second].into_iter().flat_map(move |stretch| {
                let [start, end] =
                    [stretch.start, stretch.end].map(|at| at.saturating_sub(after).min(self.twin.len()));
                memchr2_iter(byte.to_ascii_lowercase(), byte.to_ascii_uppercase(), &self.twin[start..end])
                    .map(move |at| start + at + after + 1)
            })
        });
        let has = |bytes: &[u8], end: usize, pattern: &[u8]| {
            let found = end.checked_sub(pattern.len()).and_then(|start| bytes.get(start..end));
            found.is_some_and(|found| found.eq_ignore_ascii_case(pattern))
        };
        ends.take(MAX_LOOKS)
            .filter(move |&end| has(self.twin, end, twin_pattern) && has(self.input, end, pattern))
            .map(|end| end - pattern.len()..end)
    }

    /// How many bytes of `operand` the input has at `at`.
    pub fn matching_len(&self, at: usize, operand: &[u8]) -> usize {
        self.input[at..].iter().zip(operand).take_while(|(a, b)| a.eq_ignore_ascii_case(b)).count()
    }
}
