//! The parts of the screen that are text.

use std::cmp::Reverse;
use std::time::Duration;

use ratatui::layout::Constraint::{Fill, Length};
use ratatui::prelude::*;
use ratatui::widgets::{Row, Table};

use super::view::{ACCENT, FAINT, frame};
use crate::advice::{self, Advice};
use crate::logging;
use crate::output::Stats;
use crate::stage::{Stage, Tally};
use crate::text::{self, counted, grouped, rough};

/// From this width on, each stage has a bar for its share of the time.
const STAGE_BARS_WIDTH: u16 = 40;

pub fn header(title: &str, stats: &Stats, area: Rect, buffer: &mut Buffer) {
    let phase = if stats.is_fuzzing {
        format!("cycle {}", stats.history.cycles + 1)
    } else {
        "running the seeds".into()
    };
    let time = Line::from_iter([
        Span::styled(format!(" {phase}  "), FAINT),
        text::clock(stats.history.run_time).bold(),
        " ".into(),
    ]);
    let name = Line::from_iter([" ptfuzz ".fg(ACCENT).reversed().bold(), " ".into(), title.bold()]);
    left_and_right(name, time, area, buffer);
}

pub fn footer(stats: &Stats, area: Rect, buffer: &mut Buffer) {
    let fact = |name, value: String| [Span::styled(name, FAINT), value.into()];
    let facts = [
        fact(" tracer ", stats.tracer.clone()),
        fact("  reset ", stats.reset.clone()),
        fact("  limit ", format!("{} ms", stats.time_limit.as_millis())),
        fact("  memory ", format!("{} MB", stats.peak_memory >> 20)),
    ];
    let hint = Line::from_iter([" Ctrl-C".into(), Span::styled(" stops ", FAINT)]);
    left_and_right(facts.into_iter().flatten().collect(), hint, area, buffer);
}

fn left_and_right(left: Line, right: Line, area: Rect, buffer: &mut Buffer) {
    let right_width = if usize::from(area.width) >= 2 * right.width() { right.width() as u16 } else { 0 };
    let [left_area, right_area] = Layout::horizontal([Fill(1), Length(right_width)]).areas(area);
    left.render(left_area, buffer);
    right.render(right_area, buffer);
}

/// A headline figure, with two lines about it.
struct Tile {
    name: &'static str,
    value: Span<'static>,
    notes: [String; 2],
}

fn headlines(stats: &Stats) -> [Tile; 5] {
    let last_find = match stats.history.last_find {
        0 => "no finds yet".into(),
        time => format!("new {} ago", text::span(Duration::from_secs(stats.now.saturating_sub(time)))),
    };
    let stability = if stats.stability() < advice::LEAST_STABILITY { Color::Yellow } else { Color::Green };
    let bugs = grouped(stats.bugs.len() as u64);
    [
        Tile {
            name: "speed",
            value: format!("{}/s", grouped(stats.recent_rate as u64)).into(),
            notes: [
                format!("{} runs", rough(stats.history.runs as f64)),
                format!("mean {}/s", rough(stats.rate())),
            ],
        },
        Tile {
            name: "edges",
            value: grouped(stats.edges as u64).fg(ACCENT),
            notes: [
                format!("{:.1}% of all", stats.coverage()),
                format!("{} known", rough(stats.known_edges as f64)),
            ],
        },
        Tile {
            name: "corpus",
            value: grouped(stats.entries as u64).into(),
            notes: [format!("{} favoured", rough(stats.favoured as f64)), last_find],
        },
        Tile {
            name: "bugs",
            value: if stats.bugs.is_empty() { bugs.into() } else { bugs.red() },
            notes: [counted(stats.crashes, "crash", "crashes"), counted(stats.hangs, "hang", "hangs")],
        },
        Tile {
            name: "stability",
            value: format!("{:.1}%", (stats.stability() * 10.0).floor() / 10.0).fg(stability),
            notes: [
                format!("{} unstable", rough(stats.unstable_edges as f64)),
                format!("{} timed out", rough(stats.timeouts as f64)),
            ],
        },
    ]
}

pub fn tiles(stats: &Stats, area: Rect, buffer: &mut Buffer) {
    let areas: [Rect; 5] = Layout::horizontal([Fill(1); 5]).areas(area);
    for (Tile { name, value, notes }, area) in headlines(stats).into_iter().zip(areas) {
        let mut inside = frame(name, FAINT, area, buffer);
        // At 80 columns, the longest notes need the margin too.
        inside.width += 1;
        let [first, second] = notes.map(|note| Line::styled(note, FAINT));
        Text::from_iter([value.bold().into(), first, second]).render(inside, buffer);
    }
}

/// The whole campaign, for a very small terminal.
pub fn digest(stats: &Stats, area: Rect, buffer: &mut Buffer) {
    let figures = headlines(stats).map(|Tile { name, value, notes }| {
        let notes = Span::styled(format!("  {}", notes.join(", ")), FAINT);
        Line::from_iter([Span::styled(format!("{name:<10}"), FAINT), value.bold(), notes])
    });
    let advice = advice_lines(&advice::on(stats), area.width.into());
    Text::from_iter(figures.into_iter().chain(advice)).render(area, buffer);
}

pub fn advice_lines(all: &[Advice], width: usize) -> Vec<Line<'static>> {
    let mut lines = Vec::new();
    for advice in all {
        let mut line = Line::from("!".yellow().bold());
        for word in advice.text.split(' ') {
            if line.width() + 1 + word.len() > width {
                lines.push(std::mem::replace(&mut line, Line::from(" ")));
            }
            line.push_span(format!(" {word}"));
        }
        lines.push(line);
    }
    lines
}

/// The stages that have run, the busiest first.
pub fn busy_stages(stats: &Stats) -> Vec<(Stage, &Tally)> {
    let mut stages: Vec<_> = stats.history.stages.iter().filter(|(_, tally)| tally.runs > 0).collect();
    stages.sort_by_key(|(_, tally)| Reverse(tally.time));
    stages
}

pub fn stages(stats: &Stats, area: Rect, buffer: &mut Buffer) {
    let (inside, stages) = (frame("stages", FAINT, area, buffer), busy_stages(stats));
    let total = stages.iter().map(|(_, tally)| tally.time.as_secs_f64()).sum::<f64>().max(f64::MIN_POSITIVE);
    let bar_width = inside.width.checked_sub(STAGE_BARS_WIDTH).map_or(0, |more| 8 + more);
    let right = |text: String| Line::from(text).right_aligned();
    let rows = stages.iter().map(|(stage, tally)| {
        let share = tally.time.as_secs_f64() / total;
        let filled = (share * f64::from(bar_width)).round() as usize;
        let rest = Span::styled("─".repeat(usize::from(bar_width).saturating_sub(filled)), FAINT);
        let time =
            Line::from_iter(["━".repeat(filled).fg(ACCENT), rest, format!("{:3.0}%", share * 100.0).into()]);
        Row::new([
            stage.name().into(),
            time,
            right(rough(tally.runs as f64)),
            right(rough(tally.finds as f64)),
        ])
    });
    let heading = Row::new(["", "time", "runs", "finds"].map(|name| right(name.into()))).style(FAINT);
    let figure = Length(5 + u16::from(bar_width > 0));
    let widths = [Fill(1), Length(bar_width + 4), figure, figure];
    Widget::render(Table::new(rows, widths).header(heading), inside, buffer);
}

/// The distinct bugs, the latest first.
pub fn bugs(stats: &Stats, area: Rect, buffer: &mut Buffer) {
    let inside = frame("bugs", Color::Red.into(), area, buffer);
    let lines = stats.bugs.iter().rev().take(inside.height.into()).map(|bug| {
        let kind = Span::from(&bug.kind).red();
        Line::from_iter([if bug.is_new { kind.bold() } else { kind }, " ".into(), Span::from(&bug.place)])
    });
    Text::from_iter(lines).render(inside, buffer);
}

pub fn details(stats: &Stats, area: Rect, buffer: &mut Buffer) {
    let rows = [
        ("entries not yet fuzzed", grouped(stats.pending as u64)),
        ("longest line of descent", stats.max_depth.to_string()),
        ("tokens learned", grouped(stats.learned_tokens as u64)),
        ("runs restored in place", format!("{:.1}%", stats.restored)),
        ("time outside the target", format!("{:.1}%", stats.overhead)),
        ("longest wait for a find", text::span(stats.history.dry_spell)),
        if stats.workers > 1 {
            ("workers", stats.workers.to_string())
        } else {
            ("core", stats.cpu.map_or("any".into(), |cpu| cpu.to_string()))
        },
    ];
    let inside = frame("details", FAINT, area, buffer);
    for ((name, value), row) in rows.into_iter().zip(inside.rows()) {
        left_and_right(Line::styled(name, FAINT), value.into(), row, buffer);
    }
}

pub fn log(entries: &[logging::Entry], area: Rect, buffer: &mut Buffer) {
    let inside = frame("log", FAINT, area, buffer);
    let latest = &entries[entries.len().saturating_sub(inside.height.into())..];
    let lines = latest.iter().map(|entry| {
        Line::styled(&*entry.text, if entry.is_warning { Color::Yellow.into() } else { Style::new() })
    });
    Text::from_iter(lines).render(inside, buffer);
}
