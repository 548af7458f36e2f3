//! Havoc's edits for text: numbers, words, lines, and spans in brackets, quotes or tags.

use std::io::Write;
use std::ops::Range;

use super::Havoc;

/// How far a piece is looked for, and how long it may be.
const SEARCH: usize = 48;
const LONGEST: usize = 512;
const PUNCTUATION: &[u8] = b" \t\r\n!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~";
/// Beyond 64 bits, and not whole.
const ODD_NUMBERS: [&str; 8] = [
    "18446744073709551616",
    "99999999999999999999999",
    "1e308",
    "1e999",
    "1e-324",
    "0.5",
    "-0",
    "0x7fffffff",
];

/// A unit of text.
#[derive(Clone, Copy)]
pub enum Piece {
    Word,
    Line,
    /// With its brackets, quotes or tags.
    Span,
}

/// Judged by its start. Mutants of text pick up some stray bytes.
pub fn is_text(input: &[u8]) -> bool {
    let start = &input[..input.len().min(256)];
    let controls = start.iter().filter(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()).count();
    controls <= start.len() / 16
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

/// The run of `belongs` bytes at `at` or soon after.
fn run_near(data: &[u8], at: usize, belongs: impl Fn(u8) -> bool) -> Option<Range<usize>> {
    let inside = at + data[at..].iter().take(SEARCH).position(|&byte| belongs(byte))?;
    let before = data[..inside].iter().rev().take(LONGEST).take_while(|&&byte| belongs(byte)).count();
    let after = data[inside..].iter().take(LONGEST).take_while(|&&byte| belongs(byte)).count();
    Some(inside - before..inside + after)
}

fn line_at(data: &[u8], at: usize) -> Option<Range<usize>> {
    let end = at + memchr::memchr(b'\n', &data[at..data.len().min(at + LONGEST)])? + 1;
    let earliest = at.saturating_sub(LONGEST);
    Some(earliest + memchr::memrchr(b'\n', &data[earliest..at]).map_or(0, |newline| newline + 1)..end)
}

fn span_near(data: &[u8], at: usize) -> Option<Range<usize>> {
    let is_opener = |byte: &u8| matches!(byte, b'(' | b'[' | b'{' | b'<' | b'"' | b'\'');
    let start = at + data[at..].iter().take(SEARCH).position(is_opener)?;
    let rest = &data[start..data.len().min(start + LONGEST)];
    let len = match rest[0] {
        b'(' => balanced(rest, b')'),
        b'[' => balanced(rest, b']'),
        b'{' => balanced(rest, b'}'),
        b'<' => element(rest).or_else(|| balanced(rest, b'>')),
        quote => balanced(rest, quote),
    };
    Some(start..start + len?)
}

/// The length up to the `closer` that matches the first byte.
fn balanced(text: &[u8], closer: u8) -> Option<usize> {
    let mut depth = 1;
    let closes = |&byte: &u8| {
        depth += if byte == closer { -1 } else { i32::from(byte == text[0]) };
        depth == 0
    };
    Some(text[1..].iter().position(closes)? + 2)
}

/// The length of the markup element whose opening tag `text` starts with.
fn element(text: &[u8]) -> Option<usize> {
    let (mut depth, mut tag) = (0, 0);
    text.get(1).filter(|byte| byte.is_ascii_alphabetic())?;
    for (at, &byte) in text.iter().enumerate() {
        match byte {
            b'<' => tag = at,
            b'>' if text[tag + 1] == b'/' => depth -= 1,
            b'>' => depth += i32::from(text[tag + 1].is_ascii_alphabetic() && text[at - 1] != b'/'),
            _ => {}
        }
        if byte == b'>' && depth <= 0 {
            return Some(at + 1);
        }
    }
    None
}

impl Piece {
    fn near(self, data: &[u8], at: usize) -> Option<Range<usize>> {
        match self {
            Self::Word => run_near(data, at, is_word),
            Self::Line => line_at(data, at),
            Self::Span => span_near(data, at),
        }
    }
}

impl Havoc<'_> {
    pub(super) fn find(&mut self, piece: Piece, data: &[u8]) -> Option<Range<usize>> {
        piece.near(data, self.dice.below(data.len()))
    }

    /// One end of a piece, or the inside of one.
    pub(super) fn border(&mut self, piece: Piece, data: &[u8]) -> Option<Range<usize>> {
        let Range { start, end } = self.find(piece, data)?;
        let at = self.dice.pick(&[start, end, end, start + usize::from(matches!(piece, Piece::Span))]);
        Some(at..at)
    }

    /// Puts a piece of this input or of the donor in the place of `old`.
    pub(super) fn transplant(&mut self, piece: Piece, data: &mut Vec<u8>, old: Range<usize>) -> Option<()> {
        if self.dice.one_in(3) {
            let new = piece.near(data, self.dice.below(data.len()))?;
            self.replace_from_within(data, old, new)
        } else {
            let new = piece.near(self.donor, self.dice.below(self.donor.len()))?;
            self.replace(data, old, &self.donor[new])
        }
    }

    /// Puts a span inside itself.
    pub(super) fn nest(&mut self, data: &mut Vec<u8>) -> Option<()> {
        let outer = self.find(Piece::Span, data)?;
        let inside = self.dice.between(outer.start + 1, outer.end - 1);
        let inner = span_near(&data[..outer.end - 1], inside).unwrap_or(outer.start + 1..outer.end - 1);
        self.replace_from_within(data, inner, outer)
    }

    pub(super) fn punctuate(&mut self, data: &mut Vec<u8>) -> Option<()> {
        let (at, mark) = (self.dice.below(data.len()), self.dice.pick(PUNCTUATION));
        let replaced = self.dice.below(2);
        self.replace(data, at..at + replaced, &[mark])
    }

    /// Changes a decimal number, or puts one in.
    pub(super) fn change_decimal(&mut self, data: &mut Vec<u8>) -> Option<()> {
        let at = self.dice.below(data.len());
        let digits = run_near(data, at, |byte| byte.is_ascii_digit()).unwrap_or(at..at);
        let append = |value: i64, digit: &u8| value.saturating_mul(10).saturating_add((digit - b'0').into());
        let old = data[digits.clone()].iter().fold(0, append);
        let new = match self.dice.below(8) {
            0 => old.saturating_add(1),
            1 => old - 1,
            2 => old.saturating_mul(self.dice.pick(&[2, 10, -1])),
            3 => old / 2,
            4 => self.dice.below(256) as i64,
            5 => {
                (1i64 << self.dice.pick(&[7, 8, 15, 16, 31, 32, 63])).wrapping_sub(self.dice.below(2) as i64)
            }
            6 => {
                let bits = self.dice.between(1, 34);
                self.dice.below(1 << bits) as i64
            }
            _ => {
                let number = self.dice.pick(&ODD_NUMBERS);
                return self.replace(data, digits, number.as_bytes());
            }
        };
        let mut text = std::io::Cursor::new([0; 20]);
        write!(text, "{new}").ok()?;
        self.replace(data, digits, &text.get_ref()[..text.position() as usize])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_end_where_their_kind_does() {
        for (piece, text, at, expected) in [
            (Piece::Word, "a, b_1c d", 1, Some("b_1c")),
            (Piece::Word, "a, b_1c d", 5, Some("b_1c")),
            (Piece::Line, "a\nbc\nd", 3, Some("bc\n")),
            (Piece::Span, "x [a, [b], c] ]", 0, Some("[a, [b], c]")),
            (Piece::Span, "x='a' y='b'", 0, Some("'a'")),
            (
                Piece::Span,
                "<a x='1'><b/><!--c--><a>d</a></a><e>",
                0,
                Some("<a x='1'><b/><!--c--><a>d</a></a>"),
            ),
            (Piece::Span, "<!a <b>>c>", 0, Some("<!a <b>>")),
            (Piece::Span, "(a(b)", 0, None),
        ] {
            assert_eq!(piece.near(text.as_bytes(), at).map(|range| &text[range]), expected, "{text}");
        }
    }
}
