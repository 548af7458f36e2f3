//! Where the campaign's time goes, and the share that each side job may have.
//!
//! A repeatable campaign books estimates in place of measurements, so that no decision depends on the clock.

use crate::corpus::Cost;

const MILLISECOND: Cost = 1_000_000;
pub const ESTIMATED_TIMEOUT: Cost = 20 * MILLISECOND;
pub const ESTIMATED_CRASH_CHECK: Cost = 5 * MILLISECOND;
pub const ESTIMATED_HANG_CHECK: Cost = 1000 * MILLISECOND;

/// The cost of a run, judged by the branches that it took and its input's length.
pub fn estimate(branches: u64, len: usize) -> Cost {
    4000 + 4 * branches + 2 * len as Cost
}

/// This session's costs. `total` includes the others.
#[derive(Default)]
pub struct Ledger {
    pub total: Cost,
    /// Mutants that timed out, or ran far longer than their parents.
    pub slow_mutants: Cost,
    pub crash_checks: Cost,
    pub hang_checks: Cost,
}

impl Ledger {
    pub fn slow_mutants_are_a_burden(&self) -> bool {
        self.slow_mutants > self.total / 8
    }

    /// For a crash that looks like one already tried. A new one is always checked.
    pub fn may_recheck_crash(&self) -> bool {
        self.crash_checks <= self.total / 32 + 100 * MILLISECOND
    }

    /// A check takes a second or more, so even new hangs wait their turn.
    pub fn may_check_hang(&self, is_new: bool) -> bool {
        self.hang_checks <= self.total / if is_new { 20 } else { 40 }
    }
}
