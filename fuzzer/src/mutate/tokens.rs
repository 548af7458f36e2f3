//! Byte strings that are likely to mean something to the target.

use std::collections::BTreeSet;

use crate::dice::Dice;

/// The longest token, as in AFL++.
pub const MAX_TOKEN_LEN: usize = 128;
/// How many tokens are kept from each source but the user. After that, a new one takes the oldest one's place.
const CAPACITY: usize = 4096;

/// Where a token comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenSource {
    Dictionary,
    /// An operand of a comparison that the target has made.
    Compared,
    /// A constant of code that has been reached.
    Code,
}

#[derive(Default)]
struct Pool {
    tokens: Vec<Box<[u8]>>,
    known: BTreeSet<Box<[u8]>>,
    oldest: usize,
}

/// The campaign's tokens.
#[derive(Default)]
pub struct Tokens {
    pools: [Pool; 3],
}

impl Tokens {
    /// Adds a token, unless it is known, empty or too long, and says if it did. A known one costs no allocation.
    pub fn add(&mut self, source: TokenSource, token: &[u8]) -> bool {
        let pool = &mut self.pools[source as usize];
        if !(1..=MAX_TOKEN_LEN).contains(&token.len()) || pool.known.contains(token) {
            return false;
        }
        pool.known.insert(token.into());
        if pool.tokens.len() < CAPACITY || source == TokenSource::Dictionary {
            pool.tokens.push(token.into());
        } else {
            pool.known.remove(&std::mem::replace(&mut pool.tokens[pool.oldest], token.into()));
            pool.oldest = (pool.oldest + 1) % CAPACITY;
        }
        true
    }

    pub fn of(&self, source: TokenSource) -> &[Box<[u8]>] {
        &self.pools[source as usize].tokens
    }

    pub fn pick(&self, source: TokenSource, dice: &mut Dice) -> Option<&[u8]> {
        let tokens = self.of(source);
        tokens.get(dice.below(tokens.len())).map(|token| &**token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_one_source_neither_grows_the_store_nor_drowns_another() {
        let (mut tokens, mut dice) = (Tokens::default(), Dice::new(1));
        assert_eq!(tokens.pick(TokenSource::Dictionary, &mut dice), None);
        (0..2).for_each(|_| _ = tokens.add(TokenSource::Dictionary, b"mine"));
        (0..100_000u64).for_each(|number| _ = tokens.add(TokenSource::Compared, &number.to_le_bytes()));
        assert_eq!(tokens.of(TokenSource::Dictionary).len(), 1);
        assert_eq!(tokens.of(TokenSource::Compared).len(), CAPACITY);
        assert!(tokens.of(TokenSource::Compared).contains(&99_999u64.to_le_bytes().into()));
        assert_eq!(tokens.pick(TokenSource::Dictionary, &mut dice), Some(&b"mine"[..]));
    }
}
