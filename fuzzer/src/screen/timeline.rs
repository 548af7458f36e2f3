//! Edges and speed over the whole campaign, in bounded memory.

use crate::output::{PlotPoint, Stats};

/// With more points than this, every second one goes.
const MAX_POINTS: usize = 2048;

#[derive(Default)]
pub struct Timeline {
    /// By rising time.
    points: Vec<PlotPoint>,
}

impl FromIterator<PlotPoint> for Timeline {
    fn from_iter<T: IntoIterator<Item = PlotPoint>>(points: T) -> Self {
        let mut timeline = Self::default();
        points.into_iter().for_each(|point| timeline.push(point));
        timeline
    }
}

impl Timeline {
    pub(super) fn add(&mut self, stats: &Stats) {
        // While a resumed campaign reads its queue, the edges climb from nothing again.
        if stats.is_fuzzing {
            let seconds = stats.history.run_time.as_secs_f64();
            self.push(PlotPoint { seconds, edges: stats.edges as u64, rate: stats.recent_rate });
        }
    }

    fn push(&mut self, point: PlotPoint) {
        // The last point is always the latest, and stays only once it is far enough from the one before.
        if let [.., before, last] = self.points[..]
            && last.seconds - before.seconds < point.seconds / MAX_POINTS as f64
        {
            self.points.pop();
        }
        // A session that was killed may have plotted more than its statistics tell.
        self.points.truncate(self.points.partition_point(|earlier| earlier.seconds <= point.seconds));
        if self.points.len() == MAX_POINTS {
            self.points = self.points.iter().copied().step_by(2).collect();
        }
        self.points.push(point);
    }

    /// The seconds that it spans.
    pub(super) fn span(&self) -> f64 {
        self.points.last().map_or(0.0, |point| point.seconds)
    }

    /// `value` at the end of each of `columns` equal spans of time.
    pub(super) fn sample(&self, columns: u16, value: impl Fn(&PlotPoint) -> f64) -> Vec<f64> {
        let at = |seconds: f64| {
            let next = self.points.partition_point(|point| point.seconds < seconds);
            let after = self.points.get(next).or(self.points.last())?;
            let before = &self.points[next.saturating_sub(1)];
            let length = after.seconds - before.seconds;
            let part = if length > 0.0 { (seconds - before.seconds) / length } else { 1.0 };
            Some(value(before) + (value(after) - value(before)) * part)
        };
        (1..=columns).filter_map(|column| at(self.span() * f64::from(column) / f64::from(columns))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_campaign_keeps_its_shape_in_few_points() {
        let point = |second: u64| PlotPoint { seconds: second as f64, edges: second.min(300_000), rate: 0.0 };
        let timeline: Timeline = (0..=1_000_000).map(point).collect();
        assert!(timeline.points.len() <= MAX_POINTS);
        let edges = timeline.sample(5, |point| point.edges as f64);
        assert_eq!(
            Vec::from_iter(edges.iter().map(|edges| (edges / 1e5).round())),
            [2.0, 3.0, 3.0, 3.0, 3.0]
        );
    }
}
