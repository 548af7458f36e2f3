//! Edges over time, from the times in the names of the inputs that found them.

use std::fmt::Write;
use std::time::Duration;

use serde::Serialize;

use crate::output::Shelf;
use crate::reach::replay::Replay;
use crate::text;

/// The width and height of the drawing, which the page stretches.
const SIZE: u64 = 1000;
/// The steps of the time axis, in seconds. Longer ones are round numbers of days.
const TIME_STEPS: [u64; 15] = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 43_200];
const DAY: u64 = 86_400;
const MAX_TICKS: u64 = 5;

#[derive(Serialize)]
pub struct Chart {
    /// An SVG path.
    line: String,
    /// Each position counts from the origin, out of [`SIZE`].
    time_ticks: Vec<(u64, String)>,
    edge_ticks: Vec<(u64, String)>,
    crashes: Vec<u64>,
    age: String,
    last_edge: String,
    seed_edges: usize,
    /// Those of the second half of the time.
    late_edges: usize,
}

impl Chart {
    pub fn of(replay: &Replay, age: Duration) -> Self {
        let mut times = Vec::from_iter(replay.edges.iter().map(|(_, discovery)| discovery.millis));
        times.sort_unstable();
        let edges_at = |millis| times.partition_point(|&time| time <= millis);
        // The statistics of a running campaign lag behind its files.
        let latest = replay.inputs.iter().map(|input| input.millis).max().unwrap_or(0);
        let span = latest.max(age.as_millis().try_into().unwrap_or(u64::MAX)).clamp(1000, u64::MAX / SIZE);

        let edge_step = round_step(times.len() as u64);
        let top = (times.len() as u64).max(1).next_multiple_of(edge_step);
        let height = |x| SIZE - edges_at(span * x / SIZE) as u64 * SIZE / top;
        let mut line = format!("M0 {}", height(0));
        for x in (1..=SIZE).filter(|&x| height(x) != height(x - 1)) {
            let _ = write!(line, "H{x}V{}", height(x));
        }

        let seconds = span / 1000;
        let time_step = TIME_STEPS.into_iter().find(|step| step * MAX_TICKS >= seconds);
        let time_step = time_step.unwrap_or_else(|| DAY * round_step(seconds.div_ceil(DAY)));
        let (length, unit) = [(DAY, "d"), (3600, "h"), (60, "min")]
            .into_iter()
            .find(|unit| time_step >= unit.0)
            .unwrap_or((1, "s"));
        let time_ticks = (0..=seconds).step_by(time_step as usize);
        let crashes = replay.inputs.iter().filter(|input| input.shelf == Shelf::Crashes);
        let mut crashes = Vec::from_iter(crashes.map(|input| input.millis.min(span) * SIZE / span));
        crashes.dedup();
        Self {
            line: format!("{line}H{SIZE}"),
            time_ticks: time_ticks
                .map(|at| (at * 1000 * SIZE / span, format!("{} {unit}", at / length)))
                .collect(),
            edge_ticks: (0..=top)
                .step_by(edge_step as usize)
                .map(|at| (at * SIZE / top, text::grouped(at)))
                .collect(),
            crashes,
            age: text::clock(Duration::from_millis(span)),
            last_edge: text::clock(Duration::from_millis(times.last().copied().unwrap_or(0))),
            seed_edges: edges_at(0),
            late_edges: times.len() - edges_at(span / 2),
        }
    }
}

/// The least of 1, 2, 5, 10, 20 and so on that covers `range` in [`MAX_TICKS`] steps.
fn round_step(range: u64) -> u64 {
    let mut steps = (0..18).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
    steps.find(|step| step * MAX_TICKS >= range).unwrap_or(range)
}
