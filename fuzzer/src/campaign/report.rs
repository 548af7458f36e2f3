//! Gathers the campaign's figures, for the output folder and for the user.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use forksrv::FaultPlace;

use super::Campaign;
use crate::mutate::TokenSource;
use crate::options::{reset_name, tracer_name};
use crate::output::{BugSummary, History, Label, Origin, Shelf, Stats};
use crate::runner::Runner;

const SECOND: u64 = 1_000_000_000;
const TICK: u64 = SECOND / 2;
const PUBLISH_PERIOD: u64 = 5 * SECOND;

/// When to report, and the figures that only reports need. Times are readings of the runner's clock.
pub(super) struct Reporter {
    pub current_id: u32,
    pub slowest_entry: Duration,
    /// This session's time in runs of the target, the reset included.
    pub time_in_target: u64,
    pub timeouts: u64,
    bugs: Vec<BugSummary>,
    is_fuzzing: bool,
    earlier_runs: u64,
    started: u64,
    started_unix: u64,
    earlier_sessions: Duration,
    last_find: u64,
    /// The clock and the run count at each tick of the last minute.
    samples: VecDeque<(u64, u64)>,
    next_tick: u64,
    next_publish: u64,
}

impl Reporter {
    pub fn new(history: &History, now: u64) -> Self {
        Self {
            current_id: 0,
            slowest_entry: Duration::ZERO,
            time_in_target: 0,
            timeouts: 0,
            bugs: Vec::new(),
            is_fuzzing: false,
            earlier_runs: history.runs,
            started: now,
            started_unix: unix_time(),
            earlier_sessions: history.run_time,
            last_find: now,
            samples: [(now, history.runs)].into(),
            next_tick: now + TICK,
            next_publish: now + PUBLISH_PERIOD,
        }
    }

    pub fn is_due(&self, now: u64) -> bool {
        now >= self.next_tick
    }

    /// The seeds have been run.
    pub fn note_start(&mut self, now: u64) {
        (self.is_fuzzing, self.last_find) = (true, now);
    }

    /// Once for each distinct bug. It `is_new` unless an earlier session saved it.
    pub fn note_bug(&mut self, kind: String, place: Option<&FaultPlace>, is_new: bool) {
        let place = place.map_or("an unknown place".into(), FaultPlace::to_string);
        self.bugs.push(BugSummary { kind, place, is_new });
    }

    fn run_time(&self, now: u64) -> Duration {
        self.earlier_sessions + Duration::from_nanos(now - self.started)
    }

    /// Runs per second over about the last `span`.
    fn rate(&self, now: u64, runs: u64, span: u64) -> f64 {
        let sample = self.samples.iter().rfind(|sample| sample.0 + span <= now);
        let (then, runs_then) = sample.unwrap_or(&self.samples[0]);
        (runs - runs_then) as f64 * SECOND as f64 / (now - then).max(1) as f64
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
        }
    }

    /// Does what has come due.
    pub(super) fn report(&mut self) -> Result<()> {
        let (now, reporter) = (self.now, &mut self.reporter);
        reporter.next_tick = now + TICK;
        reporter.samples.push_back((now, self.history.runs));
        while reporter.samples[1].0 + 60 * SECOND <= now {
            reporter.samples.pop_front();
        }
        let stats = self.stats();
        if stats.is_fuzzing && self.settings.max_dry_spell.is_some_and(|most| stats.since_find >= most) {
            self.deadline = now;
        }
        self.show(stats);
        if now >= self.reporter.next_publish { self.publish() } else { Ok(()) }
    }

    pub(super) fn publish(&mut self) -> Result<()> {
        self.reporter.next_publish = self.now + PUBLISH_PERIOD;
        self.folder.publish(&self.stats())
    }

    pub(super) fn note_find(&mut self) {
        self.history.dry_spell = self.dry_spell();
        self.history.last_find = unix_time();
        self.reporter.last_find = self.now;
        self.runs_at_last_find = self.history.runs;
    }

    fn dry_spell(&self) -> Duration {
        self.history.dry_spell.max(Duration::from_nanos(self.now - self.reporter.last_find))
    }

    /// The label for an input that is saved now.
    pub(super) fn label<'a>(&self, origin: Origin<'a>) -> Label<'a> {
        let millis = self.reporter.run_time(self.now).as_millis();
        Label { origin, signal: None, millis, runs: self.history.runs, new_edge: false }
    }

    pub(super) fn stats(&self) -> Stats {
        let (reporter, totals, facts) = (&self.reporter, self.corpus.totals(), self.runner.facts());
        let entries = self.corpus.entries().len();
        Stats {
            history: History {
                run_time: reporter.run_time(self.now),
                dry_spell: self.dry_spell(),
                cycles: self.schedule.cycles,
                cycles_without_finds: self.schedule.cycles_without_finds,
                stages: self.tallies(),
                ..self.history
            },
            overhead: 100.0
                - 100.0 * reporter.time_in_target as f64 / (self.now - reporter.started).max(1) as f64,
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
            recent_rate: reporter.rate(self.now, self.history.runs, PUBLISH_PERIOD),
            minute_rate: reporter.rate(self.now, self.history.runs, 60 * SECOND),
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
            killed_runs: self.findings.killed_runs,
            unconfirmed: self.folder.count(Shelf::Unconfirmed),
            hangs: self.folder.count(Shelf::Hangs),
            time_limit: self.time_limit,
            slowest_entry: reporter.slowest_entry,
            peak_memory: facts.peak_memory,
            cpu: self.settings.cpu,
            edges: self.virgin.edges(),
            unstable_edges: self.virgin.unstable_edges(),
            known_edges: facts.known_edges,
            cached: totals.cached,
            cached_bytes: totals.cached_bytes,
            observer_dropped: facts.observer_dropped,
            tracer: tracer_name(facts.tracer),
            reset: reset_name(facts.reset),
            restored: facts.restored,
            obstacle: facts.obstacle,
            traces: self.runner.trace_stats(),
        }
    }
}

pub(super) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
