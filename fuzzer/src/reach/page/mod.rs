//! The page. These types hold all that `page.html` shows, and the template escapes every value.

mod chart;
mod stuck;
mod tables;

use std::ffi::OsStr;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::time::Duration;

use forksrv::Target;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
use serde::Serialize;

use self::chart::Chart;
use self::stuck::Branch;
use self::tables::{ModuleRow, SourceTable};
use super::Reach;
use super::barriers::Barriers;
use super::functions::Share;
use super::lcov::Sources;
use super::operands::Seen;
use super::replay::Replay;
use crate::output::{Figures, History, SavedCampaign, Shelf, quote};
use crate::text;

const TEMPLATES: [(&str, &str); 3] = [
    ("page.html", include_str!("page.html")),
    ("style.css", include_str!("style.css")),
    ("script.js", include_str!("script.js")),
];
/// The terminal gets so many of the branches.
const SUMMARY_BRANCHES: usize = 5;

#[derive(Serialize)]
pub struct Page {
    program: String,
    command: String,
    /// The instances' folders.
    folders: Vec<String>,
    snapshot_at: Option<String>,
    runs: String,
    queue: usize,
    findings: usize,
    incomplete: usize,
    edges: usize,
    instructions: Share,
    functions: Share,
    /// All untaken branches, and the instructions behind them.
    barriers: usize,
    hidden: u64,
    chart: Chart,
    branches: Vec<Branch>,
    modules: Vec<ModuleRow>,
    sources: SourceTable,
}

impl Page {
    /// `operands` has one for each ranked barrier, or is empty.
    pub fn new(
        config: &forksrv::Config,
        campaigns: &[SavedCampaign],
        replay: &Replay,
        reach: &Reach,
        barriers: &Barriers,
        operands: &[Seen],
        sources: &Sources,
    ) -> Self {
        let Target { program, args, .. } = &config.target;
        let histories =
            Vec::from_iter(campaigns.iter().map(|it| History::from_figures(&Figures::read(it.path()))));
        let age = histories.iter().map(|history| history.run_time).max().unwrap_or(Duration::ZERO);
        let modules = tables::modules(reach, barriers);
        let queue = replay.inputs.partition_point(|input| input.shelf == Shelf::Queue);
        let word = |word: &OsStr| if word == "@@" { "@@".into() } else { quote(word) };
        let branches = barriers.ranked.iter().enumerate();
        Self {
            program: text::path(std::path::Path::new(program).file_name().unwrap_or_default()),
            command: Vec::from_iter([program].into_iter().chain(args).map(|it| word(it))).join(" "),
            folders: campaigns.iter().map(|campaign| text::path(campaign.path())).collect(),
            snapshot_at: config.snapshot_at.as_ref().map(ToString::to_string),
            runs: text::rough(histories.iter().map(|history| history.runs as f64).sum()),
            queue,
            findings: replay.inputs.len() - queue,
            incomplete: replay.incomplete,
            edges: replay.edges.len(),
            instructions: Share::sum(modules.iter().map(|module| module.instructions)),
            functions: Share::sum(modules.iter().map(|module| module.functions)),
            barriers: barriers.count,
            hidden: barriers.hidden,
            chart: Chart::of(replay, age),
            branches: branches.map(|(rank, it)| Branch::of(replay, reach, it, operands.get(rank))).collect(),
            modules,
            sources: SourceTable::of(sources),
        }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.add_filter("grouped", text::grouped);
        environment.add_filter("counted", text::counted);
        environment.add_filter("percent_of", percent);
        let mut render = || {
            TEMPLATES.into_iter().try_for_each(|(name, source)| environment.add_template(name, source))?;
            environment.get_template("page.html")?.render(Serde(self))
        };
        out.write_all(render().map_err(io::Error::other)?.as_bytes())
    }

    /// The gist, for a terminal.
    pub fn summary(&self) -> String {
        let share = |it: Share| format!("{} of {}", text::grouped(it.reached), text::grouped(it.all));
        let mut lines = format!(
            "{}, {}, {} functions, {} instructions ({}%)\n",
            text::counted(self.queue + self.findings, "input", "inputs"),
            text::counted(self.edges, "edge", "edges"),
            share(self.functions),
            share(self.instructions),
            percent(self.instructions.reached, self.instructions.all),
        );
        if !self.branches.is_empty() {
            lines += "untaken branches, by the instructions that they hide:\n";
        }
        for branch in self.branches.iter().take(SUMMARY_BRANCHES) {
            let source = branch.source.as_ref().map(|it| format!(", {}:{}", it.name, it.line));
            let Branch { place, function, only, shared, .. } = branch;
            let hidden = text::grouped(only + shared);
            let _ = writeln!(lines, "{hidden:>9}  {place} in {function}{}", source.unwrap_or_default());
        }
        lines
    }
}

/// To one decimal, and neither 0 nor 100 unless it is exactly that.
fn percent(part: u64, whole: u64) -> String {
    match part {
        0 => "0".into(),
        _ if part >= whole => "100".into(),
        _ => format!("{:.1}", (100.0 * part as f64 / whole as f64).clamp(0.1, 99.9)),
    }
}
