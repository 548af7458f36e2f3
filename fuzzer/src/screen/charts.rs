//! A figure over the campaign's time, as a filled area.

use std::time::Duration;

use ratatui::prelude::*;
use ratatui::widgets::Sparkline;

use super::Timeline;
use super::view::{ACCENT, FAINT, frame};
use crate::output::PlotPoint;
use crate::text;

const LABEL_WIDTH: u16 = 7;
/// The steps between a chart's bottom and its top.
const RESOLUTION: f64 = 10_000.0;

pub struct Chart<'a> {
    title: &'static str,
    timeline: &'a Timeline,
    value: fn(&PlotPoint) -> f64,
    colour: Color,
    from_zero: bool,
}

impl<'a> Chart<'a> {
    pub fn edges(timeline: &'a Timeline) -> Self {
        let value = |point: &PlotPoint| point.edges as f64;
        Self { title: "edges over time", timeline, value, colour: ACCENT, from_zero: false }
    }

    pub fn speed(timeline: &'a Timeline) -> Self {
        Self {
            title: "runs a second",
            timeline,
            value: |point| point.rate,
            colour: Color::Blue,
            from_zero: true,
        }
    }
}

impl Widget for Chart<'_> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let inner = frame(self.title, FAINT, area, buffer);
        let [body, axis] = Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(inner);
        let columns = Layout::horizontal([Constraint::Length(LABEL_WIDTH), Constraint::Fill(1)]).spacing(1);
        let ([labels, plot], [_, axis]) = (columns.areas(body), columns.areas(axis));

        let values = self.timeline.sample(plot.width, self.value);
        let top = values.iter().copied().fold(1.0, f64::max);
        let least = values.iter().copied().fold(top, f64::min);
        // The seeds may bring most of the edges, and what matters is the growth since.
        let bottom =
            if self.from_zero || least == top { 0.0 } else { (least - (top - least) / 8.0).max(0.0).floor() };
        let heights =
            values.iter().map(|value| ((value - bottom) / (top - bottom) * RESOLUTION).round() as u64);
        Sparkline::default().data(heights).max(RESOLUTION as u64).style(self.colour).render(plot, buffer);

        for (value, row) in [(bottom, labels.rows().next_back()), (top, labels.rows().next())] {
            let label = if value < 1e6 { text::grouped(value as u64) } else { text::rough(value) };
            Line::styled(label, FAINT).right_aligned().render(row.unwrap_or_default(), buffer);
        }
        for (part, alignment) in [(0.0, Alignment::Left), (0.5, Alignment::Center), (1.0, Alignment::Right)] {
            let time = Duration::try_from_secs_f64(self.timeline.span() * part).unwrap_or_default();
            Line::from(Span::styled(text::clock(time), FAINT)).alignment(alignment).render(axis, buffer);
        }
    }
}
