//! The random stages: which one makes the next batch, and how.

use super::Campaign;
use super::stages::Candidates;
use crate::corpus::Turn;
use crate::mutate::{Havoc, splice};
use crate::output::Origin;
use crate::runner::Runner;
use crate::stage::Stage;

/// Mutants with one partner.
const LITTER: usize = 32;

/// The inputs that mutants are made from.
#[derive(Default)]
pub(super) struct Stock {
    pub parent: Vec<u8>,
    /// Another entry's input, drawn afresh for each litter.
    partner: Vec<u8>,
    joined: Vec<u8>,
}

impl<R: Runner> Campaign<'_, R> {
    /// The stage that makes the next batch. Havoc takes the time that the others have not earned.
    pub(super) fn choose_breeder(&mut self, turn: &Turn) -> Stage {
        if !turn.is_first && self.dice.one_in(2) && self.pays(Stage::Splice) {
            Stage::Splice
        } else {
            Stage::Havoc
        }
    }

    /// Makes a batch of at most `wanted` mutants of the entry `index`, in the way of the current stage.
    pub(super) fn breed(&mut self, index: usize, wanted: usize, stock: &mut Stock, mutants: &mut Candidates) {
        let id = self.corpus.entries()[index].id;
        let Stock { parent, partner, joined } = stock;
        let has_room = |mutants: &Candidates| mutants.len() < wanted && !mutants.is_full();
        while has_room(mutants) {
            let partner_index = self.dice.below(self.corpus.entries().len());
            let partner_id = self.corpus.entries()[partner_index].id;
            if self.corpus.load(partner_index, partner).is_err() {
                partner.clone_from(parent);
            }
            let is_splice = self.stage == Stage::Splice && splice(&mut self.dice, parent, partner, joined);
            let base = if is_splice { &*joined } else { &*parent };
            let lengths = self.length_limit.around(base.len());
            let mut havoc = Havoc { dice: &mut self.dice, donor: partner, tokens: &self.tokens, lengths };
            let end_of_litter = mutants.len() + LITTER;
            while mutants.len() < end_of_litter && has_room(mutants) {
                mutants.add(|mutant| {
                    let edits = havoc.mutate(base, mutant);
                    if is_splice {
                        Origin::Splice { parent: id, partner: partner_id, edits }
                    } else {
                        Origin::Havoc { parent: id, edits }
                    }
                });
            }
        }
    }
}
