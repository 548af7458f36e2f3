//! One entry's turn: trimming, then havoc and splice until its time is spent.

use std::time::Duration;

use anyhow::Result;
use forksrv::Outcome;

use super::Campaign;
use crate::corpus::Turn;
use crate::mutate::{Havoc, splice};
use crate::output::Origin;
use crate::runner::Runner;

/// Mutants that are made before any is run, by number and by size.
const BATCH: usize = 128;
const BATCH_BYTES: usize = 256 << 10;
/// Mutants with one partner.
const LITTER: usize = 32;
/// After an entry's first turn, one litter in this many is a splice.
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
    mutants: Vec<Vec<u8>>,
    /// One for each mutant of the current batch.
    origins: Vec<Origin<'static>>,
}

impl<R: Runner> Campaign<'_, R> {
    pub(super) fn take_turn(&mut self, turn: &Turn, buffers: &mut Buffers) -> Result<()> {
        let parent = &mut buffers.parent;
        // The user may prune the queue of a running campaign.
        if self.corpus.load(turn.index, parent).is_err() {
            return Ok(());
        }
        if !self.corpus.entries()[turn.index].trimmed && self.ledger.may_trim() {
            self.trim(turn.index, parent)?;
        }
        let entry = &self.corpus.entries()[turn.index];
        let (id, depth, usual) = (entry.id, entry.depth + 1, entry.cost.max(1));
        let short_limit =
            Duration::from_nanos(entry.cost * SHORT_LIMIT_FACTOR).max(SHORT_LIMIT_FLOOR).min(self.time_limit);
        self.reporter.current_id = id;
        self.length_limit.update(self.history.runs, self.runs_at_last_find);

        let (mut spent, mut renewals) = (0, 0);
        while spent < turn.budget && !self.should_stop() {
            self.breed(turn, (turn.budget - spent).div_ceil(usual) as usize, buffers);
            let mut done = 0;
            while done < buffers.origins.len() && !self.should_stop() {
                let is_impatient = self.ledger.slow_mutants_are_a_burden() && !self.settings.repeatable;
                let limit = if is_impatient { short_limit } else { self.time_limit };
                let (runs, run) =
                    self.execute_batch(&buffers.mutants[done..buffers.origins.len()], limit, usual)?;
                done += runs;
                // Only the batch is timed, so a slow mutant shows as time that its others do not explain.
                let unexplained = run.time.saturating_sub(2 * (runs as u64 - 1) * usual);
                if u128::from(unexplained) >= short_limit.as_nanos() {
                    self.ledger.slow_mutants += unexplained;
                }
                spent += run.cost;
                if self.judge(&buffers.mutants[done - 1], run, buffers.origins[done - 1], depth)?
                    && renewals < MAX_RENEWALS
                {
                    (spent, renewals) = (0, renewals + 1);
                }
                if run.outcome == Outcome::TimedOut && spent >= turn.budget {
                    break;
                }
            }
        }
        self.schedule.charge(turn.index, spent.saturating_sub(turn.budget));
        Ok(())
    }

    /// Makes a batch of at most `wanted` mutants of the parent.
    fn breed(&mut self, turn: &Turn, wanted: usize, buffers: &mut Buffers) {
        let Buffers { parent, partner, joined, mutants, origins } = buffers;
        let id = self.corpus.entries()[turn.index].id;
        let wanted = wanted.min(BATCH).min(BATCH_BYTES.div_ceil(parent.len() + 1));
        mutants.resize_with(BATCH, Vec::new);
        origins.clear();
        for litter in mutants[..wanted].chunks_mut(LITTER) {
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
            for mutant in litter {
                let edits = Havoc { dice: &mut self.dice, donor: partner, lengths }.mutate(base, mutant);
                origins.push(if is_splice {
                    Origin::Splice { parent: id, partner: partner_id, edits }
                } else {
                    Origin::Havoc { parent: id, edits }
                });
            }
        }
    }
}
