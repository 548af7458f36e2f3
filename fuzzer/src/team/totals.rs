//! The campaign's figures, from its workers'.

use std::time::Duration;

use crate::output::{History, Pace, Stats, unix_time};
use crate::stage::{ByStage, Tally};

pub struct Totals {
    /// What the earlier sessions left.
    history: History,
    started: u64,
    started_unix: u64,
    /// By seat: the latest figures, and how far the worker had read the journal.
    living: Vec<Option<(Stats, u64)>>,
    /// The counters of all workers that have been replaced, and the view of the last.
    retired: Option<(Stats, u64)>,
    cores: usize,
    pace: Pace,
    replaced: u64,
}

impl Totals {
    pub fn new(history: History, started: u64, workers: usize, cores: usize) -> Self {
        let (living, pace) = (vec![None; workers], Pace::new(started, history.runs));
        Self { history, started, started_unix: unix_time(), living, retired: None, cores, pace, replaced: 0 }
    }

    pub fn note(&mut self, seat: usize, stats: Stats, position: u64) {
        self.living[seat] = Some((stats, position));
    }

    pub fn retire(&mut self, seat: usize) {
        self.replaced += 1;
        let Some(dead) = self.living[seat].take() else { return };
        self.retired = combine(self.retired.iter().chain([&dead]));
    }

    /// `None` until a worker has reported. `runs` are the session's, at `now`.
    pub fn sum(&mut self, now: u64, runs: u64) -> Option<Stats> {
        let (mut stats, _) = combine(self.living.iter().chain([&self.retired]).flatten())?;
        let (earlier, history) = (&self.history, &mut stats.history);
        let session_time = Duration::from_nanos(now - self.started);
        if history.last_find == earlier.last_find {
            history.cycles_without_finds += earlier.cycles_without_finds;
        }
        history.cycles += earlier.cycles;
        (history.runs, history.run_time) = (earlier.runs + runs, earlier.run_time + session_time);
        // So that the stages' times add up to the campaign's.
        let on_the_clock = |tally: Tally| Tally { time: tally.time / self.cores as u32, ..tally };
        history.stages =
            ByStage::from_fn(|stage| earlier.stages[stage] + on_the_clock(history.stages[stage]));
        self.pace.note(now, history.runs);
        [stats.recent_rate, stats.minute_rate] = self.pace.rates(now, history.runs);
        (stats.started, stats.now, stats.session_time, stats.session_runs) =
            (self.started_unix, unix_time(), session_time, runs);
        (stats.workers, stats.replaced_workers, stats.cpu) = (self.living.len(), self.replaced, None);
        Some(stats)
    }
}

/// What all workers know comes from the one that has read the most, and what each counts for itself is added up.
fn combine<'a>(reports: impl Iterator<Item = &'a (Stats, u64)>) -> Option<(Stats, u64)> {
    let mut reports = Vec::from_iter(reports);
    reports.sort_by_key(|(stats, position)| (*position, stats.session_time));
    let (mut total, position) = reports.pop()?.clone();
    for (other, _) in reports {
        let weight = other.session_runs as f64 / (total.session_runs + other.session_runs).max(1) as f64;
        total.restored += weight * (other.restored - total.restored);
        total.overhead += weight * (other.overhead - total.overhead);
        total.obstacle = total.obstacle.or_else(|| other.obstacle.clone());
        total.session_runs += other.session_runs;
        total.timeouts += other.timeouts;
        total.killed_runs += other.killed_runs;
        total.heap.runs += other.heap.runs;
        total.heap.time += other.heap.time;
        total.traces_repeated += other.traces_repeated;
        total.traces_lost += other.traces_lost;
        total.observer_dropped = total.observer_dropped.map(|own| own + other.observer_dropped.unwrap_or(0));
        total.peak_memory = total.peak_memory.max(other.peak_memory);
        let (sum, part) = (&mut total.history, &other.history);
        sum.stages = ByStage::from_fn(|stage| sum.stages[stage] + part.stages[stage]);
        sum.cycles += part.cycles;
        // Unless it has yet to hear of the last find.
        sum.cycles_without_finds +=
            if other.entries == total.entries { part.cycles_without_finds } else { 0 };
        sum.runs_at_last_crash = sum.runs_at_last_crash.max(part.runs_at_last_crash);
        sum.last_crash = sum.last_crash.max(part.last_crash);
        sum.last_hang = sum.last_hang.max(part.last_hang);
    }
    Some((total, position))
}
