//! Gathers the campaign's figures, for the output folder and for the user.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use forksrv::{Bug, NativeRun};

use super::Campaign;
use crate::mutate::TokenSource;
use crate::options::{reset_name, tracer_name};
use crate::output::{
    BugSummary, History, Label, Origin, PUBLISH_PERIOD, Pace, Shelf, Stats, TICK, unix_time,
};
use crate::runner::Runner;
use crate::team;
use crate::triage::{describe_kind, describe_place};

/// When to report, and the figures that only reports need. Times are readings of the runner's clock.
pub(super) struct Reporter {
    pub current_id: u32,
    pub slowest_entry: Duration,
    /// This session's time in runs of the target, the reset included.
    pub time_in_target: u64,
    /// Its time before this worker was ready, and while others had its core.
    pub time_waiting: u64,
    pub timeouts: u64,
    bugs: Vec<BugSummary>,
    known_bugs: HashSet<Bug>,
    pub is_fuzzing: bool,
    earlier_runs: u64,
    started: u64,
    started_unix: u64,
    earlier_sessions: Duration,
    last_find: u64,
    pace: Pace,
    next_tick: u64,
    next_publish: u64,
}

pub(super) fn summarise(run: &NativeRun, is_new: bool) -> BugSummary {
    BugSummary { kind: describe_kind(run), place: describe_place(run), is_new }
}

impl Reporter {
    pub fn new(history: &History, started: u64, now: u64) -> Self {
        Self {
            current_id: 0,
            slowest_entry: Duration::ZERO,
            time_in_target: 0,
            time_waiting: now - started,
            timeouts: 0,
            bugs: Vec::new(),
            known_bugs: HashSet::new(),
            is_fuzzing: false,
            earlier_runs: history.runs,
            started,
            started_unix: unix_time(),
            earlier_sessions: history.run_time,
            last_find: now,
            pace: Pace::new(now, history.runs),
            next_tick: now + TICK,
            next_publish: now + PUBLISH_PERIOD,
        }
    }

    pub fn is_due(&self, now: u64) -> bool {
        now >= self.next_tick
    }

    /// Lists each bug once.
    pub fn note_summary(&mut self, bug: Bug, summary: BugSummary) {
        if self.known_bugs.insert(bug) {
            self.bugs.push(summary);
        }
    }

    fn run_time(&self, now: u64) -> Duration {
        self.earlier_sessions + Duration::from_nanos(now - self.started)
    }
}

impl<'c, R: Runner> Campaign<'c, R> {
    /// Hands the figures to `watcher` twice a second, and at the end.
    pub fn watched_by(self, watcher: &'c mut dyn FnMut(Stats)) -> Self {
        Self { watcher: Some(watcher), ..self }
    }

    pub(super) fn show(&mut self, stats: Stats) {
        if let Some(watcher) = &mut self.watcher {
            watcher(stats);
        } else {
            self.team.report(stats);
        }
    }

    /// Does what has come due.
    pub(super) fn report(&mut self) -> Result<()> {
        self.count_all_runs();
        self.catch_up()?;
        let (now, reporter) = (self.now, &mut self.reporter);
        reporter.next_tick = now + TICK;
        reporter.pace.note(now, self.history.runs);
        let stats = self.stats();
        if stats.is_fuzzing && self.settings.max_dry_spell.is_some_and(|most| stats.since_find >= most) {
            self.deadline = now;
        }
        self.show(stats);
        if now >= self.reporter.next_publish { self.publish() } else { Ok(()) }
    }

    pub(super) fn publish(&mut self) -> Result<()> {
        self.reporter.next_publish = self.now + PUBLISH_PERIOD;
        if self.team.seat().is_none() {
            return self.folder.publish(&self.stats());
        }
        // The supervisor publishes for several.
        team::return_free_memory();
        Ok(())
    }

    pub(super) fn count_all_runs(&mut self) {
        self.runs_elsewhere = self.team.exchange_runs(self.history.runs - self.reporter.earlier_runs);
    }

    /// Those of all workers and sessions.
    pub(super) fn all_runs(&self) -> u64 {
        self.history.runs + self.runs_elsewhere
    }

    /// The seeds have been run.
    pub(super) fn note_start(&mut self, at: u64) {
        self.now = self.now.max(at);
        (self.reporter.is_fuzzing, self.reporter.last_find) = (true, at);
        if let Some(max_time) = self.settings.max_time {
            self.deadline = at.saturating_add(max_time.as_nanos().try_into().unwrap_or(u64::MAX));
        }
    }

    pub(super) fn note_find(&mut self, at: u64) {
        self.now = self.now.max(at);
        self.history.dry_spell = self.dry_spell(at);
        self.history.last_find = unix_time() - Duration::from_nanos(self.now - at).as_secs();
        self.reporter.last_find = at;
        self.runs_at_last_find = self.all_runs();
    }

    fn dry_spell(&self, until: u64) -> Duration {
        self.history.dry_spell.max(Duration::from_nanos(until.saturating_sub(self.reporter.last_find)))
    }

    /// The label for an input that is saved now.
    pub(super) fn label<'a>(&self, origin: Origin<'a>) -> Label<'a> {
        let millis = self.reporter.run_time(self.now).as_millis();
        Label { origin, signal: None, millis, runs: self.all_runs(), new_edge: false }
    }

    pub(super) fn stats(&self) -> Stats {
        let (reporter, totals, facts) = (&self.reporter, self.corpus.totals(), self.runner.facts());
        let (entries, traces) = (self.corpus.entries().len(), self.runner.trace_stats());
        let [recent_rate, minute_rate] = reporter.pace.rates(self.now, self.history.runs);
        Stats {
            history: History {
                run_time: reporter.run_time(self.now),
                dry_spell: self.dry_spell(self.now),
                cycles: self.schedule.cycles,
                cycles_without_finds: self.schedule.cycles_without_finds,
                stages: self.tallies(),
                ..self.history
            },
            overhead: 100.0
                - 100.0 * reporter.time_in_target as f64
                    / (self.now - reporter.started - reporter.time_waiting).max(1) as f64,
            learned_tokens: self.search.tokens.of(TokenSource::Compared).len()
                + self.search.tokens.of(TokenSource::Code).len(),
            is_fuzzing: reporter.is_fuzzing,
            session_time: Duration::from_nanos(self.now - reporter.started),
            session_runs: self.history.runs - reporter.earlier_runs,
            timeouts: reporter.timeouts,
            since_find: Duration::from_nanos(self.now - reporter.last_find),
            bugs: reporter.bugs.clone(),
            started: reporter.started_unix,
            now: unix_time(),
            recent_rate,
            minute_rate,
            entries,
            favoured: self.favourites.list().len(),
            found: totals.found,
            imported: totals.imported,
            variable: totals.variable,
            max_depth: totals.max_depth,
            current_id: reporter.current_id,
            pending_favoured: self.schedule.pending_favourites(&self.favourites),
            pending: entries - self.schedule.fuzzed(),
            crashes: self.folder.count(Shelf::Crashes),
            heap: self.heap_figures(),
            killed_runs: self.findings.killed_runs,
            unconfirmed: self.folder.count(Shelf::Unconfirmed),
            hangs: self.folder.count(Shelf::Hangs),
            time_limit: self.time_limit,
            slowest_entry: reporter.slowest_entry,
            peak_memory: facts.peak_memory,
            cpu: self.settings.cpu,
            workers: 1,
            replaced_workers: 0,
            edges: self.virgin.edges(),
            unstable_edges: self.virgin.unstable_edges(),
            known_edges: facts.known_edges,
            cached: totals.cached,
            cached_bytes: totals.cached_bytes,
            observer_dropped: facts.observer_dropped,
            tracer: tracer_name(facts.tracer).into(),
            reset: reset_name(facts.reset).into(),
            restored: facts.restored,
            obstacle: facts.obstacle,
            traces_repeated: traces.repeated,
            traces_lost: traces.lost,
        }
    }
}
