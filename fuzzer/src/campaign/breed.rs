//! The random stages: which one makes the next batch, and how.

use super::Campaign;
use super::stages::Candidates;
use crate::corpus::Turn;
use crate::inputs::Form;
use crate::mutate::{Havoc, Recipe, splice};
use crate::output::Origin;
use crate::runner::Runner;
use crate::stage::Stage;

/// Mutants with one partner.
pub(super) const LITTER: usize = 32;

/// The inputs that mutants are made from.
#[derive(Default)]
pub(super) struct Stock {
    pub parent: Vec<u8>,
    /// Another entry's input, drawn afresh for each litter.
    pub partner: Vec<u8>,
    pub joined: Vec<u8>,
    /// For a batch that havoc has made, how it made each mutant.
    pub recipes: Vec<Option<Recipe>>,
}

impl<R: Runner> Campaign<'_, R> {
    /// The stage that makes the next batch. Havoc takes the time that the others have not earned.
    pub(super) fn choose_breeder(&mut self, turn: &Turn) -> Stage {
        if self.settings.form == Form::Conversation && self.dice.one_in(2) && self.pays(Stage::Messages) {
            Stage::Messages
        } else if !turn.is_first && self.dice.one_in(2) && self.pays(Stage::Splice) {
            Stage::Splice
        } else {
            Stage::Havoc
        }
    }

    /// Makes a batch of at most `wanted` mutants of the entry `index`, in the way of the current stage.
    pub(super) fn breed(&mut self, index: usize, wanted: usize, stock: &mut Stock, mutants: &mut Candidates) {
        let id = self.corpus.entries()[index].id;
        let has_room = |mutants: &Candidates| mutants.len() < wanted && !mutants.is_full();
        stock.recipes.clear();
        while has_room(mutants) {
            if self.settings.form == Form::Conversation {
                self.breed_conversations(index, wanted - mutants.len(), stock, mutants);
                continue;
            }
            let partner_id = self.draw_partner(index, stock);
            let Stock { parent, partner, joined, recipes } = stock;
            let is_splice = self.stage == Stage::Splice && splice(&mut self.dice, parent, partner, joined);
            let base = if is_splice { &*joined } else { &*parent };
            let (lengths, tactics) = (self.length_limit.around(base.len()), self.playbook.for_input(parent));
            let end_of_litter = mutants.len() + LITTER;
            while mutants.len() < end_of_litter && has_room(mutants) {
                mutants.add(|mutant| {
                    let mut havoc =
                        Havoc::new(&mut self.dice, tactics, &self.search.tokens, partner, lengths);
                    let recipe = havoc.mutate(base, mutant);
                    let edits = recipe.edits();
                    recipes.push(Some(recipe));
                    self.search.mutators.join_havoc(&mut self.dice, edits, lengths, mutant);
                    if is_splice {
                        Origin::Splice { parent: id, partner: partner_id, edits }
                    } else {
                        Origin::Havoc { parent: id, edits }
                    }
                });
            }
        }
    }

    /// Loads a random entry as the partner, and returns its id.
    pub(super) fn draw_partner(&mut self, parent: usize, stock: &mut Stock) -> u32 {
        let (entries, favourites) = (self.corpus.entries(), self.favourites.list());
        let drawn = if favourites.is_empty() || self.dice.one_in(2) {
            self.dice.below(entries.len())
        } else {
            self.dice.pick(favourites)
        };
        // Pieces of a slow input make slow mutants, so its odds fall with its cost.
        let is_affordable = self.dice.below(entries[drawn].cost as usize) as u64 <= 4 * entries[parent].cost;
        let index = if is_affordable { drawn } else { parent };
        if self.corpus.load(index, &mut stock.partner).is_err() {
            stock.partner.clone_from(&stock.parent);
        }
        self.corpus.entries()[index].id
    }

    /// Tells havoc that the mutant at this position in the batch has joined the queue.
    pub(super) fn credit(&mut self, stock: &Stock, position: usize, worth: f64) {
        if let Some(&Some(recipe)) = stock.recipes.get(position) {
            self.playbook.for_input(&stock.parent).reward(recipe, worth as f32);
        }
    }
}
