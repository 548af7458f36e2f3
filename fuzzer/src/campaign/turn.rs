//! One entry's turn: the stages that are due and pay, then random mutants until its time is spent.

use anyhow::Result;
use forksrv::Outcome;

use super::baseline::Baseline;
use super::breed::Stock;
use super::news::Chore;
use super::stages::Candidates;
use super::{Campaign, rations};
use crate::corpus::{Cost, Turn};
use crate::runner::Runner;
use crate::stage::Stage;
use crate::team::{Held, Lock};

/// Each find renews the turn's budget, up to this many times.
const MAX_RENEWALS: usize = 8;

/// Reused from turn to turn, so that a run allocates nothing.
#[derive(Default)]
pub(super) struct Buffers {
    stock: Stock,
    candidates: Candidates,
}

impl Buffers {
    pub fn last_mutants(&self) -> &[Vec<u8>] {
        self.candidates.last_batch()
    }
}

impl<R: Runner> Campaign<'_, R> {
    pub(super) fn take_turn(&mut self, mut turn: Turn, buffers: &mut Buffers) -> Result<()> {
        self.solve_comparisons(&mut buffers.candidates)?;
        let (index, parent) = (turn.index, &mut buffers.stock.parent);
        turn.is_first = turn.is_first && self.once(Chore::FirstTurn, index, |_| Ok(()))?;
        // Before the input is read, since another worker may be trimming it.
        let claim = self.try_for(Lock::Entry(index as u32))?;
        // The user may prune the queue of a running campaign.
        if !self.libraries_want(index) || self.corpus.load(index, parent).is_err() {
            return self.forgo_run().map(drop);
        }
        let mut baseline = self.take_baseline(index, parent)?;
        let (age, mut spent) = (self.rations.age(), baseline.run.cost);
        if self.schedule.open(&mut turn, &baseline.hits, &mut self.dice) {
            self.in_turn = Some(index);
            spent += self.run_stages(&turn, claim, &mut baseline, buffers)?;
            self.in_turn = None;
        }
        let typical_runs = (self.rations.age() - age) as f64 / self.corpus.typical_cost();
        self.schedule.close(index, typical_runs as u64, spent.saturating_sub(turn.budget));
        Ok(())
    }

    /// Returns what counts against the budget. Only the worker with the `claim` on an entry trims and sweeps it.
    fn run_stages(
        &mut self,
        turn: &Turn,
        claim: Option<Held>,
        baseline: &mut Baseline,
        buffers: &mut Buffers,
    ) -> Result<Cost> {
        let Buffers { stock, candidates } = buffers;
        self.reporter.current_id = self.corpus.entries()[turn.index].id;
        self.length_limit.update(self.all_runs(), self.runs_at_last_find);
        self.rations.fade();

        if let Some(_claim) = claim {
            let wants_trim = !self.corpus.entries()[turn.index].trimmed && !self.search.options.no_trim;
            if wants_trim && self.rations.allows(Stage::Trim) {
                self.in_stage(Stage::Trim, |it| it.trim(baseline, &mut stock.parent))?;
            }
            self.sweep(baseline, &mut stock.parent, candidates)?;
        }
        if !self.search.mutators.libraries.is_empty() {
            self.in_stage(Stage::Custom, |it| it.fuzz_with_libraries(turn, stock))?;
        }
        if self.search.mutators.are_alone { Ok(0) } else { self.spend_budget(turn, stock, candidates) }
    }

    fn spend_budget(&mut self, turn: &Turn, stock: &mut Stock, candidates: &mut Candidates) -> Result<Cost> {
        let usual = self.corpus.entries()[turn.index].cost.max(1);
        let (mut spent, mut renewals) = (0, 0);
        while spent < turn.budget && !self.should_stop() {
            let (stage, wanted) = (self.choose_breeder(turn), (turn.budget - spent).div_ceil(usual));
            self.in_stage(stage, |it| -> Result<()> {
                it.breed(turn.index, wanted as usize, stock, candidates);
                while candidates.has_untried() && !it.should_stop() {
                    let edges = it.virgin.edges();
                    let (run, is_find) = it.try_next(turn.index, candidates)?;
                    spent += run.cost;
                    if is_find {
                        it.credit(stock, candidates.last_tried(), rations::worth(it.virgin.edges() > edges));
                    }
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
        Ok(spent)
    }
}
