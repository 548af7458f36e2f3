//! Shows instances, wherever they were read from.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::instance::Instance;
use crate::output::unix_time;
use crate::text::{self, grouped};

const HEADINGS: [&str; 12] = [
    "instance",
    "state",
    "time",
    "runs",
    "runs/s",
    "corpus",
    "edges",
    "stable",
    "bugs",
    "crashes",
    "hangs",
    "last find",
];
/// The columns before the figures, which are aligned to the left.
const WORD_COLUMNS: usize = 2;

#[derive(Serialize)]
pub struct Report {
    total: Total,
    instances: Vec<Instance>,
}

/// Only what can be added up: instances find the same edges and bugs.
#[derive(Serialize)]
struct Total {
    running: usize,
    runs: u64,
    /// Of those that are running.
    runs_per_second: f64,
    crashes: u64,
    hangs: u64,
}

impl Report {
    pub fn new(instances: Vec<Instance>) -> Self {
        let sum = |figure: fn(&Instance) -> u64| instances.iter().map(figure).fold(0, u64::saturating_add);
        let running = || instances.iter().filter(|instance| instance.running);
        let total = Total {
            running: running().count(),
            runs: sum(|instance| instance.runs),
            runs_per_second: running().fold(0.0, |sum, instance| sum + instance.runs_per_second),
            crashes: sum(|instance| instance.crashes),
            hangs: sum(|instance| instance.hangs),
        };
        Self { total, instances }
    }

    /// Hosts import each other's findings, so a sum would count each once for every host.
    pub fn of_fleet(hosts: Vec<Instance>) -> Self {
        let most = |figure: fn(&Instance) -> u64| hosts.iter().map(figure).max().unwrap_or(0);
        let (crashes, hangs) = (most(|host| host.crashes), most(|host| host.hangs));
        let Self { total, instances } = Self::new(hosts);
        Self { total: Total { crashes, hangs, ..total }, instances }
    }
}

fn row(instance: &Instance) -> [String; HEADINGS.len()] {
    let known = |figure: Option<String>| figure.unwrap_or("-".into());
    let ago = |time| format!("{} ago", text::span(Duration::from_secs(unix_time().saturating_sub(time))));
    let state = match instance.last_update {
        None if instance.running => "starting",
        _ if instance.running => "running",
        _ => "stopped",
    };
    [
        instance.name.clone(),
        state.into(),
        text::clock(Duration::from_secs(instance.seconds)),
        text::rough(instance.runs as f64),
        text::rough(instance.runs_per_second),
        grouped(instance.corpus),
        known(instance.edges.map(grouped)),
        known(instance.stability.map(|percent| format!("{:.0}%", percent.floor()))),
        known(instance.bugs.map(grouped)),
        grouped(instance.crashes),
        grouped(instance.hangs),
        known(instance.last_find.map(ago)),
    ]
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let rows =
            Vec::from_iter([HEADINGS.map(String::from)].into_iter().chain(self.instances.iter().map(row)));
        let widths: [usize; HEADINGS.len()] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max)
        });
        for row in &rows {
            let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
                if column < WORD_COLUMNS { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
            });
            writeln!(out, "{}", Vec::from_iter(cells).join("  "))?;
        }
        writeln!(out)?;
        for instance @ Instance { name, .. } in &self.instances {
            if let (Some(fuzzer), Some(target)) = (&instance.fuzzer, &instance.target) {
                let tracer = instance.tracer.as_ref().map_or_default(|it| format!(", tracer {it}"));
                writeln!(out, "{name}: {fuzzer} on {target}{tracer}")?;
            }
            instance.advice.iter().try_for_each(|advice| writeln!(out, "  advice: {advice}"))?;
        }
        if let count @ 2.. = self.instances.len() {
            let Total { running, runs, runs_per_second, crashes, hangs } = self.total;
            let [runs, rate] = [runs as f64, runs_per_second].map(text::rough);
            writeln!(
                out,
                "in all: {running} of {count} running at {rate}/s; runs {runs}, crashes {crashes}, hangs {hangs}"
            )?;
        }
        Ok(())
    }
}
