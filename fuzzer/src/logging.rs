//! Log lines on stderr, which share the terminal with one progress line.

use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::ProgressBar;

const ERASE_LINE: &str = "\r\x1b[K";

static PROGRESS_SHOWN: AtomicBool = AtomicBool::new(false);

/// Sends `tracing` events to stderr.
pub fn init() {
    let stderr = || {
        erase_progress();
        Lines
    };
    let format = tracing_subscriber::fmt().without_time().with_target(false);
    // Reporting a failed write would panic when stderr is a closed pipe or a full disk.
    format.log_internal_errors(false).with_writer(stderr).init();
}

/// Replaces the progress line. Stderr must be a terminal.
pub fn show_progress(line: &str) {
    // With wrapping off, a narrow terminal cuts the line and does not scroll.
    let _ = io::stderr().write_all(format!("{ERASE_LINE}\x1b[?7l{line}\x1b[?7h").as_bytes());
    PROGRESS_SHOWN.store(true, Ordering::Relaxed);
}

/// Makes room for other output.
pub fn erase_progress() {
    if PROGRESS_SHOWN.swap(false, Ordering::Relaxed) {
        let _ = io::stderr().write_all(ERASE_LINE.as_bytes());
    }
}

static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Log lines go straight to stderr again once this is dropped.
pub struct Foreground;

/// Keeps log lines from running into `bar`.
pub fn write_above(bar: ProgressBar) -> Foreground {
    *BAR.lock().unwrap() = Some(bar);
    Foreground
}

impl Drop for Foreground {
    fn drop(&mut self) {
        *BAR.lock().unwrap() = None;
    }
}

struct Lines;

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let write = || io::stderr().write_all(line).map(|()| line.len());
        BAR.lock().unwrap().as_ref().map_or_else(write, |bar| bar.suspend(write))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
