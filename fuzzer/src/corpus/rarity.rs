//! The power schedule's measure: how little the edges of an entry have been fuzzed.

use crate::coverage::cell;

/// An edge counts as having had this many runs from the start.
const HEAD_START: u64 = 512;
/// What is typical is judged over about this many turns.
const MEMORY: f64 = 128.0;
/// The least and the greatest factor on a turn's length.
const BOUNDS: (f64, f64) = (0.25, 8.0);

/// For each edge, the time that has gone to entries that take it, in typical runs.
#[derive(Default)]
pub struct Rarity {
    runs_by_slot: Vec<u64>,
    typical_log: f64,
    turns: f64,
}

impl Rarity {
    /// The factor on the turn of an entry that takes these edges, and has itself had `own_runs`.
    pub fn factor(&mut self, slots: &[u32], own_runs: u64) -> f64 {
        // Whole numbers, so that the order of the slots makes no difference.
        let need = |runs: u64| (1e12 / (runs + HEAD_START) as i64 as f32) as i64 + 1;
        let of_edge = |&slot: &u32| need(self.runs_by_slot.get(slot as usize).copied().unwrap_or(0));
        let log = ((slots.iter().map(of_edge).sum::<i64>() + need(own_runs)) as f64).ln();
        self.turns = MEMORY.min(self.turns + 1.0);
        self.typical_log += (log - self.typical_log) / self.turns;
        (log - self.typical_log).exp().clamp(BOUNDS.0, BOUNDS.1)
    }

    pub fn charge(&mut self, slots: &[u32], runs: u64) {
        slots.iter().for_each(|&slot| *cell(&mut self.runs_by_slot, slot, 0) += runs);
    }
}
