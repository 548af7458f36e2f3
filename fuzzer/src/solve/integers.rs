//! The forms in which a compared integer can stand in an input.

use std::io::Write;
use std::ops::Range;

use arrayvec::ArrayVec;

use super::haystack::{Edit, Haystack, MAX_PLACES};
use super::overlap;

/// The most edits for one operand. A large switch gets fewer places.
const MAX_EDITS: usize = 1024;
/// How much longer an input may be made to match a compared length.
const MAX_GROWTH: u64 = 16 << 10;
/// The most words that are replaced by a number on the off chance.
const MAX_WORDS: usize = 8;

/// Has room for 64 bits in octal.
type Spelling = ArrayVec<u8, 22>;

/// An operand, and its value in the run of the haystack's twin.
#[derive(Clone, Copy)]
pub struct Integer {
    pub value: u64,
    pub twin: u64,
    pub width: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Binary { size: u8, is_big_endian: bool },
    Decimal,
    Hex,
    Octal,
}

struct Place {
    range: Range<usize>,
    form: Form,
    /// What the input has more than the operand.
    excess: i64,
}

pub fn cut(value: u64, size: u8) -> u64 {
    value & u64::MAX >> (64 - 8 * size)
}

fn sign_extend(value: u64, size: u8) -> i64 {
    (value << (64 - 8 * size)) as i64 >> (64 - 8 * size)
}

impl Form {
    /// `None` if a field of this form cannot widen to `value`.
    fn write(self, value: u64, width: u8) -> Option<Spelling> {
        let (value, mut bytes) = (cut(value, width), Spelling::new());
        let written = match self {
            Self::Binary { size, is_big_endian } => {
                if cut(value, size) != value && cut(sign_extend(value, size) as u64, width) != value {
                    return None;
                }
                let size = usize::from(size);
                if is_big_endian {
                    bytes.write_all(&value.to_be_bytes()[8 - size..])
                } else {
                    bytes.write_all(&value.to_le_bytes()[..size])
                }
            }
            // Both `strtol` and `strtoul` read this as the same bits.
            Self::Decimal if width >= 4 && (-0xffff..0).contains(&sign_extend(value, width)) => {
                write!(bytes, "{}", sign_extend(value, width))
            }
            Self::Decimal => write!(bytes, "{value}"),
            Self::Hex => write!(bytes, "{value:x}"),
            Self::Octal => write!(bytes, "{value:o}"),
        };
        written.ok().map(|()| bytes)
    }
}

/// The edits that may turn `have` into each of `wants`.
pub fn edits(haystack: &Haystack, have: Integer, wants: &[u64]) -> Vec<Edit> {
    let mut edits = resizings(haystack, have, wants);
    let mut places = places(haystack, have, 0);
    // A smaller number would be found anywhere.
    if places.is_empty() && have.value > 0xff {
        places.extend([1, -1].into_iter().flat_map(|excess| self::places(haystack, have, excess)));
    }
    if have.value == 0 && wants[0] > 0xff && cut(!wants[0], have.width) > 0xff {
        for range in words(haystack) {
            places.extend([Form::Decimal, Form::Hex].map(|form| Place {
                range: range.clone(),
                form,
                excess: 0,
            }));
        }
    }
    for place in places {
        if edits.len() + wants.len() > MAX_EDITS {
            break;
        }
        edits.extend(wants.iter().filter_map(|&want| place.edit(haystack.input, want, have.width)));
    }
    edits
}

/// Wide forms first, since they are less likely to match by chance.
fn places(haystack: &Haystack, have: Integer, excess: i64) -> Vec<Place> {
    let binary = [8, 4, 3, 2, 1].into_iter().filter(|&size| size <= have.width).flat_map(|size| {
        [false, true]
            .into_iter()
            .filter(move |&big| !big || size > 1)
            .map(move |is_big_endian| Form::Binary { size, is_big_endian })
    });
    let texts = [(Form::Decimal, 0), (Form::Hex, 10), (Form::Octal, 64)];
    let texts = texts.into_iter().filter(|&(_, least)| have.value >= least).map(|(form, _)| form);

    let mut places: Vec<Place> = Vec::new();
    for form in binary.chain(texts) {
        let [pattern, twin] =
            [have.value, have.twin].map(|value| form.write(value.wrapping_add_signed(excess), have.width));
        let (Some(pattern), Some(twin)) = (pattern, twin) else { continue };
        let known = places.len();
        // Neither byte order may take all the room.
        let room = MAX_PLACES
            .saturating_sub(known)
            .min(MAX_PLACES / 2 + MAX_PLACES / 2 * usize::from(pattern.len() == 1));
        let is_new = |range: &Range<usize>| match form {
            Form::Binary { .. } => {
                !places.iter().any(|wider| wider.range.len() > range.len() && overlap(&wider.range, range))
            }
            _ => range.len() > 2 || stands_alone(haystack.input, range),
        };
        let room = if matches!(form, Form::Binary { .. }) { room } else { MAX_PLACES / 2 };
        let found: Vec<_> = haystack.find(&pattern, &twin).filter(is_new).take(room).collect();
        places.extend(found.into_iter().map(|range| Place { range, form, excess }));
    }
    places
}

/// Whether these digits are a whole number, apart from leading zeros.
fn stands_alone(input: &[u8], range: &Range<usize>) -> bool {
    let before = input[..range.start].iter().rev().take(20).find(|&&byte| byte != b'0');
    !before.is_some_and(u8::is_ascii_digit) && !input.get(range.end).is_some_and(u8::is_ascii_digit)
}

/// Where a number may be expected. A parser gives zero for text that is none.
fn words(haystack: &Haystack) -> impl Iterator<Item = Range<usize>> {
    let input = haystack.input;
    let is_start = move |&at: &usize| {
        at == 0
            || haystack.is_text && input[at].is_ascii_alphanumeric() && !input[at - 1].is_ascii_alphanumeric()
    };
    let starts = haystack.stretches().into_iter().flatten().filter(is_start).take(MAX_WORDS);
    (haystack.seam.into_iter().chain(starts).chain(haystack.is_text.then_some(input.len())))
        .map(move |at| at..at + input[at..].iter().take_while(|byte| byte.is_ascii_alphanumeric()).count())
}

/// For an operand that is the input's length.
fn resizings(haystack: &Haystack, have: Integer, wants: &[u64]) -> Vec<Edit> {
    let len = haystack.input.len();
    if have.value != len as u64 || have.twin != have.value || wants.len() > 4 {
        return Vec::new();
    }
    let lens = wants.iter().filter(|&&want| want != have.value && want <= have.value + MAX_GROWTH);
    lens.map(|&want| {
        // No two neighbours are alike, so that a field in here can be found.
        let filler = (len..want as usize).map(|at| b'A' + ((at + at / 26 * (at % 7)) % 26) as u8);
        Edit { range: len.min(want as usize)..len, bytes: filler.collect() }
    })
    .collect()
}

impl Place {
    fn edit(&self, input: &[u8], want: u64, width: u8) -> Option<Edit> {
        let mut bytes = self.form.write(want.wrapping_add_signed(self.excess), width)?.to_vec();
        let mut range = self.range.clone();
        if !matches!(self.form, Form::Binary { .. }) {
            // A field with leading zeros has a fixed width.
            let zeros = input[..range.start].iter().rev().take(20).take_while(|&&byte| byte == b'0').count();
            range.start -= zeros;
            if (zeros > 0 || self.form != Form::Decimal) && bytes[0] != b'-' {
                bytes.splice(..0, std::iter::repeat_n(b'0', range.len().saturating_sub(bytes.len())));
            }
            if input[range.clone()].iter().any(u8::is_ascii_uppercase) {
                bytes.make_ascii_uppercase();
            }
        }
        (input[range.clone()] != bytes).then_some(Edit { range, bytes })
    }
}
