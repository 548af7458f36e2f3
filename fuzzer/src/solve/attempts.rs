//! Keeps the solver's cost in proportion to its finds: what has failed, or is solved, is tried ever more rarely.

use std::hash::{Hash, Hasher};

use collafl_tables::Location;
use forksrv::Comparison;
use hashbrown::HashMap;
use twox_hash::XxHash64;

use super::goal::{self, Goal};
use crate::dice::Dice;

/// More records than this, and all are dropped.
const MAX_RECORDS: usize = 200_000;
/// A comparison that some input meets already counts as having failed this often. In another input it may still
/// lead somewhere new.
const FAILURES_IF_SOLVED: u16 = 3;
/// After this many fruitless runs, half of a site's new goals are passed over.
const SITE_PATIENCE: usize = 128;
/// After this many of a site's goals have been logged in vain, half are only tried.
const LOG_PATIENCE: usize = 8;

/// Stands for something that can be attempted. It is the same in every campaign.
pub type Key = u64;

pub fn key(what: impl Hash) -> Key {
    let mut hasher = XxHash64::with_seed(0);
    what.hash(&mut hasher);
    hasher.finish()
}

/// Whether to do again what has been `fruitless` so many times, which it then counts once more. The odds are even
/// after `patience` times, and fall fast.
pub fn try_again(fruitless: &mut usize, patience: usize, dice: &mut Dice) -> bool {
    let tries = dice.one_in(1 + (*fruitless / patience).pow(2));
    *fruitless += usize::from(tries);
    tries
}

#[derive(Default)]
struct Record {
    /// Attempts since the last find.
    failures: u16,
    /// Occasions still to be passed over.
    pause: u32,
}

#[derive(Default)]
pub struct Attempts {
    records: HashMap<Key, Record>,
    /// Runs for each site since its last find.
    waste: HashMap<Location, usize>,
    /// How often each site's candidates have been logged since that last led to a find.
    idle_logs: HashMap<Location, usize>,
}

impl Attempts {
    /// Counts an occasion, and tells whether to take it.
    pub fn is_due(&mut self, key: Key) -> bool {
        let Some(record) = self.records.get_mut(&key).filter(|record| record.pause > 0) else { return true };
        record.pause -= 1;
        false
    }

    /// It counts as a failure until a find says otherwise. So n occasions make about the cube root of 3n attempts.
    pub fn note_attempt(&mut self, key: Key) {
        let record = self.record(key);
        record.pause = u32::from(record.failures).pow(2);
        record.failures = record.failures.saturating_add(1);
    }

    /// Counts an occasion and, if it is due, the attempt.
    pub fn take_if_due(&mut self, key: Key) -> bool {
        let is_due = self.is_due(key);
        if is_due {
            self.note_attempt(key);
        }
        is_due
    }

    pub fn note_solved(&mut self, log: &[Comparison]) {
        let held = log.iter().filter(|comparison| goal::holds(comparison));
        for goal in held.map(|comparison| Goal { comparison, side: goal::Side::Left }).filter(Goal::is_fixed)
        {
            let record = self.record(goal.key());
            if record.failures < FAILURES_IF_SOLVED {
                *record = Record { failures: FAILURES_IF_SOLVED, pause: FAILURES_IF_SOLVED.into() };
            }
        }
    }

    pub fn note_success(&mut self, key: Key) {
        self.records.remove(&key);
    }

    pub fn note_run(&mut self, site: Location) {
        *self.waste.entry(site).or_default() += 1;
    }

    pub fn note_find(&mut self, goal: Key, site: Location) {
        self.note_success(goal);
        self.waste.remove(&site);
    }

    pub fn waste(&self, site: Location) -> usize {
        self.waste.get(&site).copied().unwrap_or(0)
    }

    /// For a site that compares two variables, and so never runs out of new goals.
    pub fn site_deserves_more(&self, site: Location, dice: &mut Dice) -> bool {
        try_again(&mut self.waste(site), SITE_PATIENCE, dice)
    }

    /// Whether to log a goal's candidates, which takes several times as long as trying them.
    pub fn site_deserves_logs(&mut self, site: Location, dice: &mut Dice) -> bool {
        try_again(self.idle_logs.entry(site).or_default(), LOG_PATIENCE, dice)
    }

    /// A find has come of what a log showed.
    pub fn note_useful_log(&mut self, site: Location) {
        self.idle_logs.remove(&site);
    }

    fn record(&mut self, key: Key) -> &mut Record {
        if self.records.len() > MAX_RECORDS {
            self.records.clear();
        }
        self.records.entry(key).or_default()
    }
}
