//! One side of a comparison, and what it should become.

use collafl_tables::Location;
use forksrv::{Comparison, Operands, Relation};

use super::attempts::{Key, key};
use super::haystack::{Edit, Haystack};
use super::integers::{self, Integer};
use super::strings;

/// The most cases of one switch that are tried.
const MAX_CASES: u64 = 512;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Side {
    Left,
    Right,
}

impl Side {
    /// This side's operand, then the other's.
    pub fn order<T>(self, left: T, right: T) -> (T, T) {
        if self == Self::Left { (left, right) } else { (right, left) }
    }
}

/// Tells one execution of a comparison from the others in its run.
pub fn id(comparison: &Comparison) -> (Location, u32) {
    (comparison.location, comparison.nth)
}

/// Whether the two sides are equal, or for memory as good as equal.
pub fn holds(comparison: &Comparison) -> bool {
    match &comparison.operands {
        Operands::Integers { left, right, relation, .. } => left == right && *relation == Relation::Equal,
        Operands::Range { .. } => false,
        Operands::Memory { left, right, length } => strings::agreed_len(left, right, *length).is_some(),
    }
}

#[derive(Clone, Copy)]
pub struct Goal<'a> {
    pub comparison: &'a Comparison,
    /// The side that may come from the input.
    pub side: Side,
}

impl<'a> Goal<'a> {
    pub fn of(comparison: &'a Comparison) -> impl Iterator<Item = Self> {
        let sides: &[Side] = match comparison.operands {
            Operands::Integers { left, right, relation: Relation::Equal, .. } if left == right => &[],
            Operands::Integers { left, right, .. } if is_pointer(left) || is_pointer(right) => &[],
            Operands::Integers { constant: true, .. } | Operands::Range { .. } => &[Side::Left],
            Operands::Integers { .. } | Operands::Memory { .. } => &[Side::Left, Side::Right],
        };
        sides.iter().map(move |&side| Self { comparison, side })
    }

    /// The same for the same wish in any input.
    pub fn key(&self) -> Key {
        let location = self.comparison.location;
        match &self.comparison.operands {
            &Operands::Integers { left, right, relation, .. } => {
                let (have, want) = self.side.order(left, right);
                let state = match relation {
                    Relation::Equal => false,
                    Relation::Order => have < want,
                    Relation::Mask => have & want == 0,
                };
                key((location, want, state))
            }
            Operands::Range { .. } => key(location),
            Operands::Memory { left, right, length } => {
                key((location, strings::meaningful(self.side.order(left, right).1, *length)))
            }
        }
    }

    /// Goals that agree in this have the same edits.
    pub fn identity(&self) -> Key {
        key((self.comparison.location, self.side, &self.comparison.operands))
    }

    /// Whether the wanted values are part of the code.
    pub fn is_fixed(&self) -> bool {
        matches!(self.comparison.operands, Operands::Integers { constant: true, .. } | Operands::Range { .. })
    }

    pub fn is_equality(&self) -> bool {
        self.is_exact() || matches!(self.comparison.operands, Operands::Memory { .. })
    }

    /// Whether the log shows for certain when it is met. What a function makes of two pointers is a guess.
    pub fn is_exact(&self) -> bool {
        matches!(self.comparison.operands, Operands::Integers { relation: Relation::Equal, .. })
    }

    /// Whether it asks for a zero, as the test for the end of a string does.
    pub fn wants_zero(&self) -> bool {
        matches!(self.comparison.operands, Operands::Integers { right: 0, constant: true, .. })
    }

    /// The bytes of `edit`, if they are worth having in other inputs.
    pub fn token<'e>(&self, edit: &'e Edit) -> Option<&'e [u8]> {
        let is_token = match self.comparison.operands {
            Operands::Integers { right, relation: Relation::Equal, constant: true, .. } => right > 0xff,
            Operands::Memory { .. } => edit.bytes.iter().all(|byte| (b' '..=b'~').contains(byte)),
            _ => false,
        };
        (is_token && (2..=strings::MAX_TOKEN_LEN).contains(&edit.bytes.len())).then_some(&edit.bytes)
    }

    /// The edits that may meet it, the likeliest first and those of one place together. `twin` is the same
    /// comparison in the run of the haystack's twin.
    pub fn edits(&self, haystack: &Haystack, twin: Option<&Comparison>) -> Vec<Edit> {
        let twin = &twin.unwrap_or(self.comparison).operands;
        match (&self.comparison.operands, twin) {
            (
                &Operands::Integers { left, right, width, relation, .. },
                &Operands::Integers { left: twin_left, right: twin_right, .. },
            ) => {
                let (value, want) = self.side.order(left, right);
                let have = Integer { value, twin: self.side.order(twin_left, twin_right).0, width };
                let wants: &[u64] = match relation {
                    Relation::Equal => &[want],
                    Relation::Order => &[want, want.wrapping_add(1), want.wrapping_sub(1)],
                    Relation::Mask => &[if value & want == 0 { value | want } else { value & !want }],
                };
                integers::edits(haystack, have, wants)
            }
            (
                &Operands::Range { value, first, last, width, is_switch },
                &Operands::Range { value: twin, .. },
            ) => {
                let cases =
                    if is_switch { integers::cut(last.wrapping_sub(first), width).min(MAX_CASES) } else { 0 };
                let inside = (1..cases).map(|case| first.wrapping_add(case));
                let wants: Vec<u64> = [first, last, first.wrapping_sub(1), last.wrapping_add(1)]
                    .into_iter()
                    .chain(inside)
                    .collect();
                integers::edits(haystack, Integer { value, twin, width }, &wants)
            }
            (
                Operands::Memory { left, right, length },
                Operands::Memory { left: twin_left, right: twin_right, .. },
            ) => {
                let (have, want) = self.side.order(left, right);
                strings::edits(haystack, have, self.side.order(twin_left, twin_right).0, want, *length)
            }
            _ => Vec::new(),
        }
    }
}

/// Where the kernel puts position-independent programs, their heap, their libraries and the stack.
fn is_pointer(value: u64) -> bool {
    matches!(value >> 40, 0x55 | 0x56 | 0x7f)
}
