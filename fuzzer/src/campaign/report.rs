//! Gathers the campaign's figures, for the output folder and for the user.

use std::collections::VecDeque;
use std::io::{self, IsTerminal};
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::Campaign;
use crate::logging;
use crate::mutate::TokenSource;
use crate::options::{reset_name, tracer_name};
use crate::output::{History, Label, Origin, Shelf, Stats};
use crate::runner::Runner;

const SECOND: u64 = 1_000_000_000;
const TICK: u64 = SECOND / 4;
const PUBLISH_PERIOD: u64 = 5 * SECOND;
/// Log lines come at twice the last interval, from the first of these to the second.
const LOG_PERIODS: (u64, u64) = (5 * SECOND, 60 * SECOND);

/// When to report, and the figures that only reports need. Times are readings of the runner's clock.
pub(super) struct Reporter {
    pub current_id: u32,
    pub slowest_entry: Duration,
    /// This session's time in runs of the target, the reset included.
    pub time_in_target: u64,
    on_terminal: bool,
    started: u64,
    started_unix: u64,
    earlier_sessions: Duration,
    last_find: u64,
    /// The clock and the run count at each tick of the last minute.
    samples: VecDeque<(u64, u64)>,
    next_tick: u64,
    next_publish: u64,
    next_log: u64,
}

impl Reporter {
    pub fn new(history: &History, now: u64) -> Self {
        Self {
            current_id: 0,
            slowest_entry: Duration::ZERO,
            time_in_target: 0,
            on_terminal: !cfg!(test) && io::stderr().is_terminal(),
            started: now,
            started_unix: unix_time(),
            earlier_sessions: history.run_time,
            last_find: now,
            samples: [(now, history.runs)].into(),
            next_tick: now + TICK,
            next_publish: now + PUBLISH_PERIOD,
            next_log: now + LOG_PERIODS.0,
        }
    }

    pub fn is_due(&self, now: u64) -> bool {
        now >= self.next_tick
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

impl<R: Runner> Campaign<'_, R> {
    /// Does what has come due.
    pub(super) fn report(&mut self) -> Result<()> {
        let (now, reporter) = (self.now, &mut self.reporter);
        reporter.next_tick = now + TICK;
        reporter.samples.push_back((now, self.history.runs));
        while reporter.samples[1].0 + 60 * SECOND <= now {
            reporter.samples.pop_front();
        }
        if reporter.on_terminal {
            logging::show_progress(&progress_line(&self.stats()));
        } else if now >= reporter.next_log {
            reporter.next_log = now + (now - reporter.started).min(LOG_PERIODS.1);
            tracing::info!("{}", progress_line(&self.stats()));
        }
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
            learned_tokens: self.tokens.of(TokenSource::Compared).len()
                + self.tokens.of(TokenSource::Code).len(),
            started: reporter.started_unix,
            now: unix_time(),
            recent_rate: reporter.rate(self.now, self.history.runs, PUBLISH_PERIOD),
            minute_rate: reporter.rate(self.now, self.history.runs, 60 * SECOND),
            entries,
            favoured: self.favourites.list().len(),
            found: totals.found,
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

fn progress_line(stats: &Stats) -> String {
    let Stats { history, recent_rate, entries, edges, crashes, hangs, .. } = stats;
    let seconds = history.run_time.as_secs();
    format!(
        "{}:{:02}:{:02}  runs {} ({recent_rate:.0}/s)  corpus {entries}  edges {edges}  crashes {crashes}  \
         hangs {hangs}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60,
        history.runs,
    )
}

pub(super) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
