//! The fuzzing loop.
//!
//! After the [`dry_run`], entries take [`turn`]s. Mutants go to the target in batches, and a run that
//! may be interesting comes back to [`Campaign::judge`], which hands it to [`admission`] or [`findings`].

mod admission;
mod baseline;
mod breed;
mod compare;
mod converse;
mod custom;
mod deterministic;
mod dry_run;
#[cfg(test)]
mod fake;
mod findings;
mod heap;
mod heap_backlog;
mod imports;
mod ledger;
mod news;
mod rations;
mod report;
mod stages;
#[cfg(test)]
mod tests;
mod time_limit;
mod trim;
mod turn;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use forksrv::Outcome;
pub use imports::{Parcel, Source};
pub use time_limit::TimeLimit;

use crate::corpus::{Corpus, Cost, Favourites, Schedule};
use crate::coverage::VirginMap;
use crate::dice::Dice;
use crate::inputs::Form;
use crate::mutate::{LengthLimit, Lengths, Playbook};
use crate::output::{History, Legacy, Origin, OutputFolder, Stats};
use crate::runner::Runner;
use crate::search::Search;
use crate::stage::Stage;
use crate::team::Team;

/// What the user asked of a campaign.
pub struct Settings {
    pub seeds: Vec<PathBuf>,
    pub time_limit: TimeLimit,
    pub lengths: Lengths,
    pub form: Form,
    pub search: Search,
    pub random_seed: u64,
    /// Keeps timing out of every decision.
    pub repeatable: bool,
    /// Limits on this session; earlier ones do not count.
    pub max_time: Option<Duration>,
    pub max_runs: Option<u64>,
    pub until_crash: bool,
    pub max_dry_spell: Option<Duration>,
    /// How long a native run must last to be a hang, if not the usual.
    pub hang_limit: Option<Duration>,
    /// The queue takes the inputs that crash, and no others.
    pub explore_crashes: bool,
    pub cpu: Option<usize>,
    /// Set from outside to end the campaign.
    pub interrupted: Arc<AtomicBool>,
}

pub struct Campaign<'a, R> {
    settings: Settings,
    runner: &'a mut R,
    folder: &'a mut OutputFolder,
    team: Team,
    chores: news::Chores,
    opening: dry_run::DryRun,
    dice: Dice,
    virgin: VirginMap,
    corpus: Corpus,
    favourites: Favourites,
    schedule: Schedule,
    length_limit: LengthLimit,
    search: Search,
    playbook: Playbook,
    /// By entry index.
    sweeps: HashMap<usize, deterministic::Progress>,
    /// The index of the entry whose turn it is.
    in_turn: Option<usize>,
    comparing: compare::Comparing,
    rations: rations::Rations,
    /// The stage that runs, finds and time are booked to, and the clock when it took over.
    stage: Stage,
    stage_started: u64,
    findings: findings::Findings,
    heap: heap::HeapChecks,
    imports: imports::Imports,
    ledger: ledger::Ledger,
    reporter: report::Reporter,
    watcher: Option<&'a mut dyn FnMut(Stats)>,
    /// The counters of this worker and of earlier sessions.
    history: History,
    /// The other workers' runs, when last counted.
    runs_elsewhere: u64,
    time_limit: Duration,
    /// The clock at the end of the last run.
    now: u64,
    deadline: u64,
    last_run: u64,
    runs_at_last_find: u64,
}

/// One run of the target. Its hits stay with the runner.
#[derive(Clone, Copy)]
struct Run {
    outcome: Outcome,
    /// Nanoseconds, the reset included.
    time: u64,
    cost: Cost,
    /// Whether its hits are all there, and so can be compared with another run's.
    is_whole: bool,
    /// A custom mutator has kept the input from the target, so the hits are another run's.
    is_declined: bool,
}

impl Run {
    fn ended_normally(&self) -> bool {
        matches!(self.outcome, Outcome::Exited(_) | Outcome::Killed(_))
    }
}

impl<'a, R: Runner> Campaign<'a, R> {
    pub fn new(
        mut settings: Settings,
        runner: &'a mut R,
        folder: &'a mut OutputFolder,
        legacy: Legacy,
        team: Team,
    ) -> Self {
        let (history, now) = (legacy.history, runner.clock());
        let allowed = |runs| if team.seat().is_some() { team.grant_runs(runs, 0) } else { runs };
        let mut schedule = Schedule::new(settings.search.options.policy);
        schedule.cycles = history.cycles;
        schedule.cycles_without_finds = history.cycles_without_finds;
        Self {
            dice: Dice::new(settings.random_seed.wrapping_add(history.runs)),
            virgin: VirginMap::default(),
            corpus: Corpus::new(settings.form, team.seat().is_some()),
            chores: news::Chores::default(),
            opening: dry_run::DryRun::new(legacy.files),
            runs_elsewhere: 0,
            favourites: Favourites::default(),
            schedule,
            length_limit: LengthLimit::new(settings.lengths),
            search: std::mem::take(&mut settings.search),
            playbook: Playbook::default(),
            sweeps: HashMap::new(),
            in_turn: None,
            comparing: compare::Comparing::new(&settings, history.runs),
            rations: rations::Rations::default(),
            stage: Stage::Calibrate,
            stage_started: now,
            findings: findings::Findings::default(),
            heap: heap::HeapChecks::default(),
            imports: imports::Imports::default(),
            ledger: ledger::Ledger::default(),
            reporter: report::Reporter::new(&history, team.seat().map_or(now, |seat| seat.started), now),
            watcher: None,
            time_limit: settings.time_limit.ceiling(),
            now,
            deadline: u64::MAX,
            last_run: history.runs.saturating_add(settings.max_runs.map_or(u64::MAX, allowed)),
            runs_at_last_find: history.runs,
            history,
            settings,
            runner,
            folder,
            team,
        }
    }

    /// Fuzzes until asked to stop, and returns the final figures. They are written out after an error too.
    pub fn run(&mut self) -> Result<Stats> {
        let fuzzed = self.dry_run().and_then(|()| self.in_stage(Stage::Havoc, Self::fuzz));
        self.count_all_runs();
        let published = self.catch_up().and_then(|()| self.publish());
        self.show(self.stats());
        fuzzed.and(published).map(|()| self.stats())
    }

    /// Whether `-E` allows this worker no more runs.
    pub fn is_out_of_runs(&self) -> bool {
        self.history.runs >= self.last_run
    }

    fn fuzz(&mut self) -> Result<()> {
        self.resume_heap_checks()?;
        self.import_backlog()?;
        let mut buffers = turn::Buffers::default();
        while !self.should_stop() {
            let turn =
                self.schedule.next(&self.corpus, &mut self.favourites, self.history.runs, &mut self.dice);
            let parent = turn.index;
            self.take_turn(turn, &mut buffers)?;
            self.check_heap(parent, buffers.last_mutants())?;
            self.import_if_due()?;
            self.adopt_orphans()?;
            self.pause()?;
        }
        self.finish_heap_checks()
    }

    /// Whether a run ended as those of the queue's entries do.
    fn suits_queue(&self, run: &Run) -> bool {
        if self.settings.explore_crashes {
            matches!(run.outcome, Outcome::Crashed(_))
        } else {
            run.ended_normally() && !run.is_declined
        }
    }

    fn is_interrupted(&self) -> bool {
        self.settings.interrupted.load(Ordering::Relaxed)
    }

    fn should_stop(&self) -> bool {
        self.now >= self.deadline
            || self.is_out_of_runs()
            || self.settings.until_crash && self.findings.has_crash
            || self.is_interrupted()
    }

    /// Runs one input and books its cost.
    fn execute(&mut self, input: &[u8], limit: Duration) -> Result<Run> {
        let Some(sent) = self.search.mutators.prepare(input) else { return self.forgo_run() };
        let started = self.runner.clock();
        let outcome = self.runner.run(sent, limit)?;
        let outcome = self.second_opinion(outcome, input, limit)?;
        // How far a run gets before its time is up is chance.
        let branches = if outcome == Outcome::TimedOut { 0 } else { self.runner.branches() };
        let estimate = self.settings.repeatable.then(|| ledger::estimate(branches, input.len()));
        self.book_runs(started, 1, outcome, estimate)
    }

    /// Runs mutants up to one that may be worth keeping. Returns how many, and the last with the cost of all.
    /// `usual` is their parent's cost, the only estimate that does not depend on where a batch happens to end.
    fn execute_batch(&mut self, mutants: &[Vec<u8>], limit: Duration, usual: Cost) -> Result<(usize, Run)> {
        if self.search.mutators.post_process() {
            return Ok((1, self.execute(&mutants[0], limit)?));
        }
        let started = self.runner.clock();
        let allowed = mutants.len().min((self.last_run - self.history.runs).try_into().unwrap_or(usize::MAX));
        let (runs, outcome) = self.runner.run_batch(&mutants[..allowed], limit)?;
        let outcome = self.second_opinion(outcome, &mutants[runs - 1], limit)?;
        let estimate = self.settings.repeatable.then_some(runs as Cost * usual);
        Ok((runs, self.book_runs(started, runs, outcome, estimate)?))
    }

    /// A busy machine must not change the course of a repeatable campaign.
    fn second_opinion(&mut self, outcome: Outcome, input: &[u8], limit: Duration) -> Result<Outcome> {
        self.reporter.timeouts += u64::from(outcome == Outcome::TimedOut && limit == self.time_limit);
        if outcome == Outcome::TimedOut && self.settings.repeatable {
            self.runner.run_patiently(&self.search.mutators.as_sent(input), limit)
        } else {
            Ok(outcome)
        }
    }

    fn book_runs(
        &mut self,
        started: u64,
        runs: usize,
        outcome: Outcome,
        estimate: Option<Cost>,
    ) -> Result<Run> {
        self.now = self.runner.clock();
        let time = self.now - started;
        let timeout = if outcome == Outcome::TimedOut { ledger::ESTIMATED_TIMEOUT } else { 0 };
        let cost = estimate.map_or(time.max(1), |estimate| estimate + timeout);
        self.history.runs += runs as u64;
        if let Some(allowed) = self.settings.max_runs.filter(|_| self.is_out_of_runs()) {
            self.last_run += self.team.grant_runs(allowed, self.history.runs - self.last_run);
        }
        self.history.stages[self.stage].runs += runs as u64;
        self.rations.spend(self.stage, cost);
        self.spend(cost, time);
        if self.reporter.is_due(self.now) {
            self.report()?;
        }
        Ok(Run {
            outcome,
            time,
            cost,
            is_whole: self.runner.trace_stats().flaw.is_none(),
            is_declined: false,
        })
    }

    /// Books what the target has just taken.
    fn spend(&mut self, cost: Cost, time: u64) {
        self.ledger.total += cost;
        self.reporter.time_in_target += time;
    }

    /// Keeps the mutant of the last run if it is worth keeping, and says whether it joined the queue.
    fn judge(&mut self, input: &[u8], run: Run, origin: Origin, depth: u32) -> Result<bool> {
        match run.outcome {
            Outcome::Killed(nix::libc::SIGKILL) => self.on_kill(input, origin)?,
            _ if self.suits_queue(&run) && self.virgin.is_new(self.runner.hits()) => {
                return self.admit_if_new(input, run, origin, depth);
            }
            Outcome::Exited(_) | Outcome::Killed(_) => {}
            Outcome::Crashed(signal) => self.on_crash(input, signal, origin)?,
            // A busy machine or a shortened limit may have cut off a good input.
            Outcome::TimedOut
                if !self.settings.repeatable && self.note_failure(findings::Failure::Timeout)? =>
            {
                let second = self.execute(input, self.time_limit)?;
                return self.judge(input, second, origin, depth);
            }
            Outcome::TimedOut => self.on_timeout(input, origin)?,
        }
        Ok(false)
    }
}
