//! Edits a conversation by whole messages, and picks the one that havoc works on.

use forksrv::conversation::{SEPARATOR, messages};

use crate::dice::Dice;

/// The messages of the next mutant. They are borrowed, so an edit moves no bytes.
pub struct Script<'a> {
    parent: Vec<&'a [u8]>,
    partner: Vec<&'a [u8]>,
    /// Never empty.
    order: Vec<&'a [u8]>,
    /// A mutant has at most this many, unless its parent has more.
    limit: usize,
}

impl<'a> Script<'a> {
    pub fn new(parent: &'a [u8], partner: &'a [u8], limit: usize) -> Self {
        let parent: Vec<_> = messages(parent).collect();
        Self { order: parent.clone(), parent, partner: messages(partner).collect(), limit }
    }

    /// Goes back to the parent's messages.
    pub fn reset(&mut self) {
        self.order.clone_from(&self.parent);
    }

    pub fn message(&self, index: usize) -> &'a [u8] {
        self.order[index]
    }

    /// Any message. The last comes more often, since it meets the daemon in its deepest state.
    pub fn pick(&self, dice: &mut Dice) -> usize {
        if dice.one_in(4) { self.order.len() - 1 } else { dice.below(self.order.len()) }
    }

    /// The message that holds the parent's byte `offset`.
    pub fn locate(&self, mut offset: usize) -> Option<usize> {
        self.parent.iter().position(|message| {
            let within = offset;
            offset = offset.saturating_sub(message.len() + SEPARATOR.len());
            within < message.len()
        })
    }

    /// One of the partner's messages to take bytes from. It is never empty.
    pub fn donor(&self, dice: &mut Dice) -> &'a [u8] {
        Some(dice.pick(&self.partner)).filter(|message| !message.is_empty()).unwrap_or(&[0])
    }

    /// Inserts, repeats, drops, moves, replaces or splits a message. Gives the place where it did.
    pub fn rearrange(&mut self, dice: &mut Dice) -> usize {
        let (len, chosen) = (self.order.len(), self.pick(dice));
        let room = self.most().saturating_sub(len);
        let gap = if dice.one_in(2) { len } else { dice.below(len + 1) };
        let message = self.order[chosen];
        match dice.below(8) {
            0 | 1 if room > 0 => self.order.insert(gap, dice.pick(&self.partner)),
            2 if room > 0 => self.order.insert(gap, message),
            3 if room > 0 => {
                let longest = if dice.one_in(8) { room } else { 1 };
                self.order.splice(chosen..chosen, std::iter::repeat_n(message, dice.between(1, longest)));
                return chosen + 1;
            }
            4 if room > 0 && message.len() > 1 => {
                let (head, tail) = message.split_at(dice.between(1, message.len() - 1));
                self.order.splice(chosen..=chosen, [head, tail]);
                return chosen + 1;
            }
            5 if len > 1 => drop(self.order.remove(chosen)),
            6 if len > 1 => {
                let to = (chosen + dice.between(1, len - 1)) % len;
                self.order.remove(chosen);
                self.order.insert(to, message);
                return to;
            }
            _ => {
                self.order[chosen] = dice.pick(&self.partner);
                return chosen;
            }
        }
        gap.min(self.order.len() - 1)
    }

    /// Keeps the first messages, and goes on with the partner's last. Gives the first of those.
    pub fn splice(&mut self, dice: &mut Dice) -> usize {
        let kept = dice.between(1, self.order.len().min(self.most() - 1));
        let tail = &self.partner[dice.below(self.partner.len())..];
        let room = self.most() - kept;
        self.order.truncate(kept);
        self.order.extend(tail.iter().take(room));
        kept
    }

    /// Writes the conversation to `mutant`, with `edited` in place of the message of that index.
    pub fn write(&self, edited: Option<(usize, &[u8])>, mutant: &mut Vec<u8>) {
        mutant.clear();
        for (index, &message) in self.order.iter().enumerate() {
            if index > 0 {
                mutant.extend_from_slice(&SEPARATOR);
            }
            mutant
                .extend_from_slice(edited.filter(|&(at, _)| at == index).map_or(message, |(_, bytes)| bytes));
        }
    }

    fn most(&self) -> usize {
        self.limit.max(self.parent.len())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn joined(text: &str) -> Vec<u8> {
        text.split(' ').map(str::as_bytes).collect::<Vec<_>>().join(&SEPARATOR[..])
    }

    fn results(edit: impl Fn(&mut Script, &mut Dice) -> usize) -> BTreeSet<Vec<u8>> {
        let (parent, partner, mut dice) = (joined("a bc"), joined("X Y"), Dice::new(1));
        let mut script = Script::new(&parent, &partner, 32);
        let mut once = || {
            let mut mutant = Vec::new();
            script.reset();
            edit(&mut script, &mut dice);
            script.write(None, &mut mutant);
            mutant
        };
        (0..20_000).map(|_| once()).collect()
    }

    #[test]
    fn each_kind_of_edit_comes_up() {
        let rearranged = results(|script, dice| script.rearrange(dice));
        for expected in ["X a bc", "a bc Y", "a bc a", "a a a a bc", "a b c", "a", "bc", "bc a", "a X"] {
            assert!(rearranged.contains(&joined(expected)), "{expected}");
        }
        let spliced = results(|script, dice| script.splice(dice));
        assert_eq!(spliced, ["a X Y", "a Y", "a bc X Y", "a bc Y"].map(joined).into());
    }

    #[test]
    fn no_run_of_edits_passes_the_bound_or_names_a_missing_message() {
        let (parent, partner, mut dice) = (joined("a"), joined(&"long ".repeat(50)), Dice::new(2));
        let (mut script, mut most) = (Script::new(&parent, &partner, 32), 0);
        for _ in 0..20_000 {
            let place = if dice.one_in(50) { script.splice(&mut dice) } else { script.rearrange(&mut dice) };
            assert!(place < script.order.len() && !script.donor(&mut dice).is_empty());
            most = most.max(script.order.len());
        }
        assert_eq!(most, 32);
    }

    #[test]
    fn an_edit_stays_within_its_message() {
        let (parent, mut mutant) = (joined("ab cde f"), Vec::new());
        let script = Script::new(&parent, &parent, 32);
        assert_eq!([1, 2 + SEPARATOR.len() + 2, 99].map(|at| script.locate(at)), [Some(0), Some(1), None]);
        script.write(Some((1, b"new!")), &mut mutant);
        assert_eq!(mutant, joined("ab new! f"));
    }
}
