//! Which entry is fuzzed next, and for how long.
//!
//! Turns are measured in time, not in runs. An entry that overspends, say on a mutant that hangs, carries the
//! debt and sits out turns until it is paid.

use super::{Corpus, Cost, Favourites};
use crate::dice::Dice;

/// An ordinary turn lasts as long as this many runs of a typical entry.
const RUNS_PER_TURN: f64 = 256.0;
/// Bounds the harm when the fuzzer itself was stopped in the middle of a run.
const MAX_DEBT_IN_TURNS: Cost = 256;
/// A queue this small is walked with no skipping.
const SMALL_QUEUE: usize = 10;

/// One entry's go.
pub struct Turn {
    pub index: usize,
    pub budget: Cost,
    pub is_first: bool,
}

#[derive(Clone, Copy, Default)]
struct Account {
    fuzzed: bool,
    debt: Cost,
}

/// Serves new favourites first, and otherwise walks the queue in cycles.
#[derive(Default)]
pub struct Schedule {
    /// By entry index.
    accounts: Vec<Account>,
    fuzzed: usize,
    /// The favourites before this position in their list have all been fuzzed.
    next_favourite: usize,
    next_in_cycle: usize,
    entries_at_cycle_start: usize,
    pub cycles: u64,
    pub cycles_without_finds: u64,
}

impl Schedule {
    /// The next turn. The corpus must not be empty.
    pub fn next(&mut self, corpus: &Corpus, favourites: &mut Favourites, runs: u64, dice: &mut Dice) -> Turn {
        self.accounts.resize(corpus.entries().len(), Account::default());
        if favourites.cull_if_due(runs) {
            self.next_favourite = 0;
        }
        loop {
            let index = self.new_favourite(favourites).unwrap_or_else(|| self.walk(favourites, dice));
            let allowance = allowance(corpus, index);
            let account = &mut self.accounts[index];
            let debt = account.debt.min(allowance.saturating_mul(MAX_DEBT_IN_TURNS));
            account.debt = debt.saturating_sub(allowance);
            if debt < allowance {
                let is_first = !std::mem::replace(&mut account.fuzzed, true);
                self.fuzzed += usize::from(is_first);
                return Turn { index, budget: allowance - debt, is_first };
            }
        }
    }

    /// Charges an entry for what its turn took beyond the budget.
    pub fn charge(&mut self, index: usize, overspent: Cost) {
        self.accounts[index].debt += overspent;
    }

    /// How many entries have had a turn.
    pub fn fuzzed(&self) -> usize {
        self.fuzzed
    }

    /// How many favourites wait for their first turn.
    pub fn pending_favourites(&self, favourites: &Favourites) -> usize {
        let is_fuzzed = |index: usize| self.accounts.get(index).is_some_and(|account| account.fuzzed);
        favourites.list().iter().filter(|&&index| !is_fuzzed(index)).count()
    }

    fn new_favourite(&mut self, favourites: &Favourites) -> Option<usize> {
        while let Some(&index) = favourites.list().get(self.next_favourite) {
            self.next_favourite += 1;
            if !self.accounts[index].fuzzed {
                return Some(index);
            }
        }
        None
    }

    fn walk(&mut self, favourites: &Favourites, dice: &mut Dice) -> usize {
        let entries = self.accounts.len();
        let takes_all = entries <= SMALL_QUEUE || favourites.list().is_empty();
        loop {
            if self.next_in_cycle == entries {
                self.next_in_cycle = 0;
                self.cycles += 1;
                let fruitless = std::mem::replace(&mut self.entries_at_cycle_start, entries) == entries;
                self.cycles_without_finds = if fruitless { self.cycles_without_finds + 1 } else { 0 };
            }
            let index = self.next_in_cycle;
            self.next_in_cycle += 1;
            let odds = if self.accounts[index].fuzzed { 20 } else { 4 };
            if takes_all || favourites.contains(index) || dice.one_in(odds) {
                return index;
            }
        }
    }
}

/// AFL's energy as a length of time. A fast entry fits in more runs, so only a very slow one is marked down.
fn allowance(corpus: &Corpus, index: usize) -> Cost {
    let entry = &corpus.entries()[index];
    let reach = ((entry.edges as f64 + 1.0) / (corpus.mean_edges() + 1.0)).clamp(0.25, 3.0);
    let pace = (4.0 * corpus.typical_cost() / entry.cost as f64).clamp(0.25, 1.0);
    let descent = match entry.depth {
        0..=3 => 1.0,
        4..=7 => 2.0,
        8..=13 => 3.0,
        14..=25 => 4.0,
        _ => 5.0,
    };
    (RUNS_PER_TURN * corpus.typical_cost() * reach * pace * descent) as Cost
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::corpus::Entry;

    fn add(corpus: &mut Corpus, favourites: &mut Favourites, slot: u32) {
        let index = corpus.add(Entry { cost: 1000, edges: 1, depth: 1, ..Entry::default() }, b"x");
        favourites.nominate(index, 1000, 1, [slot].into());
    }

    #[test]
    fn a_new_favourite_goes_first_however_long_the_queue() {
        let (mut corpus, mut favourites, mut schedule) = <(Corpus, Favourites, Schedule)>::default();
        let mut dice = Dice::new(8);
        (0..100_000).for_each(|_| add(&mut corpus, &mut favourites, 0));
        assert_eq!(schedule.next(&corpus, &mut favourites, 0, &mut dice).index, 0);
        add(&mut corpus, &mut favourites, 1);
        assert_eq!(schedule.pending_favourites(&favourites), 1);
        assert_eq!(schedule.next(&corpus, &mut favourites, 0, &mut dice).index, 100_000);
    }

    #[test]
    fn an_entry_that_overspends_gets_no_more_time_than_another() {
        let (mut corpus, mut favourites, mut schedule) = <(Corpus, Favourites, Schedule)>::default();
        let mut dice = Dice::new(9);
        (0..2).for_each(|slot| add(&mut corpus, &mut favourites, slot));
        let mut spent = [0; 2];
        for _ in 0..2000 {
            let turn = schedule.next(&corpus, &mut favourites, 0, &mut dice);
            let overspent = if turn.index == 0 { 20_000_000 } else { 0 };
            schedule.charge(turn.index, overspent);
            spent[turn.index] += turn.budget + overspent;
        }
        assert!(spent[0].abs_diff(spent[1]) < spent[1] / 10, "{spent:?}");
    }
}
