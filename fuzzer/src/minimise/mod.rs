//! Makes an input as short and as plain as it can be while it still does the same thing.
//!
//! [`minimise`] takes any judge of "the same". [`minimise_with_proof`] is for a dear judge, such as a native
//! run, that a cheap one can stand in for. [`cover`] minimises a whole corpus.

pub mod cover;
mod passes;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use anyhow::Result;
pub use passes::minimise;

/// What a judge says of a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Same,
    Different,
    /// Time is up, so the best so far is the result.
    Stop,
}

impl From<bool> for Verdict {
    fn from(is_same: bool) -> Self {
        if is_same { Self::Same } else { Self::Different }
    }
}

/// What a cheap judge says of a candidate.
#[derive(Clone, Copy)]
pub enum Guess {
    /// It may be the same. Candidates with equal signatures, such as a hash of the edges, are likely to be alike.
    Maybe {
        signature: u64,
    },
    Different,
    Stop,
}

/// How much a [`Guess::Maybe`] is believed.
#[derive(Clone, Copy)]
enum Trust {
    Always,
    /// After one proof for each signature.
    BySignature,
    Never,
}

/// The smallest form of `input` that `prove` accepts, or else `input`.
///
/// Guesses are believed at first and only the result is proved, so one proof is usual. If it fails, the work is
/// done again with less trust.
pub fn minimise_with_proof(
    input: &[u8],
    mut guess: impl FnMut(&[u8]) -> Result<Guess>,
    mut prove: impl FnMut(&[u8]) -> Result<bool>,
) -> Result<Vec<u8>> {
    for trust in [Trust::Always, Trust::BySignature, Trust::Never] {
        let mut proofs = HashMap::new();
        let result = minimise(input, |candidate| {
            Ok(match (guess(candidate)?, trust) {
                (Guess::Stop, _) => Verdict::Stop,
                (Guess::Different, _) => Verdict::Different,
                (Guess::Maybe { .. }, Trust::Always) => Verdict::Same,
                (Guess::Maybe { .. }, Trust::Never) => prove(candidate)?.into(),
                (Guess::Maybe { signature }, Trust::BySignature) => match proofs.get(&signature) {
                    Some(&verdict) => verdict,
                    None => *proofs.entry(signature).or_insert(prove(candidate)?.into()),
                },
            })
        })?;
        let is_final = match trust {
            Trust::Always => result == input || prove(&result)?,
            // One refusal may have stood for good candidates too.
            Trust::BySignature => result != input && prove(&result)?,
            Trust::Never => true,
        };
        if is_final {
            return Ok(result);
        }
    }
    unreachable!("the last round returns")
}
