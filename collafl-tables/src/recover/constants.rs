//! The strings and magic numbers that instructions name, which an input may have to contain.

use std::ops::RangeInclusive;

use hashbrown::HashMap;
use iced_x86::{Instruction, Mnemonic, OpKind};

use crate::elf::{Image, Pointers};

const LENGTHS: RangeInclusive<usize> = 2..=40;
/// A table of keywords is read for this many words at most, and ends after so many that point to none.
const TABLE_WORDS: u32 = 1024;
const TABLE_GAP: u32 = 6;

/// What an instruction names.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mention {
    Place(u32),
    Number(u64),
}

impl Mention {
    /// An immediate operand that looks like a magic value or like text.
    pub fn number_in(instruction: &Instruction) -> Option<Self> {
        let number = match (instruction.mnemonic(), instruction.op1_kind()) {
            (Mnemonic::Cmp, OpKind::Immediate32 | OpKind::Immediate32to64) => {
                let number = instruction.immediate32();
                ((number as i32).unsigned_abs() > 0xffff).then_some(number.into())
            }
            (Mnemonic::Mov, OpKind::Immediate64) => {
                let number = instruction.immediate64();
                is_keyword(significant(&number.to_le_bytes())).then_some(number)
            }
            _ => None,
        };
        number.map(Self::Number)
    }
}

/// A module's constants.
#[derive(Default)]
pub struct Constants {
    /// (instruction, where its list starts in `lists`), ascending.
    pub uses: Vec<[u32; 2]>,
    /// Each constant after its length, and a zero after each list.
    pub lists: Vec<u8>,
}

impl Constants {
    /// `references` are all the places that anything refers to, sorted.
    pub fn gather(
        image: &Image,
        pointers: &Pointers,
        mentions: &[(u32, Mention)],
        references: &[u32],
    ) -> Self {
        let (mut uses, mut lists, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        for &(instruction, mention) in mentions {
            let list = *known.entry(mention).or_insert_with(|| {
                let start = lists.len();
                let mut add = |constant: &[u8]| {
                    lists.push(constant.len() as u8);
                    lists.extend(constant);
                };
                match mention {
                    Mention::Number(number) => add(significant(&number.to_le_bytes())),
                    Mention::Place(place) => match keyword_at(image, place) {
                        Some(keyword) => add(keyword),
                        None => keyword_table(image, pointers, place, references).for_each(add),
                    },
                }
                let is_used = lists.len() > start;
                lists.extend(is_used.then_some(0));
                u32::try_from(start).ok().filter(|_| is_used)
            });
            uses.extend(list.map(|list| [instruction, list]));
        }
        uses.sort_unstable();
        Self { uses, lists }
    }
}

/// The constants of the list that `bytes` start with.
pub fn read_list(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&len, rest) = bytes.split_first().filter(|(len, _)| **len > 0)?;
        let constant;
        (constant, bytes) = rest.split_at_checked(len.into())?;
        Some(constant)
    })
}

fn significant(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

/// Sentences and formats are for output.
fn is_keyword(text: &[u8]) -> bool {
    LENGTHS.contains(&text.len())
        && text.iter().all(|&byte| byte.is_ascii_graphic() && byte != b'%' || byte == b' ')
        && text.iter().filter(|&&byte| byte == b' ').count() <= 1
}

fn keyword_at<'a>(image: &Image<'a>, place: u32) -> Option<&'a [u8]> {
    let bytes = image.bytes_from(place)?;
    let len = bytes.iter().take(LENGTHS.end() + 1).position(|&byte| byte == 0)?;
    Some(&bytes[..len]).filter(|text| is_keyword(text))
}

/// The keywords that an array at `start` points to. It ends where something else is referred to, apart from a
/// field of its first element.
fn keyword_table<'a>(
    image: &'a Image,
    pointers: &'a Pointers,
    start: u32,
    references: &[u32],
) -> impl Iterator<Item = &'a [u8]> {
    let next = references.partition_point(|&reference| reference <= start.saturating_add(8 * TABLE_GAP));
    let end = references.get(next).map_or(u32::MAX, |&next| next).min(start.saturating_add(8 * TABLE_WORDS));
    let mut gap = 0;
    let words = (start..if start.is_multiple_of(8) { end } else { start }).step_by(8);
    words
        .map_while(move |place| {
            let keyword = pointers.at(place).and_then(|target| keyword_at(image, target));
            gap = if keyword.is_some() { 0 } else { gap + 1 };
            (gap < TABLE_GAP).then_some(keyword)
        })
        .flatten()
}
