//! One entry's turn: the stages that are due and pay, then random mutants until its time is spent.

use anyhow::Result;
use forksrv::Outcome;

use super::Campaign;
use super::breed::Stock;
use super::stages::Candidates;
use crate::corpus::Turn;
use crate::runner::Runner;
use crate::stage::Stage;

/// Each find renews the turn's budget, up to this many times.
const MAX_RENEWALS: usize = 8;

/// Reused from turn to turn, so that a run allocates nothing.
#[derive(Default)]
pub(super) struct Buffers {
    stock: Stock,
    candidates: Candidates,
}

impl<R: Runner> Campaign<'_, R> {
    pub(super) fn take_turn(&mut self, turn: &Turn, buffers: &mut Buffers) -> Result<()> {
        let Buffers { stock, candidates } = buffers;
        // The user may prune the queue of a running campaign.
        if self.corpus.load(turn.index, &mut stock.parent).is_err() {
            return Ok(());
        }
        self.reporter.current_id = self.corpus.entries()[turn.index].id;
        self.length_limit.update(self.history.runs, self.runs_at_last_find);
        self.rations.fade();

        if !self.corpus.entries()[turn.index].trimmed && self.pays(Stage::Trim) {
            self.in_stage(Stage::Trim, |it| it.trim(turn.index, &mut stock.parent))?;
        }
        self.spend_budget(turn, stock, candidates)
    }

    fn spend_budget(&mut self, turn: &Turn, stock: &mut Stock, candidates: &mut Candidates) -> Result<()> {
        let usual = self.corpus.entries()[turn.index].cost.max(1);
        let (mut spent, mut renewals) = (0, 0);
        while spent < turn.budget && !self.should_stop() {
            let (stage, wanted) = (self.choose_breeder(turn), (turn.budget - spent).div_ceil(usual));
            self.in_stage(stage, |it| -> Result<()> {
                it.breed(turn.index, wanted as usize, stock, candidates);
                while candidates.has_untried() && !it.should_stop() {
                    let (run, is_find) = it.try_next(turn.index, candidates)?;
                    spent += run.cost;
                    if is_find && renewals < MAX_RENEWALS {
                        (spent, renewals) = (0, renewals + 1);
                    }
                    if run.outcome == Outcome::TimedOut && spent >= turn.budget {
                        break;
                    }
                }
                candidates.clear();
                Ok(())
            })?;
        }
        self.schedule.charge(turn.index, spent.saturating_sub(turn.budget));
        Ok(())
    }
}
