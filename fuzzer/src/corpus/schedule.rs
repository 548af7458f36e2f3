//! Which entry is fuzzed next, and for how long.
//!
//! Turns are measured in time, not in runs. An entry that overspends, say on a mutant that hangs, carries the
//! debt and sits out turns until it is paid.
//!
//! No entry's edges are kept, and no weight is touched when coverage grows. Weights only fall, so a stale one is too
//! high. A turn opens with a run of the entry, which gives its true weight, and goes ahead with the odds of the true
//! to the stale one. The outcome is that of a draw on current weights.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use collafl_tables::Survey;
use forksrv::Hit;

use super::lottery::Lottery;
use super::policy::{Policy, Scales};
use super::rarity::Rarity;
use super::{Corpus, Cost, Favourites};
use crate::dice::Dice;

/// An ordinary turn lasts as long as this many runs of a typical entry.
const RUNS_PER_TURN: f64 = 384.0;
/// Bounds the harm when the fuzzer itself was stopped in the middle of a run.
const MAX_DEBT_IN_TURNS: Cost = 256;
/// In a queue this small no entry is skipped.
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
    runs: u64,
}

/// Serves new favourites first, and otherwise follows the policy.
#[derive(Default)]
pub struct Schedule {
    /// By entry index.
    accounts: Vec<Account>,
    scales: Scales,
    /// Each entry's weight when it last ran, plus one so that none is left out.
    lottery: Lottery,
    rarity: Rarity,
    /// Of the entry whose turn it is.
    slots: Vec<u32>,
    fuzzed: usize,
    /// Favourites that have had no turn, by weight and then by age, and how many of their list have been looked at.
    new_favourites: BinaryHeap<(u64, Reverse<usize>)>,
    favourites_seen: usize,
    next_in_cycle: usize,
    entries_at_cycle_start: usize,
    pub cycles: u64,
    pub cycles_without_finds: u64,
}

impl Schedule {
    pub fn new(policy: Policy) -> Self {
        Self { scales: Scales::new(policy), ..Self::default() }
    }

    /// Whether an entry has taken the edge.
    pub fn is_taken(&self, slot: u32) -> bool {
        self.scales.is_taken(slot)
    }

    /// Takes in the next entry, with the surveys of the edges that it is the first to take.
    pub fn add(&mut self, hits: &[Hit], surveys: &[(u32, Survey)]) {
        surveys.iter().for_each(|(slot, survey)| self.scales.take(*slot, survey));
        self.lottery.set(self.accounts.len(), self.scales.weigh(hits) + 1);
        self.accounts.push(Account::default());
    }

    /// The next turn, for [`Self::open`] to confirm. The corpus must not be empty.
    pub fn next(&mut self, corpus: &Corpus, favourites: &mut Favourites, runs: u64, dice: &mut Dice) -> Turn {
        if favourites.cull_if_due(runs) {
            self.new_favourites.clear();
            self.favourites_seen = 0;
        }
        loop {
            let index = self.new_favourite(favourites).unwrap_or_else(|| self.choose(favourites, dice));
            let allowance = allowance(corpus, index);
            let account = &mut self.accounts[index];
            let debt = account.debt.min(allowance.saturating_mul(MAX_DEBT_IN_TURNS));
            account.debt = debt.saturating_sub(allowance);
            if debt < allowance {
                let is_first = !account.fuzzed;
                self.note_fuzzed(index);
                return Turn { index, budget: allowance - debt, is_first };
            }
        }
    }

    /// Sets the turn's budget from the hits of a run of its entry, if there are any, and says whether it goes ahead.
    pub fn open(&mut self, turn: &mut Turn, hits: &[Hit], dice: &mut Dice) -> bool {
        self.slots.clear();
        if hits.is_empty() {
            return true;
        }
        let (stale, weight) = (self.lottery.weight(turn.index), self.scales.weigh(hits) + 1);
        self.lottery.set(turn.index, weight);
        if !turn.is_first && dice.below(stale as usize) as u64 >= weight {
            return false;
        }
        self.slots.extend(hits.iter().map(|hit| hit.slot));
        let factor = self.rarity.factor(&self.slots, self.accounts[turn.index].runs);
        turn.budget = (turn.budget as f64 * factor) as Cost;
        true
    }

    /// Charges an entry and its edges for a turn as long as so many typical `runs`, and the entry for its excess.
    pub fn close(&mut self, index: usize, runs: u64, overspent: Cost) {
        self.rarity.charge(&self.slots, runs);
        self.accounts[index].runs += runs;
        self.accounts[index].debt += overspent;
    }

    /// The entry has had a turn, here or with another worker.
    pub fn note_fuzzed(&mut self, index: usize) {
        self.fuzzed += usize::from(!std::mem::replace(&mut self.accounts[index].fuzzed, true));
    }

    /// How many entries have had a turn.
    pub fn fuzzed(&self) -> usize {
        self.fuzzed
    }

    /// How many favourites wait for their first turn.
    pub fn pending_favourites(&self, favourites: &Favourites) -> usize {
        favourites.list().iter().filter(|&&index| !self.accounts[index].fuzzed).count()
    }

    fn new_favourite(&mut self, favourites: &Favourites) -> Option<usize> {
        for &index in
            favourites.list()[self.favourites_seen..].iter().filter(|&&it| !self.accounts[it].fuzzed)
        {
            self.new_favourites.push((self.lottery.weight(index), Reverse(index)));
        }
        self.favourites_seen = favourites.list().len();
        let by_rank = std::iter::from_fn(|| self.new_favourites.pop());
        by_rank.map(|(_, Reverse(index))| index).find(|&index| !self.accounts[index].fuzzed)
    }

    /// A cycle has as many choices as the queue has entries. Most that fall on no favourite are skipped.
    fn choose(&mut self, favourites: &Favourites, dice: &mut Dice) -> usize {
        let entries = self.accounts.len();
        let takes_all = entries <= SMALL_QUEUE || favourites.list().is_empty();
        loop {
            if self.next_in_cycle == entries {
                self.next_in_cycle = 0;
                self.cycles += 1;
                let fruitless = std::mem::replace(&mut self.entries_at_cycle_start, entries) == entries;
                self.cycles_without_finds = if fruitless { self.cycles_without_finds + 1 } else { 0 };
            }
            let index = if self.scales.policy() == Policy::Afl {
                self.next_in_cycle
            } else {
                self.lottery.draw(dice)
            };
            self.next_in_cycle += 1;
            let odds = if self.accounts[index].fuzzed { 20 } else { 4 };
            if takes_all || favourites.contains(index) || dice.one_in(odds) {
                return index;
            }
        }
    }
}

/// The length of a turn before rarity counts. A cheap entry gets more time, on top of fitting more runs into it.
fn allowance(corpus: &Corpus, index: usize) -> Cost {
    let typical = corpus.typical_cost();
    let pace = (typical / corpus.entries()[index].cost as f64).sqrt().clamp(0.25, 1.5);
    (RUNS_PER_TURN * typical * pace) as Cost
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::corpus::Entry;
    use crate::corpus::policy::tests::survey;

    struct Queue {
        corpus: Corpus,
        favourites: Favourites,
        schedule: Schedule,
        hits: Vec<Vec<Hit>>,
        dice: Dice,
    }

    impl Queue {
        fn new(policy: Policy) -> Self {
            let (corpus, favourites, hits) = Default::default();
            Self { corpus, favourites, schedule: Schedule::new(policy), hits, dice: Dice::new(8) }
        }

        fn add(&mut self, slots: &[u32]) {
            let index = self.corpus.add(Entry { cost: 1000, depth: 1, ..Entry::default() }, b"x");
            self.favourites.nominate(index, 1000, 1, slots.into());
            let new = slots.iter().filter(|&&slot| !self.schedule.is_taken(slot));
            let surveys: Vec<_> = new.map(|&slot| (slot, survey(slot))).collect();
            self.hits.push(slots.iter().map(|&slot| Hit { slot, count: 1 }).collect());
            self.schedule.add(&self.hits[index], &surveys);
        }

        fn take_turn(&mut self, overspent: impl Fn(usize) -> Cost) -> Turn {
            loop {
                let mut turn = self.schedule.next(&self.corpus, &mut self.favourites, 0, &mut self.dice);
                let hits = &self.hits[turn.index];
                if self.schedule.open(&mut turn, hits, &mut self.dice) {
                    self.schedule.close(turn.index, turn.budget / 1000, overspent(turn.index));
                    return turn;
                }
            }
        }
    }

    #[test]
    fn a_new_favourite_goes_first_however_long_the_queue_and_gets_a_long_turn() {
        let mut queue = Queue::new(Policy::Br);
        (0..100_000).for_each(|_| queue.add(&[0]));
        assert_eq!(queue.take_turn(|_| 0).index, 0);
        let usual = (0..1000).map(|_| queue.take_turn(|_| 0).budget).sum::<Cost>() / 1000;
        queue.add(&[0, 4, 8, 12, 16, 20]);
        assert_eq!(queue.schedule.pending_favourites(&queue.favourites), 1);
        let turn = queue.take_turn(|_| 0);
        assert!(turn.index == 100_000 && turn.budget > 4 * usual, "{} {usual}", turn.budget);
    }

    #[test]
    fn turns_follow_the_weights_that_entries_have_now() {
        for (policy, expected) in [(Policy::Br, [1, 7, 1]), (Policy::Afl, [3, 3, 3])] {
            let mut queue = Queue::new(policy);
            queue.add(&[0, 4, 8]);
            queue.add(&[12, 16]);
            // This leaves the first entry no untaken edge.
            queue.add(&[1, 2, 3, 5, 6, 7, 9, 10, 11]);
            let mut turns = [0; 3];
            (0..9000).for_each(|_| turns[queue.take_turn(|_| 0).index] += 1);
            assert_eq!(turns.map(|turns| (turns + 500) / 1000), expected);
        }
    }

    #[test]
    fn an_entry_that_overspends_sits_out_turns() {
        let mut queue = Queue::new(Policy::Afl);
        (0..2).for_each(|slot| queue.add(&[slot]));
        let debt = 50 * allowance(&queue.corpus, 0);
        let turns =
            (0..5100).filter(|_| queue.take_turn(|index| if index == 0 { debt } else { 0 }).index == 0);
        assert!((95..=105).contains(&turns.count()));
    }
}
