use std::time::Duration;

use ratatui::backend::TestBackend;
use ratatui::buffer::Buffer;
use ratatui::style::Color;

use super::*;
use crate::output::{BugSummary, PlotPoint};
use crate::stage::{Stage, Tally};

fn busy_campaign() -> Stats {
    let mut stats =
        Stats { is_fuzzing: true, tracer: "soft".into(), reset: "snapshot".into(), ..Stats::default() };
    (stats.edges, stats.known_edges, stats.unstable_edges) = (4812, 20_000, 962);
    (stats.entries, stats.found, stats.crashes, stats.recent_rate) = (1234, 1200, 3, 41_250.0);
    (stats.history.runs, stats.history.run_time) = (31_000_000, Duration::from_secs(754));
    stats.history.stages[Stage::Havoc] =
        Tally { runs: 29_000_000, finds: 987, time: Duration::from_secs(700) };
    stats.bugs = vec![BugSummary { kind: "SIGSEGV".into(), place: "parser+0x1a2b".into(), is_new: true }];
    stats
}

fn draw(title: &str, stats: &Stats, (width, height): (u16, u16), has_colour: bool) -> Buffer {
    let point = |(seconds, edges)| PlotPoint { seconds, edges, rate: 40_000.0 };
    let timeline = [(0.0, 100), (300.0, 4000), (754.0, 4812)].into_iter().map(point).collect();
    let log = [logging::Entry { is_warning: true, text: format!("a warning about {title}") }];
    let view = View { title, stats, timeline: &timeline, log: &log, has_colour };
    let mut terminal = ratatui::Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| frame.render_widget(view, frame.area())).unwrap();
    terminal.backend().buffer().clone()
}

fn text_of(buffer: &Buffer) -> String {
    let rows = buffer.content.chunks(buffer.area.width.into());
    rows.map(|row| row.iter().map(|cell| cell.symbol()).chain(["\n"]).collect::<String>()).collect()
}

#[test]
fn everything_fits_80_by_24() {
    let screen = text_of(&draw("parser @@", &busy_campaign(), (80, 24), true));
    let figures = ["parser @@", "0:12:34", "41,250/s", "31.0M runs", "4,812", "1,234", "3 crashes", "80.0%"];
    let panels =
        ["havoc", "987", "SIGSEGV parser+0x1a2b", "tracer soft", "narrow --cover", "a warning", "███"];
    for wanted in figures.into_iter().chain(panels) {
        assert!(screen.contains(wanted), "{wanted}\n{screen}");
    }
    assert!(!screen.contains("runs a second"));
}

#[test]
fn a_large_terminal_shows_more_and_a_small_one_the_headlines() {
    assert!(text_of(&draw("a", &busy_campaign(), (140, 45), true)).contains("runs a second"));
    let small = text_of(&draw("a", &busy_campaign(), (30, 6), true));
    assert!(small.contains("41,250/s") && small.contains("80.0%"), "{small}");
}

#[test]
fn no_size_or_figure_is_too_odd() {
    let mut huge = busy_campaign();
    (huge.history.runs, huge.history.run_time, huge.recent_rate) = (u64::MAX, Duration::MAX, f64::NAN);
    for stats in [Stats::default(), huge] {
        for width in [1, 2, 9, 69, 70, 111] {
            for height in [1, 2, 15, 16, 17, 19, 33] {
                let screen = text_of(&draw("a", &stats, (width, height), true));
                assert!(width < 9 || screen.starts_with(" ptfuzz"), "{screen}");
            }
        }
    }
}

#[test]
fn colour_can_be_turned_off() {
    let is_plain = |has_colour| {
        let buffer = draw("a", &busy_campaign(), (80, 24), has_colour);
        buffer.content.iter().all(|cell| (cell.fg, cell.bg) == (Color::Reset, Color::Reset))
    };
    assert!(is_plain(false) && !is_plain(true));
}

#[test]
fn no_control_character_reaches_the_terminal() {
    let (name, mut stats) = ("<script>$(id)\x1b]0;x\x07\u{9b}2J\r", busy_campaign());
    stats.bugs[0].place = name.into();
    let screen = text_of(&draw(name, &stats, (120, 30), true));
    assert_eq!(screen.matches("<script>$(id)").count(), 3, "{screen}");
    assert!(!screen.contains(|character: char| character.is_control() && character != '\n'), "{screen:?}");
}
