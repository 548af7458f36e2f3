//! The edits that the deterministic stages make at each offset.

use super::field::{Field, MAX_STEP};
use super::{TokenSource, Tokens};
use crate::dice::Dice;

/// How many tokens of a source are tried at one offset. More than these are sampled.
const TOKENS_PER_OFFSET: [(TokenSource, usize); 3] =
    [(TokenSource::Dictionary, 256), (TokenSource::Compared, 24), (TokenSource::Code, 24)];
const FIELDS: [Field; 5] = [
    Field { width: 1, big_endian: false },
    Field { width: 2, big_endian: false },
    Field { width: 2, big_endian: true },
    Field { width: 4, big_endian: false },
    Field { width: 4, big_endian: true },
];

#[derive(Clone, Copy)]
pub enum Sweep {
    Flip,
    Arith,
    Interest,
    Tokens,
}

impl Sweep {
    /// Calls `edit` with each change to the start of `rest`: how many bytes go, and what takes their place.
    pub fn edits(self, rest: &[u8], tokens: &Tokens, dice: &mut Dice, mut edit: impl FnMut(usize, &[u8])) {
        let mut write = |field: Field, value: u64| {
            let mut bytes = [0; 4];
            field.write(&mut bytes, value);
            edit(field.width, &bytes[..field.width]);
        };
        let fields = FIELDS.into_iter().filter(|field| field.width <= rest.len());
        match self {
            Self::Flip => {
                for field in fields.filter(|field| !field.big_endian) {
                    let bits = [1, 3, 15].into_iter().flat_map(|bits| (0..8).map(move |shift| bits << shift));
                    let fitting = bits.filter(|mask: &u64| mask.ilog2() as usize / 8 + 1 == field.width);
                    fitting.chain([u64::MAX]).for_each(|mask| write(field, field.read(rest) ^ mask));
                }
            }
            Self::Arith => {
                for field in fields {
                    let (old, most) = (field.read(rest), MAX_STEP as i64);
                    let values = (-most..=most).map(|step| old.wrapping_add_signed(step));
                    values.filter(|&new| is_news(field, old, new)).for_each(|new| write(field, new));
                }
            }
            Self::Interest => {
                for field in fields {
                    let values = field.boundaries().iter().map(|&value| value as u64);
                    values
                        .filter(|&new| is_news(field, field.read(rest), new))
                        .for_each(|new| write(field, new));
                }
            }
            Self::Tokens => {
                for (source, most) in TOKENS_PER_OFFSET {
                    let all = tokens.of(source);
                    for token in all.iter().cycle().skip(dice.below(all.len())).take(most.min(all.len())) {
                        if !rest.starts_with(token) {
                            edit(token.len().min(rest.len()), token);
                        }
                        if source == TokenSource::Dictionary {
                            edit(0, token);
                        }
                    }
                }
            }
        }
    }
}

/// Whether the change is one that neither a flip nor a field of half the width makes.
fn is_news(field: Field, old: u64, new: u64) -> bool {
    let changed = (old ^ new) & (u64::MAX >> (64 - 8 * field.width));
    match field.width {
        1 => changed != 0 && ![1, 3, 15, 255].contains(&(changed >> changed.trailing_zeros())),
        width => changed >> (4 * width) != 0,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_sweeps_make_every_flip_step_and_boundary_in_either_byte_order() {
        let mut dice = Dice::new(3);
        for _ in 0..200 {
            let input = [(); 4].map(|()| dice.pick(&[0, 3, 0x41, 0xf0, 0xff, 0xff]));
            let mut made = BTreeSet::from([input.to_vec()]);
            for at in 0..4 {
                for sweep in [Sweep::Flip, Sweep::Arith, Sweep::Interest] {
                    sweep.edits(&input[at..], &Tokens::default(), &mut dice, |gone, new| {
                        made.insert([&input[..at], new, &input[at + gone..]].concat());
                    });
                }
            }
            let (little, big) = (i32::from_le_bytes(input), i32::from_be_bytes(input));
            let flips =
                (0..29).flat_map(|shift| [1, 3, 15].map(|bits| (little ^ bits << shift).to_le_bytes()));
            let steps = (-35..=35).flat_map(|step| {
                [little.wrapping_add(step).to_le_bytes(), big.wrapping_add(step).to_be_bytes()]
            });
            for expected in flips.chain(steps).chain([i32::MAX.to_le_bytes(), i32::MIN.to_be_bytes()]) {
                assert!(made.contains(&expected[..]), "{input:x?} to {expected:x?}");
            }
        }
    }
}
