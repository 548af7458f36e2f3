//! The random stages for a daemon, whose inputs are conversations.

use super::Campaign;
use super::breed::{LITTER, Stock};
use super::stages::Candidates;
use crate::mutate::{Havoc, Lengths, Script};
use crate::output::Origin;
use crate::runner::Runner;
use crate::stage::Stage;

impl<R: Runner> Campaign<'_, R> {
    /// Adds a litter of at most `wanted` mutants. Havoc edits one message. The stages that move whole messages
    /// leave every other mutant at that, and give the rest to havoc in the message that they have moved.
    pub(super) fn breed_conversations(
        &mut self,
        index: usize,
        wanted: usize,
        stock: &mut Stock,
        mutants: &mut Candidates,
    ) {
        let partner_id = self.draw_partner(index, stock);
        let entry = &self.corpus.entries()[index];
        let Stock { parent, partner, joined: edited, recipes } = stock;
        let mut script = Script::new(parent, partner, self.length_limit.messages());
        let (dice, stage) = (&mut self.dice, self.stage);
        for _ in 0..wanted.min(LITTER) {
            if mutants.is_full() {
                return;
            }
            script.reset();
            let last_change = entry.changed.and_then(|ends| script.locate(dice.pick(&ends)));
            let chosen = match (stage, last_change) {
                (Stage::Splice, _) => script.splice(dice),
                (Stage::Messages, _) => {
                    (0..dice.pick(&[0, 0, 1, 3])).for_each(|_| _ = script.rearrange(dice));
                    script.rearrange(dice)
                }
                (_, Some(message)) if dice.one_in(2) => message,
                _ => script.pick(dice),
            };
            let recipe = (stage == Stage::Havoc || dice.one_in(2)).then(|| {
                let (message, donor) = (script.message(chosen), script.donor(dice));
                let lengths = Lengths { min: 1, ..self.length_limit.around(message.len()) };
                let tactics = self.playbook.for_input(parent);
                let recipe =
                    Havoc::new(dice, tactics, &self.search.tokens, donor, lengths).mutate(message, edited);
                self.search.mutators.join_havoc(dice, recipe.edits(), lengths, edited);
                recipe
            });
            recipes.push(recipe);
            mutants.add(|mutant| {
                script.write(recipe.map(|_| (chosen, &edited[..])), mutant);
                self.settings.lengths.enforce(mutant);
                let (parent, edits) = (entry.id, recipe.map_or(0, |recipe| recipe.edits()));
                match stage {
                    Stage::Havoc => Origin::Havoc { parent, edits },
                    Stage::Splice => Origin::Splice { parent, partner: partner_id, edits },
                    _ => Origin::Stage { stage, parent },
                }
            });
        }
    }
}
