//! Stacks of random edits.

use std::ops::Range;

use super::field::{Field, MAX_STEP};
use super::tactics::{Recipe, Tactics};
use super::text::Piece;
use super::{Lengths, TokenSource, Tokens};
use crate::dice::Dice;

#[derive(Clone, Copy)]
pub(super) enum Edit {
    FlipBit,
    RandomByte,
    /// A boundary value of this many bytes.
    Boundary(usize),
    /// A small step up or down in a number of this many bytes.
    Step(usize),
    /// A number that could be a type, a length or an offset in this input.
    SmallNumber,
    SwapBlocks,
    DeleteByte,
    DeleteBlock,
    InsertByte,
    InsertBlock(Source),
    OverwriteBlock(Source),
    /// The donor's bytes from the same offset.
    Cross,
    /// A block or a span, several times in a row.
    Repeat,
    InsertToken(TokenSource),
    OverwriteToken(TokenSource),
    TokenForWord(TokenSource),
    Decimal,
    Punctuate,
    Delete(Piece),
    Insert(Piece),
    Replace(Piece),
    Nest,
}

/// Where a block's bytes come from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Itself,
    Donor,
    OneValue,
}

/// Each edit with its first weight for binary inputs and for text.
pub(super) const EDITS: [(Edit, u8, u8); 43] = {
    use {Edit::*, Piece::*, Source::*, TokenSource::*};
    [
        (FlipBit, 12, 4),
        (RandomByte, 20, 8),
        (Boundary(1), 8, 2),
        (Boundary(2), 4, 1),
        (Boundary(4), 4, 1),
        (Boundary(8), 1, 0),
        (Step(1), 12, 4),
        (Step(2), 4, 1),
        (Step(4), 4, 0),
        (SmallNumber, 10, 1),
        (SwapBlocks, 2, 2),
        (DeleteByte, 3, 4),
        (DeleteBlock, 8, 10),
        (InsertByte, 4, 4),
        (InsertBlock(Itself), 3, 4),
        (InsertBlock(Donor), 4, 8),
        (InsertBlock(OneValue), 2, 2),
        (OverwriteBlock(Itself), 6, 3),
        (OverwriteBlock(Donor), 4, 4),
        (OverwriteBlock(OneValue), 3, 1),
        (Cross, 6, 1),
        (Repeat, 2, 3),
        (InsertToken(Dictionary), 6, 10),
        (InsertToken(Compared), 2, 4),
        (InsertToken(Code), 1, 4),
        (OverwriteToken(Dictionary), 8, 6),
        (OverwriteToken(Compared), 8, 3),
        (OverwriteToken(Code), 3, 2),
        (TokenForWord(Dictionary), 1, 8),
        (TokenForWord(Compared), 1, 3),
        (TokenForWord(Code), 1, 4),
        (Decimal, 1, 4),
        (Punctuate, 1, 8),
        (Delete(Word), 0, 2),
        (Delete(Line), 0, 1),
        (Delete(Span), 0, 3),
        (Insert(Word), 0, 2),
        (Insert(Line), 1, 2),
        (Insert(Span), 0, 8),
        (Replace(Word), 1, 5),
        (Replace(Line), 0, 1),
        (Replace(Span), 0, 6),
        (Nest, 0, 2),
    ]
};

/// Makes mutants.
pub struct Havoc<'a> {
    pub(super) dice: &'a mut Dice,
    tactics: &'a mut Tactics,
    tokens: &'a Tokens,
    pub(super) donor: &'a [u8],
    lengths: Lengths,
}

impl<'a> Havoc<'a> {
    /// `donor` is another input, to take pieces from. It is never empty.
    pub fn new(
        dice: &'a mut Dice,
        tactics: &'a mut Tactics,
        tokens: &'a Tokens,
        donor: &'a [u8],
        lengths: Lengths,
    ) -> Self {
        Self { dice, tactics, tokens, donor, lengths }
    }

    /// Writes a mutant of `parent` to `mutant`.
    pub fn mutate(&mut self, parent: &[u8], mutant: &mut Vec<u8>) -> Recipe {
        mutant.clear();
        mutant.extend_from_slice(parent);
        self.lengths.enforce(mutant);
        let mut recipe = self.tactics.plan(self.dice);
        let mut edits = 0;
        while edits < recipe.edits() {
            let row = self.tactics.draw_edit(self.dice);
            if self.edit(EDITS[row].0, mutant).is_some() {
                self.tactics.count_edit(&mut recipe, row);
                edits += 1;
            }
        }
        recipe
    }

    /// Makes one edit, or returns `None` if it does not fit.
    fn edit(&mut self, edit: Edit, data: &mut Vec<u8>) -> Option<()> {
        let len = data.len();
        let (spare, room) = (len - self.lengths.min, self.lengths.max - len);
        match edit {
            Edit::FlipBit => data[self.dice.below(len)] ^= 1 << self.dice.below(8),
            Edit::RandomByte => data[self.dice.below(len)] ^= self.dice.between(1, 255) as u8,
            Edit::Boundary(width) => {
                let (field, at) = self.field(width, len)?;
                field.write(&mut data[at..], self.dice.pick(field.boundaries()) as u64);
            }
            Edit::Step(width) => {
                let (field, at) = self.field(width, len)?;
                let step = self.dice.between(1, MAX_STEP) as i64 * self.dice.pick(&[1, -1]);
                let value = field.read(&data[at..]).wrapping_add_signed(step);
                field.write(&mut data[at..], value);
            }
            Edit::SmallNumber => {
                let width = self.dice.pick(&[1, 1, 2, 4]);
                let (field, at) = self.field(width, len)?;
                let limit = self.dice.pick(&[8, 24, 64, len - at + 1, len + 1]);
                field.write(&mut data[at..], self.dice.below(limit) as u64);
            }
            Edit::SwapBlocks => {
                let size = self.block_size(len / 2)?;
                let (front, back) = data.split_at_mut(self.dice.between(size, len - size));
                let (first, second) = (self.place(size, front.len()), self.place(size, back.len()));
                front[first].swap_with_slice(&mut back[second]);
            }
            Edit::DeleteByte | Edit::DeleteBlock => {
                let size = if matches!(edit, Edit::DeleteByte) { 1 } else { self.block_size(spare)? };
                let block = self.place(size, len);
                self.replace(data, block, &[])?;
            }
            Edit::InsertByte => {
                let (gap, byte) = (self.gap(len), self.dice.byte());
                self.replace(data, gap, &[byte])?;
            }
            Edit::InsertBlock(source) => {
                let (size, gap) = (self.block_size(room.min(self.supply(source, len)))?, self.gap(len));
                self.fill(data, gap, size, source)?;
            }
            Edit::OverwriteBlock(source) => {
                let size = self.block_size((len - 1).min(self.supply(source, len)))?;
                let block = self.place(size, len);
                self.fill(data, block, size, source)?;
            }
            Edit::Cross => {
                let shared = len.min(self.donor.len());
                let size = self.block_size(shared)?;
                let block = self.place(size, shared);
                let new = Some(&self.donor[block.clone()]).filter(|&new| *new != data[block.clone()])?;
                data[block].copy_from_slice(new);
            }
            Edit::Repeat => self.repeat(data)?,
            Edit::InsertToken(source) => {
                let (token, gap) = (self.tokens.pick(source, self.dice)?, self.gap(len));
                self.replace(data, gap, token)?;
            }
            Edit::OverwriteToken(source) => {
                let token = self.tokens.pick(source, self.dice).filter(|token| token.len() <= len)?;
                data[self.place(token.len(), len)].copy_from_slice(token);
            }
            Edit::TokenForWord(source) => {
                let (token, word) = (self.tokens.pick(source, self.dice)?, self.find(Piece::Word, data)?);
                self.replace(data, word, token)?;
            }
            Edit::Decimal => self.change_decimal(data)?,
            Edit::Punctuate => self.punctuate(data)?,
            Edit::Delete(piece) => self.find(piece, data).and_then(|old| self.replace(data, old, &[]))?,
            Edit::Insert(piece) => {
                self.border(piece, data).and_then(|at| self.transplant(piece, data, at))?
            }
            Edit::Replace(piece) => {
                self.find(piece, data).and_then(|old| self.transplant(piece, data, old))?
            }
            Edit::Nest => self.nest(data)?,
        }
        Some(())
    }

    fn repeat(&mut self, data: &mut Vec<u8>) -> Option<()> {
        let span = if self.dice.one_in(2) { self.find(Piece::Span, data) } else { None };
        let block = span.or_else(|| self.block_size(data.len()).map(|size| self.place(size, data.len())))?;
        let most = self.dice.pick(&[1, 1, 4, 4, 16, 16, 300]);
        let times = self.dice.between(1, most).min((self.lengths.max - data.len()) / block.len());
        (times > 0).then(|| make_room(data, block.end..block.end, times * block.len()))?;
        (0..times).for_each(|time| data.copy_within(block.clone(), block.end + time * block.len()));
        Some(())
    }

    fn allows(&self, data: &[u8], old: &Range<usize>, size: usize) -> Option<()> {
        (self.lengths.min..=self.lengths.max).contains(&(data.len() - old.len() + size)).then_some(())
    }

    pub(super) fn replace(&self, data: &mut Vec<u8>, old: Range<usize>, new: &[u8]) -> Option<()> {
        self.allows(data, &old, new.len())?;
        make_room(data, old, new.len()).copy_from_slice(new);
        Some(())
    }

    pub(super) fn replace_from_within(
        &self,
        data: &mut Vec<u8>,
        old: Range<usize>,
        new: Range<usize>,
    ) -> Option<()> {
        self.allows(data, &old, new.len())?;
        // A copy at the end outlives the move.
        data.extend_from_within(new.clone());
        make_room(data, old.clone(), new.len());
        let copy = data.len() - new.len();
        data.copy_within(copy.., old.start);
        data.truncate(copy);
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

    /// Puts `size` bytes in the place of `old`.
    fn fill(&mut self, data: &mut Vec<u8>, old: Range<usize>, size: usize, source: Source) -> Option<()> {
        match source {
            Source::Itself => {
                let new = self.place(size, data.len());
                self.replace_from_within(data, old, new)
            }
            Source::Donor => {
                let new = self.place(size, self.donor.len());
                self.replace(data, old, &self.donor[new])
            }
            Source::OneValue => {
                let value = if self.dice.one_in(2) { self.dice.byte() } else { self.dice.pick(data) };
                self.allows(data, &old, size).map(|()| make_room(data, old, size).fill(value))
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

    /// A number's form and offset, as often aligned as not.
    fn field(&mut self, width: usize, len: usize) -> Option<(Field, usize)> {
        let (at, choices) = (self.dice.between(0, len.checked_sub(width)?), self.dice.below(4));
        let at = if choices & 1 == 0 { at } else { at & !(width - 1) };
        Some((Field { width, big_endian: choices & 2 == 0 }, at))
    }

    /// Where to insert. The end is favoured: a parser that ran out of input wants more exactly there.
    fn gap(&mut self, len: usize) -> Range<usize> {
        let at = if self.dice.one_in(8) { len } else { self.dice.between(0, len) };
        at..at
    }
}

/// Turns `old` into `size` bytes that the caller must fill.
fn make_room(data: &mut Vec<u8>, old: Range<usize>, size: usize) -> &mut [u8] {
    if size != old.len() {
        let (len, new_len) = (data.len(), data.len() - old.len() + size);
        data.resize(len.max(new_len), 0);
        data.copy_within(old.end..len, old.start + size);
        data.truncate(new_len);
    }
    &mut data[old.start..][..size]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mutate::Playbook;

    fn tokens() -> Tokens {
        let mut tokens = Tokens::default();
        tokens.add(TokenSource::Dictionary, b"KEY");
        tokens
    }

    #[test]
    fn mutants_keep_within_any_lengths() {
        let (mut dice, mut playbook, tokens) = (Dice::new(4), Playbook::default(), tokens());
        let mut mutant = Vec::new();
        for _ in 0..100_000 {
            let min = dice.between(1, 6);
            let lengths = Lengths { min, max: min + dice.below(24) };
            let [parent, donor]: [Vec<u8>; 2] = [0, 1]
                .map(|least| (0..dice.between(least, 24)).map(|_| dice.pick(b"<>/a9[]\"\n\0")).collect());
            Havoc::new(&mut dice, playbook.for_input(&parent), &tokens, &donor, lengths)
                .mutate(&parent, &mut mutant);
            assert!((lengths.min..=lengths.max).contains(&mutant.len()), "{lengths:?} {mutant:?}");
        }
    }

    /// Each of `wanted` comes of a single edit.
    fn assert_reached(parent: &[u8], donor: &[u8], mut wanted: Vec<&[u8]>) {
        let (mut dice, mut playbook, tokens) = (Dice::new(5), Playbook::default(), tokens());
        let (lengths, mut mutant) = (Lengths { min: 1, max: 64 }, Vec::new());
        let mut havoc = Havoc::new(&mut dice, playbook.for_input(parent), &tokens, donor, lengths);
        for _ in 0..500_000 {
            if havoc.mutate(parent, &mut mutant).edits() == 1 {
                wanted.retain(|wanted| *wanted != mutant);
            }
        }
        assert_eq!(wanted.iter().map(|it| it.escape_ascii().to_string()).collect::<Vec<_>>(), [""; 0]);
    }

    #[test]
    fn each_kind_of_edit_happens() {
        let wanted: Vec<&[u8]> = vec![
            b"\0b\x7f\xff\xff\xff",
            b"\xff\xff\xff\x7fef",
            b"\0bcXYZdef",
            b"\0XYZef",
            b"\0bcdefbcd",
            b"dec\0bf",
            b"\0f",
            b"\0bcccccccdef",
            b"\0bcdcdcdcdef",
            b"\0bKEYf",
        ];
        assert_reached(b"\0bcdef", b"XYZ", wanted);
    }

    #[test]
    fn a_step_carries_in_either_byte_order() {
        assert_reached(b"\0\xf0\xfe\xf0", b"X", vec![b"\0\xf1\x07\xf0", b"\0\xf0\x07\xf1"]);
    }

    #[test]
    fn text_is_edited_in_whole_pieces() {
        let wanted: Vec<&[u8]> = vec![
            b"size=[1000, (x)]\nend\n",
            b"KEY=[999, (x)]\nend\n",
            b"other=[999, (x)]\nend\n",
            b"size=[999, {'y'}]\nend\n",
            b"size=[999, [999, (x)]]\nend\n",
            b"size=[999, (x)]\nother {'y'}\n",
        ];
        assert_reached(b"size=[999, (x)]\nend\n", b"other {'y'}\n", wanted);
    }
}
