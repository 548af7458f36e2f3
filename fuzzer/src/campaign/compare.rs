//! The stage that solves comparisons: which entry is next, and the solver's way to the target.
//!
//! It does not wait for an entry's turn, since one solved comparison usually uncovers the next.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use forksrv::{Comparison, Outcome};

use super::news::{Chore, News};
use super::stages::Candidates;
use super::{Campaign, Settings, ledger};
use crate::corpus::Cost;
use crate::mutate::TokenSource;
use crate::output::Origin;
use crate::runner::Runner;
use crate::solve::{Solver, Subject};
use crate::stage::Stage;

/// How many times the usual time limit a run gets that logs.
const SLOWDOWN: u32 = 4;
/// After an entry's own log, a candidate's gets so many times the entry's usual time, but at least the floor.
const CANDIDATE_SLOWDOWN: Cost = 40;
const CANDIDATE_FLOOR: Duration = Duration::from_millis(2);
/// The estimate of what logging a comparison and reading it costs.
const COST_OF_A_RECORD: Cost = 60;
/// After this many candidates have timed out, the rest of their batch is dropped.
const MAX_TIMEOUTS: usize = 4;
/// One entry may take as long as this many typical runs, or the least time. A slow one must not hold up the rest.
const RUNS_PER_VISIT: f64 = 1000.0;
const LEAST_VISIT: Cost = 200_000_000;
/// With no entry waiting, an old one is taken again after this many times the runs that the last one took.
const REST: u64 = 50;
/// The runs before that, once another worker has taken a waiting entry.
const LEAST_REST: u64 = 50_000;

/// The stage's state. It has no solver while that is at work, or if the target cannot log.
pub(super) struct Comparing {
    solver: Option<Solver>,
    /// The entries that have not been solved: those that brought a new edge, and the others.
    waiting: [VecDeque<usize>; 2],
    /// The tokens that this visit has brought, for the other workers.
    tokens: Vec<Box<[u8]>>,
    visits: u64,
    /// The run count at which to take an old entry again.
    next_revisit: u64,
}

impl Comparing {
    pub fn new(settings: &Settings, runs: u64) -> Self {
        let solver = Solver::new(settings.lengths, !settings.random_seed.wrapping_add(runs));
        Self {
            solver: Some(solver),
            waiting: Default::default(),
            tokens: Vec::new(),
            visits: 0,
            next_revisit: 0,
        }
    }

    pub fn add(&mut self, index: usize, has_new_edge: bool) {
        self.waiting[usize::from(!has_new_edge)].push_back(index);
    }

    /// The newest and the oldest in turn, so that neither depth nor breadth starves.
    fn next_waiting(&mut self) -> Option<usize> {
        let waiting = self.waiting.iter_mut().find(|waiting| !waiting.is_empty())?;
        if self.visits.is_multiple_of(2) { waiting.pop_front() } else { waiting.pop_back() }
    }
}

impl<R: Runner> Campaign<'_, R> {
    /// Solves entries for as long as that pays.
    pub(super) fn solve_comparisons(&mut self, candidates: &mut Candidates) -> Result<()> {
        let mut input = Vec::new();
        while self.comparing.solver.is_some() && self.pays(Stage::Compare) {
            let is_rested = self.history.runs >= self.comparing.next_revisit;
            let runs = self.history.runs;
            let mut solve = |it: &mut Self, index| {
                if it.corpus.load(index, &mut input).is_ok() {
                    it.in_stage(Stage::Compare, |it| it.solve_entry(index, &input, candidates))?;
                }
                Ok(())
            };
            match self.comparing.next_waiting() {
                Some(index) if self.once(Chore::Solve, index, |it| solve(it, index))? => {}
                Some(_) => {
                    self.comparing.next_revisit = self.comparing.next_revisit.max(runs + LEAST_REST);
                    continue;
                }
                None if is_rested => {
                    let index = self.dice.below(self.corpus.entries().len());
                    solve(self, index)?;
                }
                None => break,
            }
            self.comparing.visits += 1;
            self.comparing.next_revisit = self.history.runs + REST * (1 + self.history.runs - runs);
        }
        Ok(())
    }

    fn solve_entry(&mut self, index: usize, input: &[u8], candidates: &mut Candidates) -> Result<()> {
        let Some(mut solver) = self.comparing.solver.take() else { return Ok(()) };
        if !self.runner.start_comparing() {
            return Ok(());
        }
        let (started, booked) = (self.runner.clock(), self.ledger.total);
        solver.solve(input, &mut Visit { campaign: self, index, candidates, deadline: None })?;
        self.comparing.solver = Some(solver);
        let tokens = std::mem::take(&mut self.comparing.tokens);
        self.tell(News::Compared(tokens), &[])?;
        if !self.settings.repeatable {
            // Unlike mutation, the solver's own work is no trifle beside the runs.
            let thinking = (self.runner.clock() - started).saturating_sub(self.ledger.total - booked);
            self.rations.spend(Stage::Compare, thinking);
        }
        Ok(())
    }
}

/// The campaign, while the solver works on the entry `index`.
struct Visit<'v, 'a, R> {
    campaign: &'v mut Campaign<'a, R>,
    index: usize,
    candidates: &'v mut Candidates,
    /// As an age of the rations. It is set after the first run, which may have had much to translate.
    deadline: Option<Cost>,
}

impl<R: Runner> Visit<'_, '_, R> {
    fn origin(&self) -> Origin<'static> {
        Origin::Stage { stage: Stage::Compare, parent: self.campaign.corpus.entries()[self.index].id }
    }
}

impl<R: Runner> Subject for Visit<'_, '_, R> {
    fn has_time(&self) -> bool {
        !self.campaign.should_stop() && self.deadline.is_none_or(|end| self.campaign.rations.age() < end)
    }

    fn log(&mut self, input: &[u8]) -> Result<Option<Vec<Comparison>>> {
        if !self.has_time() {
            return Ok(None);
        }
        let campaign = &mut *self.campaign;
        let Some(sent) = campaign.search.mutators.prepare(input) else {
            return campaign.forgo_run().map(|_| Some(Vec::new()));
        };
        let (started, cost) = (campaign.runner.clock(), campaign.corpus.entries()[self.index].cost);
        let is_impatient = self.deadline.is_some() && !campaign.settings.repeatable;
        let mut limit = campaign.time_limit * SLOWDOWN;
        if is_impatient {
            limit = limit.min(CANDIDATE_FLOOR.max(Duration::from_nanos(cost * CANDIDATE_SLOWDOWN)));
        }
        let mut run = campaign.runner.compare(sent, limit);
        if matches!(run, Some((Outcome::TimedOut, _))) && campaign.settings.repeatable {
            run = campaign.runner.compare(sent, limit);
        }
        let Some((outcome, log)) = run else { return Ok(None) };
        let logged = if outcome == Outcome::TimedOut { 0 } else { log.len() as Cost };
        let usual = cost + ledger::estimate(0, input.len());
        let estimate = campaign.settings.repeatable.then_some(2 * usual + COST_OF_A_RECORD * logged);
        campaign.book_runs(started, 1, outcome, estimate)?;
        let budget = LEAST_VISIT.max((RUNS_PER_VISIT * campaign.corpus.typical_cost()) as Cost);
        self.deadline.get_or_insert(campaign.rations.age() + budget);
        // The start of a slow candidate's log still shows whether its edit has worked.
        Ok((outcome != Outcome::TimedOut || is_impatient).then_some(log))
    }

    fn path(&mut self, input: &[u8]) -> Result<Option<u64>> {
        if !self.has_time() {
            return Ok(None);
        }
        let (origin, campaign) = (self.origin(), &mut *self.campaign);
        let run = campaign.execute(input, campaign.time_limit)?;
        let path = campaign.virgin.signature(campaign.runner.hits());
        campaign.judge(input, run, origin, campaign.corpus.entries()[self.index].depth + 1)?;
        Ok((run.is_whole && run.outcome != Outcome::TimedOut).then_some(path))
    }

    fn try_all(&mut self, inputs: &[Vec<u8>]) -> Result<Vec<usize>> {
        let origin = self.origin();
        for input in inputs {
            self.candidates.add(|candidate| {
                candidate.extend(input);
                origin
            });
        }
        let (mut finds, mut timeouts) = (Vec::new(), 0);
        while self.candidates.has_untried() && timeouts < MAX_TIMEOUTS && !self.campaign.should_stop() {
            let (run, is_find) = self.campaign.try_next(self.index, self.candidates)?;
            finds.extend(is_find.then_some(self.candidates.tried() - 1));
            timeouts += usize::from(run.outcome == Outcome::TimedOut);
        }
        self.candidates.clear();
        Ok(finds)
    }

    fn add_token(&mut self, token: &[u8]) {
        if self.campaign.search.tokens.add(TokenSource::Compared, token) {
            self.campaign.comparing.tokens.push(token.into());
        }
    }
}
