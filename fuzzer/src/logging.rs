//! Log lines on stderr, which they share with a progress bar or the screen.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

use indicatif::ProgressBar;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// How many lines the screen can look back on, and how many wait for it to close.
const RECENT: usize = 64;
const MAX_HELD: usize = 1000;

static LOG: Mutex<Log> = Mutex::new(Log { route: Route::Stderr, recent: VecDeque::new() });

struct Log {
    route: Route,
    recent: VecDeque<Entry>,
}

enum Route {
    Stderr,
    Above(ProgressBar),
    Held { lines: Vec<String>, dropped: usize },
    Forward(Box<dyn Fn(String) + Send>),
}

/// The first line of a message.
#[derive(Clone, PartialEq)]
pub struct Entry {
    pub is_warning: bool,
    pub text: String,
}

/// Sends `tracing` events to stderr.
pub fn init() {
    let format = tracing_subscriber::fmt().without_time().with_target(false);
    // Its lines quote URLs and servers' answers, which may hold credentials.
    let filter = Targets::new().with_default(LevelFilter::INFO).with_target("object_store", LevelFilter::OFF);
    // Reporting a failed write would panic when stderr is a closed pipe or a full disk.
    format.log_internal_errors(false).with_writer(|| Writer).finish().with(filter).init();
}

fn log() -> MutexGuard<'static, Log> {
    LOG.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The latest messages, oldest first.
pub fn recent() -> Vec<Entry> {
    log().recent.iter().cloned().collect()
}

/// Something else has the terminal. Once this is dropped, lines go straight to stderr, the held ones first.
pub struct Foreground(());

/// Keeps log lines from running into `bar`.
pub fn write_above(bar: ProgressBar) -> Foreground {
    log().route = Route::Above(bar);
    Foreground(())
}

/// Keeps log lines back.
pub fn hold() -> Foreground {
    log().route = Route::Held { lines: Vec::new(), dropped: 0 };
    Foreground(())
}

/// Gives every further line to `send`, for another process to [`relay`].
pub fn forward(send: impl Fn(String) + Send + 'static) {
    log().route = Route::Forward(Box::new(send));
}

/// Logs another process's line, unless it repeats a recent one: workers that start alike have the same to say.
pub fn relay(line: &str) {
    let is_repeat = Entry::of(line).is_some_and(|entry| log().recent.contains(&entry));
    if !is_repeat {
        let _ = Writer.write_all(line.as_bytes());
    }
}

impl Entry {
    fn of(line: &str) -> Option<Self> {
        let (level, message) = line.trim_start().split_once(' ')?;
        Some(Self {
            is_warning: level != "INFO",
            text: message.lines().next().unwrap_or_default().to_owned(),
        })
    }
}

impl Drop for Foreground {
    fn drop(&mut self) {
        let mut log = log();
        if let Route::Held { mut lines, dropped } = std::mem::replace(&mut log.route, Route::Stderr) {
            lines.extend((dropped > 0).then(|| format!("and {dropped} more lines\n")));
            let _ = io::stderr().write_all(lines.concat().as_bytes());
        }
    }
}

/// Gets each event in one write, as `LEVEL message`.
struct Writer;

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (line, mut log) = (String::from_utf8_lossy(bytes), log());
        if let Some(entry) = Entry::of(&line) {
            if log.recent.len() == RECENT {
                log.recent.pop_front();
            }
            log.recent.push_back(entry);
        }
        match &mut log.route {
            Route::Stderr => io::stderr().write_all(bytes)?,
            Route::Above(bar) => bar.suspend(|| io::stderr().write_all(bytes))?,
            Route::Held { lines, .. } if lines.len() < MAX_HELD => lines.push(line.into_owned()),
            Route::Held { dropped, .. } => *dropped += 1,
            Route::Forward(send) => send(line.into_owned()),
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
