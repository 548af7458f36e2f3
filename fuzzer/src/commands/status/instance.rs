//! What is known of one fuzzer, and how it is read from a folder.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use crate::output::{Figures, find_instances};
use crate::text;

/// A figure that the fuzzer does not give is `None`. All text is printable.
#[derive(Serialize)]
pub struct Instance {
    pub name: String,
    pub running: bool,
    pub fuzzer: Option<String>,
    pub target: Option<String>,
    pub tracer: Option<String>,
    pub seconds: u64,
    pub runs: u64,
    /// Over the last minute while it runs, and over its whole life afterwards.
    pub runs_per_second: f64,
    pub corpus: u64,
    pub edges: Option<u64>,
    pub stability: Option<f64>,
    pub bugs: Option<u64>,
    pub crashes: u64,
    pub hangs: u64,
    /// Unix seconds.
    pub last_update: Option<u64>,
    pub last_find: Option<u64>,
    pub advice: Vec<String>,
    pub fuzzer_stats: BTreeMap<String, String>,
}

impl Instance {
    /// `name` is printable.
    pub fn new(name: String, figures: &Figures, running: bool) -> Self {
        let text = |key| figures.text(key).map(str::to_owned);
        // The second is the name that AFL 2.57b has for it.
        let count =
            |keys: [&str; 2]| keys.into_iter().find_map(|key| figures.count(key)).filter(|&it| it > 0);
        let since_start = figures.count("last_update").zip(figures.count("start_time"));
        let recent_rate = figures.decimal("execs_ps_last_min").filter(|&rate| running && rate > 0.0);
        let advice = figures.text("advice").unwrap_or_default().split(" | ");
        Self {
            name,
            running,
            fuzzer: text("afl_version")
                .map(|it| if it.starts_with("ptfuzz") { it } else { format!("AFL{it}") }),
            target: text("afl_banner"),
            tracer: text("tracer"),
            seconds: figures
                .count("run_time")
                .or(since_start.map(|(now, start)| now.saturating_sub(start)))
                .unwrap_or(0),
            runs: figures.count("execs_done").unwrap_or(0),
            runs_per_second: recent_rate.or(figures.decimal("execs_per_sec")).unwrap_or(0.0),
            corpus: count(["corpus_count", "paths_total"]).unwrap_or(0),
            edges: figures.count("edges_found"),
            stability: figures.decimal("stability"),
            bugs: figures.count("distinct_bugs"),
            crashes: count(["saved_crashes", "unique_crashes"]).unwrap_or(0),
            hangs: count(["saved_hangs", "unique_hangs"]).unwrap_or(0),
            last_update: figures.count("last_update"),
            last_find: count(["last_find", "last_path"]),
            advice: advice.filter(|text| !text.is_empty()).map(str::to_owned).collect(),
            fuzzer_stats: figures.all().clone(),
        }
    }
}

/// The instance at `folder`, or those in it. There is at least one.
pub fn read_all(folder: &Path) -> Result<Vec<Instance>> {
    let paths = find_instances(folder, "campaign", &["fuzzer_stats", "fuzzer_setup"])?;
    let name = |path: &Path| text::path(path.file_name().unwrap_or_default());
    Ok(paths.iter().map(|path| Instance::new(name(path), &Figures::read(path), is_locked(path))).collect())
}

/// A fuzzer locks its folder for as long as it lives. Its pid may be another's by now, or in a container.
fn is_locked(instance: &Path) -> bool {
    File::open(instance).is_ok_and(|folder| matches!(folder.try_lock_shared(), Err(TryLockError::WouldBlock)))
}
