//! The text of `fuzzer_stats` and `plot_data`.

use std::fmt::{Display, Write};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Figures;
use crate::advice;
use crate::stage::{ByStage, Stage, Tally};

pub const PLOT_HEADER: &str = "# relative_time, cycles_done, cur_item, corpus_count, pending_total, \
    pending_favs, map_size, saved_crashes, saved_hangs, max_depth, execs_per_sec, total_execs, edges_found\n";

/// The counters that a resumed campaign carries on from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub run_time: Duration,
    pub stages: ByStage<Tally>,
    /// The longest time without a find.
    pub dry_spell: Duration,
    pub runs: u64,
    pub runs_at_last_crash: u64,
    pub cycles: u64,
    pub cycles_without_finds: u64,
    /// Unix seconds, 0 for never.
    pub last_find: u64,
    pub last_crash: u64,
    pub last_hang: u64,
}

impl History {
    /// What is missing or damaged counts as 0.
    pub fn from_figures(figures: &Figures) -> Self {
        let number = |key: &str| figures.count(key).unwrap_or(0);
        let seconds = |key| Duration::from_secs(number(key));
        Self {
            run_time: seconds("run_time"),
            stages: ByStage::from_fn(|stage| {
                let [runs, finds, millis] = stage_keys(stage).map(|key| number(&key));
                Tally { runs, finds, time: Duration::from_millis(millis) }
            }),
            dry_spell: seconds("time_wo_finds"),
            runs: number("execs_done"),
            runs_at_last_crash: number("execs_done").saturating_sub(number("execs_since_crash")),
            cycles: number("cycles_done"),
            cycles_without_finds: number("cycles_wo_finds"),
            last_find: number("last_find"),
            last_crash: number("last_crash"),
            last_hang: number("last_hang"),
        }
    }
}

fn stage_keys(stage: Stage) -> [String; 3] {
    ["runs", "finds", "ms"].map(|figure| format!("stage_{}_{figure}", stage.name()))
}

/// What the screen draws of a row of `plot_data`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PlotPoint {
    pub seconds: f64,
    pub edges: u64,
    pub rate: f64,
}

impl PlotPoint {
    /// `None` for the header, and for a row that is damaged or cut short.
    pub(super) fn parse(row: &str) -> Option<Self> {
        let fields: Vec<&str> = row.strip_suffix('\n')?.split(',').map(str::trim).collect();
        let [seconds, _, _, _, _, _, _, _, _, _, rate, _, edges, ..] = fields[..] else { return None };
        Some(Self {
            seconds: seconds.parse::<u32>().ok()?.into(),
            edges: edges.parse().ok()?,
            rate: rate.parse().ok()?,
        })
    }
}

/// One distinct bug, in printable words.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BugSummary {
    pub kind: String,
    pub place: String,
    /// No earlier session has saved it.
    pub is_new: bool,
}

/// What heap checking has done in this session, and what it has found in all.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct HeapFigures {
    pub runs: u64,
    pub time: Duration,
    /// Entries that have not had their run.
    pub waiting: usize,
    pub errors: usize,
}

/// A campaign's figures at one moment.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stats {
    pub history: History,
    /// False while the seeds and the saved inputs are being run.
    pub is_fuzzing: bool,
    pub session_time: Duration,
    pub session_runs: u64,
    /// Runs of this session that reached the full time limit.
    pub timeouts: u64,
    /// Since the last find, or else since the seeds were run.
    pub since_find: Duration,
    /// In the order of their discovery.
    pub bugs: Vec<BugSummary>,
    /// Unix seconds.
    pub started: u64,
    pub now: u64,
    /// Runs per second: over the last few seconds, and the last minute.
    pub recent_rate: f64,
    pub minute_rate: f64,
    /// The percentage of this session's time that went to anything but runs of the target.
    pub overhead: f64,
    /// Tokens from the target's code and comparisons.
    pub learned_tokens: usize,
    pub entries: usize,
    pub favoured: usize,
    pub found: usize,
    pub imported: usize,
    pub variable: usize,
    pub max_depth: u32,
    pub current_id: u32,
    pub pending_favoured: usize,
    pub pending: usize,
    pub crashes: usize,
    pub unconfirmed: usize,
    pub killed_runs: u64,
    pub heap: HeapFigures,
    pub hangs: usize,
    pub time_limit: Duration,
    pub slowest_entry: Duration,
    pub peak_memory: u64,
    pub cpu: Option<usize>,
    pub workers: usize,
    /// How many of them have died in this session.
    pub replaced_workers: u64,
    pub edges: usize,
    pub unstable_edges: usize,
    pub known_edges: usize,
    pub cached: usize,
    pub cached_bytes: usize,
    pub tracer: String,
    /// `None` without the observer.
    pub observer_dropped: Option<u64>,
    pub reset: String,
    /// The percentage of this session's runs that were restored in place, and the commonest reason against it.
    pub restored: f64,
    pub obstacle: Option<String>,
    pub traces_repeated: u64,
    pub traces_lost: u64,
}

impl Stats {
    /// Runs per second over the whole campaign.
    pub fn rate(&self) -> f64 {
        self.history.runs as f64 / self.history.run_time.as_secs_f64().max(0.001)
    }

    /// The percentage of hit edges that repeat.
    pub fn stability(&self) -> f64 {
        100.0 - 100.0 * self.unstable_edges as f64 / self.edges.max(1) as f64
    }

    /// The percentage of known edges that have been hit.
    pub fn coverage(&self) -> f64 {
        100.0 * self.edges as f64 / self.known_edges.max(1) as f64
    }

    pub(super) fn render(&self, banner: &str, command_line: &str) -> String {
        let history = &self.history;
        let time_in = |stage| history.stages[stage].time;
        let fuzz_time = history
            .run_time
            .saturating_sub(time_in(Stage::Calibrate) + time_in(Stage::Import) + time_in(Stage::Trim));
        let lines: &[(&str, &dyn Display)] = &[
            ("start_time", &self.started),
            ("last_update", &self.now),
            ("run_time", &history.run_time.as_secs()),
            ("fuzzer_pid", &std::process::id()),
            ("cycles_done", &history.cycles),
            ("cycles_wo_finds", &history.cycles_without_finds),
            ("time_wo_finds", &history.dry_spell.as_secs()),
            ("fuzz_time", &fuzz_time.as_secs()),
            ("calibration_time", &time_in(Stage::Calibrate).as_secs()),
            ("cmplog_time", &0),
            ("sync_time", &time_in(Stage::Import).as_secs()),
            ("trim_time", &time_in(Stage::Trim).as_secs()),
            ("execs_done", &history.runs),
            ("execs_per_sec", &format!("{:.2}", self.rate())),
            ("execs_ps_last_min", &format!("{:.2}", self.minute_rate)),
            ("corpus_count", &self.entries),
            ("corpus_favored", &self.favoured),
            ("corpus_found", &self.found),
            ("corpus_imported", &self.imported),
            ("corpus_variable", &self.variable),
            ("max_depth", &self.max_depth),
            ("cur_item", &self.current_id),
            ("pending_favs", &self.pending_favoured),
            ("pending_total", &self.pending),
            ("stability", &format!("{:.2}%", self.stability())),
            ("bitmap_cvg", &format!("{:.2}%", self.coverage())),
            ("saved_crashes", &self.crashes),
            ("saved_hangs", &self.hangs),
            ("last_find", &history.last_find),
            ("last_crash", &history.last_crash),
            ("last_hang", &history.last_hang),
            ("execs_since_crash", &(history.runs - history.runs_at_last_crash)),
            ("exec_timeout", &self.time_limit.as_millis()),
            ("slowest_exec_ms", &self.slowest_entry.as_millis()),
            ("peak_rss_mb", &(self.peak_memory >> 20)),
            ("cpu_affinity", &self.cpu.map_or(-1, |cpu| cpu as i64)),
            ("edges_found", &self.edges),
            ("total_edges", &self.known_edges),
            ("var_byte_count", &self.unstable_edges),
            ("havoc_expansion", &0),
            ("auto_dict_entries", &self.learned_tokens),
            ("testcache_size", &self.cached_bytes),
            ("testcache_count", &self.cached),
            ("testcache_evict", &0),
            ("afl_banner", &banner),
            ("afl_version", &concat!("ptfuzz-", env!("CARGO_PKG_VERSION"))),
            ("target_mode", &"default"),
            ("command_line", &command_line),
            ("total_tmout", &self.timeouts),
            ("workers", &self.workers),
            ("workers_replaced", &self.replaced_workers),
            ("tracer", &self.tracer),
            ("reset", &self.reset),
            ("restored_in_place", &format!("{:.2}%", self.restored)),
            ("restore_obstacle", &self.obstacle.as_deref().unwrap_or("none")),
            ("observer", &self.observer_dropped.map_or("none", |_| "ebpf")),
            ("observer_dropped", &self.observer_dropped.unwrap_or(0)),
            ("traces_repeated", &self.traces_repeated),
            ("traces_lost", &self.traces_lost),
            ("distinct_bugs", &self.bugs.len()),
            ("advice", &Vec::from_iter(advice::on(self).into_iter().map(|it| it.text)).join(" | ")),
            ("saved_unconfirmed", &self.unconfirmed),
            ("saved_memory_errors", &self.heap.errors),
            ("heap_checks", &self.heap.runs),
            ("heap_check_ms", &self.heap.time.as_millis()),
            ("heap_backlog", &self.heap.waiting),
            ("killed_runs", &self.killed_runs),
            ("fuzzer_overhead", &format!("{:.2}%", self.overhead)),
        ];
        // afl-whatsup puts each value between double quotes and runs the result as shell.
        let is_unsafe = |character: char| character.is_control() || "\"$`\\".contains(character);
        let mut text = String::new();
        let mut add = |key: &str, value: &dyn Display| {
            let _ = writeln!(text, "{key:<17} : {}", value.to_string().replace(is_unsafe, "_"));
        };
        lines.iter().for_each(|(key, value)| add(key, value));
        for (stage, tally) in history.stages.iter() {
            let figures = [tally.runs, tally.finds, tally.time.as_millis() as u64];
            stage_keys(stage).iter().zip(figures).for_each(|(key, figure)| add(key, &figure));
        }
        text
    }

    pub(super) fn plot_row(&self) -> String {
        let Self { history, current_id, entries, pending, pending_favoured, crashes, hangs, .. } = self;
        let Self { max_depth, recent_rate, edges, .. } = self;
        format!(
            "{}, {}, {current_id}, {entries}, {pending}, {pending_favoured}, {:.2}%, {crashes}, {hangs}, \
             {max_depth}, {recent_rate:.2}, {}, {edges}\n",
            history.run_time.as_secs(),
            history.cycles,
            self.coverage(),
            history.runs,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_history_survives_a_round_trip() {
        let [run_time, dry_spell] = [90, 4].map(Duration::from_secs);
        let history = History {
            run_time,
            stages: ByStage::from_fn(|stage| Tally {
                runs: stage as u64,
                finds: 2,
                time: Duration::from_millis(3),
            }),
            dry_spell,
            runs: 500,
            runs_at_last_crash: 6,
            cycles: 7,
            cycles_without_finds: 8,
            last_find: 9,
            last_crash: 10,
            last_hang: 11,
        };
        let parse = |text: &str| History::from_figures(&Figures::parse(text.as_bytes()));
        assert_eq!(parse(&Stats { history, ..Stats::default() }.render("a", "b")), history);
        assert_eq!(parse("execs_done : -3\nrun_time\n\0"), History::default());
    }

    #[test]
    fn no_value_can_become_shell_code() {
        let text = Stats::default().render("a", "x\"; $(y) `z` \\\nrun_time : 1\x1b");
        assert!(text.contains("\ncommand_line      : x_; _(y) _z_ __run_time : 1_\n"), "{text}");
    }

    #[test]
    fn a_plot_row_has_a_field_for_each_heading() {
        assert_eq!(Stats::default().plot_row().split(", ").count(), PLOT_HEADER.split(", ").count());
        let row = Stats { edges: 7, recent_rate: 2.5, ..Stats::default() }.plot_row();
        assert_eq!(PlotPoint::parse(&row), Some(PlotPoint { seconds: 0.0, edges: 7, rate: 2.5 }));
        assert_eq!([PLOT_HEADER, row.trim_end()].map(PlotPoint::parse), [None, None]);
    }
}
