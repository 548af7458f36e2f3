//! The screen's layout at every size.

use ratatui::layout::Constraint::{Fill, Length};
use ratatui::prelude::*;
use ratatui::widgets::{Block, BorderType, Padding};

use super::charts::Chart;
use super::{Timeline, panels};
use crate::output::Stats;
use crate::{advice, logging};

/// Only the terminal's own palette is used, so that the screen suits a light background as well as a dark one.
pub const ACCENT: Color = Color::Cyan;
pub const FAINT: Style = Style::new().add_modifier(Modifier::DIM);

/// Below this there is room for plain lines only.
const LEAST_SIZE: Size = Size::new(70, 16);
const TILE_ROWS: u16 = 5;
const BORDER_ROWS: u16 = 2;
const LEAST_CHART_ROWS: u16 = 7;
/// From this height on, the charts' column has the speed too.
const TWO_CHART_ROWS: u16 = 17;

/// Everything that is on the screen.
pub struct View<'a> {
    pub title: &'a str,
    pub stats: &'a Stats,
    pub timeline: &'a Timeline,
    pub log: &'a [logging::Entry],
    pub has_colour: bool,
}

impl Widget for View<'_> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let [header, body] = Layout::vertical([Length(1), Fill(1)]).areas(area);
        panels::header(self.title, self.stats, header, buffer);
        if area.width < LEAST_SIZE.width || area.height < LEAST_SIZE.height {
            panels::digest(self.stats, body, buffer);
        } else {
            self.render_panels(body, buffer);
        }
        if !self.has_colour {
            buffer.set_style(area, Style::new().fg(Color::Reset).bg(Color::Reset));
        }
    }
}

impl View<'_> {
    fn render_panels(&self, area: Rect, buffer: &mut Buffer) {
        let [tiles, body, footer] = Layout::vertical([Length(TILE_ROWS), Fill(1), Length(1)]).areas(area);
        panels::tiles(self.stats, tiles, buffer);
        panels::footer(self.stats, footer, buffer);

        // Advice comes before the log, and the chart keeps its least height.
        let advice = panels::advice_lines(&advice::on(self.stats), inside_width(body));
        let spare = body.height.saturating_sub(LEAST_CHART_ROWS);
        let advice_rows = boxed_rows(advice.len(), spare);
        let log_rows = boxed_rows(self.log.len(), (spare - advice_rows).min((body.height / 4).max(5)));
        let [middle, advice_area, log] =
            Layout::vertical([Fill(1), Length(advice_rows), Length(log_rows)]).areas(body);
        Text::from(advice).render(frame("advice", Color::Yellow.into(), advice_area, buffer), buffer);
        panels::log(self.log, log, buffer);

        let [charts, side] = Layout::horizontal([Fill(3), Fill(2)]).areas(middle);
        let speed_rows = if charts.height >= TWO_CHART_ROWS { charts.height * 3 / 8 } else { 0 };
        let [edges, speed] = Layout::vertical([Fill(1), Length(speed_rows)]).areas(charts);
        Chart::edges(self.timeline).render(edges, buffer);
        Chart::speed(self.timeline).render(speed, buffer);

        self.render_side(side, buffer);
    }

    /// The bugs get up to half, the stages what they need, and the details any room that is left.
    fn render_side(&self, area: Rect, buffer: &mut Buffer) {
        let bug_rows = boxed_rows(self.stats.bugs.len(), area.height / 2);
        let room = area.height - bug_rows;
        let stage_rows = boxed_rows(1 + panels::busy_stages(self.stats).len(), room);
        let detail_rows = if room - stage_rows > BORDER_ROWS { room - stage_rows } else { 0 };
        let [stages, details, bugs] =
            Layout::vertical([Fill(1), Length(detail_rows), Length(bug_rows)]).areas(area);
        panels::stages(self.stats, stages, buffer);
        panels::details(self.stats, details, buffer);
        panels::bugs(self.stats, bugs, buffer);
    }
}

/// The height of a box for `lines`, within `room`. Zero if it would be empty.
fn boxed_rows(lines: usize, room: u16) -> u16 {
    let lines = lines.min(room.saturating_sub(BORDER_ROWS).into()) as u16;
    if lines == 0 { 0 } else { lines + BORDER_ROWS }
}

fn outline() -> Block<'static> {
    Block::bordered().border_type(BorderType::Rounded).padding(Padding::horizontal(1))
}

fn inside_width(area: Rect) -> usize {
    outline().inner(area).width.into()
}

/// Draws a box, and returns its inside.
pub fn frame(title: &str, border: Style, area: Rect, buffer: &mut Buffer) -> Rect {
    let block = outline().border_style(border).title(Span::from(format!(" {title} ")).not_dim());
    let inside = block.inner(area);
    block.render(area, buffer);
    inside
}
