//! One entry's turn: trimming, then havoc and splice until its time is spent.

use std::time::Duration;

use anyhow::Result;

use super::Campaign;
use crate::corpus::Turn;
use crate::mutate::{Havoc, splice};
use crate::output::Origin;
use crate::runner::Runner;

/// Runs with one partner.
const BATCH: usize = 32;
/// After an entry's first turn, one batch in this many is a splice.
const SPLICE_ODDS: usize = 4;
/// Each find renews the turn's budget, up to this many times.
const MAX_RENEWALS: usize = 8;
/// While slow mutants are a burden, a mutant gets this many times its parent's time, but at least the floor.
const SHORT_LIMIT_FACTOR: u64 = 20;
const SHORT_LIMIT_FLOOR: Duration = Duration::from_millis(1);

/// Reused from turn to turn, so that a run allocates nothing.
#[derive(Default)]
pub(super) struct Buffers {
    parent: Vec<u8>,
    partner: Vec<u8>,
    joined: Vec<u8>,
    mutant: Vec<u8>,
}

impl<R: Runner> Campaign<'_, R> {
    pub(super) fn take_turn(&mut self, turn: &Turn, buffers: &mut Buffers) -> Result<()> {
        let Buffers { parent, partner, joined, mutant } = buffers;
        // The user may prune the queue of a running campaign.
        if self.corpus.load(turn.index, parent).is_err() {
            return Ok(());
        }
        if !self.corpus.entries()[turn.index].trimmed && self.ledger.may_trim() {
            self.trim(turn.index, parent)?;
        }
        let entry = &self.corpus.entries()[turn.index];
        let (id, depth) = (entry.id, entry.depth + 1);
        let short_limit =
            Duration::from_nanos(entry.cost * SHORT_LIMIT_FACTOR).max(SHORT_LIMIT_FLOOR).min(self.time_limit);
        self.reporter.current_id = id;
        self.length_limit.update(self.history.runs, self.runs_at_last_find);

        let (mut spent, mut renewals) = (0, 0);
        loop {
            let partner_index = self.dice.below(self.corpus.entries().len());
            let partner_id = self.corpus.entries()[partner_index].id;
            if self.corpus.load(partner_index, partner).is_err() {
                partner.clone_from(parent);
            }
            let is_splice = !turn.is_first
                && self.dice.one_in(SPLICE_ODDS)
                && splice(&mut self.dice, parent, partner, joined);
            let base = if is_splice { &*joined } else { &*parent };
            let lengths = self.length_limit.around(base.len());

            for _ in 0..BATCH {
                if spent >= turn.budget || self.should_stop() {
                    self.schedule.charge(turn.index, spent.saturating_sub(turn.budget));
                    return Ok(());
                }
                let edits = Havoc { dice: &mut self.dice, donor: partner, lengths }.mutate(base, mutant);
                let origin = if is_splice {
                    Origin::Splice { parent: id, partner: partner_id, edits }
                } else {
                    Origin::Havoc { parent: id, edits }
                };
                let is_impatient = self.ledger.slow_mutants_are_a_burden() && !self.settings.repeatable;
                let run = self.execute(mutant, if is_impatient { short_limit } else { self.time_limit })?;
                if u128::from(run.time) >= short_limit.as_nanos() {
                    self.ledger.slow_mutants += run.cost;
                }
                spent += run.cost;
                if self.judge(mutant, run, origin, depth)? && renewals < MAX_RENEWALS {
                    (spent, renewals) = (0, renewals + 1);
                }
            }
        }
    }
}
