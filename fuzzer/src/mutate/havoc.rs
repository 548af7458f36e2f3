//! Stacks of random edits.

use std::ops::Range;

use super::{Lengths, Tokens};
use crate::dice::Dice;

/// Values at which comparisons and sizes tend to go wrong. The first 9 fit a byte, the first 19 two.
#[rustfmt::skip]
const BOUNDARIES: [i32; 27] = [
    -128, -1, 0, 1, 16, 32, 64, 100, 127,
    -32768, -129, 128, 255, 256, 512, 1000, 1024, 4096, 32767,
    i32::MIN, -100_663_046, -32769, 32768, 65535, 65536, 100_663_045, i32::MAX,
];
const MAX_STEP: usize = 35;

#[derive(Clone, Copy)]
enum Edit {
    FlipBit,
    RandomByte,
    /// A boundary value of this many bytes.
    Boundary(usize),
    /// A small step up or down in a number of this many bytes.
    Step(usize),
    SwapBlocks,
    DeleteByte,
    DeleteBlock,
    InsertByte,
    InsertBlock(Source),
    OverwriteBlock(Source),
    InsertToken,
    OverwriteToken,
}

/// Where a block's bytes come from.
#[derive(Clone, Copy)]
enum Source {
    Itself,
    Donor,
    OneValue,
}

/// Each edit, as often as it should be drawn. More blocks are deleted than inserted, against bloat.
const EDITS: [Edit; 36] = {
    use {Edit::*, Source::*};
    let weights = [
        (FlipBit, 3),
        (RandomByte, 5),
        (Boundary(1), 2),
        (Boundary(2), 1),
        (Boundary(4), 1),
        (Step(1), 3),
        (Step(2), 1),
        (Step(4), 1),
        (SwapBlocks, 1),
        (DeleteByte, 1),
        (DeleteBlock, 4),
        (InsertByte, 2),
        (InsertBlock(Itself), 1),
        (InsertBlock(Donor), 1),
        (InsertBlock(OneValue), 1),
        (OverwriteBlock(Itself), 2),
        (OverwriteBlock(Donor), 1),
        (OverwriteBlock(OneValue), 1),
        (InsertToken, 2),
        (OverwriteToken, 2),
    ];
    let mut edits = [FlipBit; 36];
    let (mut row, mut filled) = (0, 0);
    while row < weights.len() {
        let end = filled + weights[row].1;
        while filled < end {
            edits[filled] = weights[row].0;
            filled += 1;
        }
        row += 1;
    }
    assert!(filled == edits.len());
    edits
};

/// What the edits draw on.
pub struct Havoc<'a> {
    pub dice: &'a mut Dice,
    /// Another input, to take blocks from. Never empty.
    pub donor: &'a [u8],
    pub tokens: &'a Tokens,
    pub lengths: Lengths,
}

impl Havoc<'_> {
    /// Writes a mutant of `parent` to `mutant`, and returns the number of edits.
    pub fn mutate(&mut self, parent: &[u8], mutant: &mut Vec<u8>) -> usize {
        mutant.clear();
        mutant.extend_from_slice(&parent[..parent.len().min(self.lengths.max)]);
        if mutant.len() < self.lengths.min {
            mutant.resize(self.lengths.min, 0);
        }
        // Many edits to a short input leave nothing of what made it worth keeping.
        let heights = match mutant.len() {
            _ if self.dice.one_in(32) => 7,
            0..=8 => 2,
            9..=64 => 3,
            65..=1024 => 4,
            _ => 5,
        };
        let edits = 1 << self.dice.below(heights);
        for _ in 0..edits {
            while self.edit(mutant).is_none() {}
        }
        edits
    }

    /// Makes one edit, or returns `None` if the one drawn does not fit.
    fn edit(&mut self, data: &mut Vec<u8>) -> Option<()> {
        let len = data.len();
        let (spare, room) = (len - self.lengths.min, self.lengths.max - len);
        match self.dice.pick(&EDITS) {
            Edit::FlipBit => data[self.dice.below(len)] ^= 1 << self.dice.below(8),
            Edit::RandomByte => data[self.dice.below(len)] ^= self.dice.between(1, 255) as u8,
            Edit::Boundary(width) => {
                let fitting = match width {
                    1 => &BOUNDARIES[..9],
                    2 => &BOUNDARIES[..19],
                    _ => &BOUNDARIES,
                };
                let value = self.dice.pick(fitting) as u32;
                self.change_number(data, width, |_| value)?;
            }
            Edit::Step(width) => {
                let step = self.dice.between(1, MAX_STEP) as u32;
                let step = if self.dice.one_in(2) { step } else { step.wrapping_neg() };
                self.change_number(data, width, |value| value.wrapping_add(step))?;
            }
            Edit::SwapBlocks => {
                let size = self.block_size(len / 2)?;
                let (front, back) = data.split_at_mut(self.dice.between(size, len - size));
                let (first, second) = (self.place(size, front.len()), self.place(size, back.len()));
                front[first].swap_with_slice(&mut back[second]);
            }
            Edit::DeleteByte if spare > 0 => drop(data.remove(self.dice.below(len))),
            Edit::InsertByte if room > 0 => data.insert(self.insertion_point(len), self.dice.byte()),
            Edit::DeleteByte | Edit::InsertByte => return None,
            Edit::DeleteBlock => {
                let size = self.block_size(spare)?;
                data.drain(self.place(size, len));
            }
            Edit::InsertBlock(source) => {
                let size = self.block_size(room.min(self.supply(source, len)))?;
                let at = self.insertion_point(len);
                data.resize(len + size, 0);
                self.fill(data, len, len..len + size, source);
                data[at..].rotate_right(size);
            }
            Edit::OverwriteBlock(source) => {
                let size = self.block_size((len - 1).min(self.supply(source, len)))?;
                let block = self.place(size, len);
                self.fill(data, len, block, source);
            }
            Edit::InsertToken => {
                let token = self.tokens.pick(self.dice).filter(|token| token.len() <= room)?;
                let at = self.insertion_point(len);
                data.splice(at..at, token.iter().copied());
            }
            Edit::OverwriteToken => {
                let token = self.tokens.pick(self.dice).filter(|token| token.len() <= len)?;
                data[self.place(token.len(), len)].copy_from_slice(token);
            }
        }
        Some(())
    }

    /// Changes a number of `width` bytes, at a random place and in a random byte order.
    fn change_number(&mut self, data: &mut [u8], width: usize, change: impl Fn(u32) -> u32) -> Option<()> {
        let at = self.dice.below(data.len().checked_sub(width)? + 1);
        let field = &mut data[at..at + width];
        let big_endian = self.dice.one_in(2);
        let shift = |index: usize| 8 * if big_endian { width - 1 - index } else { index };
        let value = field.iter().enumerate().map(|(index, &byte)| u32::from(byte) << shift(index)).sum();
        let value = change(value);
        for (index, byte) in field.iter_mut().enumerate() {
            *byte = (value >> shift(index)) as u8;
        }
        Some(())
    }

    /// The longest block that `source` can give.
    fn supply(&self, source: Source, len: usize) -> usize {
        match source {
            Source::Itself => len,
            Source::Donor => self.donor.len(),
            Source::OneValue => usize::MAX,
        }
    }

    /// Fills `block`, drawing only on the first `len` bytes of `data`.
    fn fill(&mut self, data: &mut [u8], len: usize, block: Range<usize>, source: Source) {
        let size = block.len();
        match source {
            Source::Itself => data.copy_within(self.place(size, len), block.start),
            Source::Donor => data[block].copy_from_slice(&self.donor[self.place(size, self.donor.len())]),
            Source::OneValue => {
                let value = if self.dice.one_in(2) { self.dice.byte() } else { self.dice.pick(&data[..len]) };
                data[block].fill(value);
            }
        }
    }

    /// Mostly small, and at most `limit`.
    fn block_size(&mut self, limit: usize) -> Option<usize> {
        let ceiling = match self.dice.below(256) {
            0 => usize::MAX,
            1..=6 => 1500,
            7..=26 => 128,
            27..=140 => 32,
            _ => 8,
        };
        (limit > 0).then(|| self.dice.between(1, ceiling.min(limit)))
    }

    fn place(&mut self, size: usize, len: usize) -> Range<usize> {
        let start = self.dice.between(0, len - size);
        start..start + size
    }

    /// The end is favoured: a parser that ran out of input wants more exactly there.
    fn insertion_point(&mut self, len: usize) -> usize {
        if self.dice.one_in(8) { len } else { self.dice.between(0, len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mutants_keep_within_any_lengths() {
        let (mut dice, mut mutant) = (Dice::new(4), Vec::new());
        for _ in 0..100_000 {
            let min = dice.between(1, 6);
            let lengths = Lengths { min, max: min + dice.below(12) };
            let (parent, donor) = (vec![1; dice.below(24)], vec![2; dice.between(1, 24)]);
            Havoc { dice: &mut dice, donor: &donor, tokens: &Tokens::default(), lengths }
                .mutate(&parent, &mut mutant);
            assert!((lengths.min..=lengths.max).contains(&mutant.len()), "{lengths:?} {mutant:?}");
        }
    }

    #[test]
    fn each_kind_of_edit_happens() {
        let (mut dice, mut mutant) = (Dice::new(5), Vec::new());
        let tokens = &Tokens::default();
        let mut havoc =
            Havoc { dice: &mut dice, tokens, donor: b"XYZ", lengths: Lengths { min: 1, max: 16 } };
        let mut wanted: Vec<&[u8]> = vec![
            b"ab\x7f\xff\xff\xff",
            b"\xff\xff\xff\x7fef",
            b"abcXYZdef",
            b"aXYZef",
            b"abcdefbcd",
            b"decabf",
            b"af",
            b"abcccccccdef",
        ];
        for _ in 0..300_000 {
            if havoc.mutate(b"abcdef", &mut mutant) == 1 {
                wanted.retain(|wanted| *wanted != mutant);
            }
        }
        assert!(wanted.is_empty(), "{wanted:?}");
    }

    #[test]
    fn a_step_carries_in_either_byte_order() {
        let mut dice = Dice::new(6);
        let tokens = &Tokens::default();
        let mut havoc = Havoc { dice: &mut dice, tokens, donor: b"X", lengths: Lengths { min: 1, max: 16 } };
        let mut results = std::collections::BTreeSet::new();
        for _ in 0..20 {
            let mut data = [0xff, 0xfe];
            havoc.change_number(&mut data, 2, |value| value + 2);
            results.insert(data);
        }
        assert_eq!(results, [[0x00, 0x00], [0x01, 0xff]].into());
    }
}
