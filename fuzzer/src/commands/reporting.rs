//! How a campaign tells of itself: while it runs, when it ends, and by its exit status.

use std::ffi::{OsStr, OsString};
use std::fmt::Write as _;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use clap::builder::FalseyValueParser;
use forksrv::Target;
use tracing::warn;

use crate::output::{OutputFolder, Shelf, Stats, quote, quote_all};
use crate::screen::Monitor;
use crate::{advice, text};

/// As from `showmap`; 1 is an error.
const FOUND_A_BUG: u8 = 2;
/// The summary names at most so many.
const LISTED_BUGS: usize = 10;

#[derive(clap::Args)]
#[command(next_help_heading = "Reporting")]
pub struct Reporting {
    /// Print log lines even on a terminal
    #[arg(long, env = "AFL_NO_UI", value_parser = FalseyValueParser::new())]
    no_screen: bool,
    /// The campaign's name on the screen and in the statistics [default: the target]
    #[arg(short = 'T', value_name = "TEXT")]
    pub banner: Option<OsString>,
    /// Run this shell command when new crashes have been saved
    #[arg(short = 'I', value_name = "COMMAND")]
    on_crash: Option<OsString>,
    /// Exit with status 2 if this session finds a bug that the output folder did not have
    #[arg(long)]
    fail_on_bug: bool,
}

/// Takes the figures of a running campaign. Dropping it gives the terminal back.
pub struct Watcher<'a> {
    monitor: Monitor,
    on_crash: Option<&'a OsStr>,
    crashes: usize,
}

impl Reporting {
    pub fn watch(&self, target: &Target, folder: &OutputFolder) -> io::Result<Watcher<'_>> {
        let name = Path::new(&target.program).file_name().unwrap_or_default();
        let command = Vec::from_iter([name].into_iter().chain(target.args.iter().map(OsString::as_os_str)));
        let title = text::path(self.banner.clone().unwrap_or_else(|| command.join(OsStr::new(" "))));
        Ok(Watcher {
            monitor: Monitor::start(title, folder.plot().into_iter().collect(), !self.no_screen)?,
            on_crash: self.on_crash.as_deref(),
            crashes: folder.count(Shelf::Crashes),
        })
    }

    /// Prints what was found and what to do next. `root` is the user's `-o`.
    pub fn conclude(&self, stats: &Stats, folder: &OutputFolder, root: &Path) -> ExitCode {
        // The campaign has succeeded even if nobody is reading.
        let _ = io::stdout().write_all(summary(stats, folder, root).as_bytes());
        let has_failed = self.fail_on_bug && stats.bugs.iter().any(|bug| bug.is_new);
        if has_failed { FOUND_A_BUG.into() } else { ExitCode::SUCCESS }
    }
}

impl Watcher<'_> {
    pub fn show(&mut self, stats: Stats) {
        let has_new_crash = stats.crashes > std::mem::replace(&mut self.crashes, stats.crashes);
        self.monitor.show(stats);
        if let Some(command) = self.on_crash.filter(|_| has_new_crash) {
            let mut shell = Command::new("sh");
            // Not through pipes, which a job that the command leaves running would keep open.
            shell.arg("-c").arg(command).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
            match shell.status() {
                Ok(status) if status.success() => {}
                Ok(status) => warn!("the command of -I failed ({status})"),
                Err(error) => warn!("cannot run the command of -I: {error}"),
            }
        }
    }
}

fn summary(stats: &Stats, folder: &OutputFolder, root: &Path) -> String {
    let mut lines = format!(
        "{} runs in {:.1} s ({:.0}/s), {} edges, {:.2}% stable\n",
        stats.history.runs,
        stats.history.run_time.as_secs_f64(),
        stats.rate(),
        stats.edges,
        stats.stability(),
    );
    for shelf in Shelf::ALL {
        let title = if shelf == Shelf::Queue { "corpus" } else { shelf.name() };
        let _ = match folder.count(shelf) {
            0 if matches!(shelf, Shelf::Crashes | Shelf::Hangs) => writeln!(lines, "{title}: 0"),
            0 => continue,
            count => writeln!(lines, "{title}: {count} in {}", text::path(folder.path(shelf))),
        };
    }
    if let waiting @ 1.. = stats.heap.waiting {
        let _ = writeln!(lines, "entries with no heap check yet: {waiting}; resuming goes on with them");
    }
    if !stats.bugs.is_empty() {
        let new = stats.bugs.iter().filter(|bug| bug.is_new).count();
        let _ = writeln!(lines, "bugs: {}, {new} of them new", stats.bugs.len());
    }
    for bug in stats.bugs.iter().rev().take(LISTED_BUGS) {
        let _ = writeln!(lines, "  {} at {}{}", bug.kind, bug.place, if bug.is_new { " (new)" } else { "" });
    }
    for advice in advice::on(stats) {
        let _ = writeln!(lines, "advice: {}", advice.text);
    }
    let _ = writeln!(lines, "to see where it is stuck: ptfuzz cov {}", quote(root));
    let _ = if stats.bugs.is_empty() && stats.crashes == 0 {
        writeln!(lines, "next, to carry on: {}", quote_all(std::env::args_os()))
    } else {
        writeln!(lines, "next: ptfuzz triage {}", quote(root))
    };
    lines
}
