//! The progress bar of long commands. It is on stderr, and silent unless that is a terminal.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::logging::{self, Foreground};

const REDRAWS_PER_SECOND: u8 = 8;

/// Shows until it is dropped. Log lines appear above it. There is one at a time.
pub struct Progress {
    bar: ProgressBar,
    _foreground: Foreground,
}

impl Progress {
    /// A bar for `total` steps.
    pub fn new(title: &'static str, total: usize) -> Self {
        Self::with_template(
            title,
            Some(total as u64),
            "{prefix} {bar:24} {pos}/{len}, {eta} left  {wide_msg}",
        )
    }

    /// A count of steps whose number is not known.
    pub fn open_ended(title: &'static str) -> Self {
        Self::with_template(title, None, "{prefix} {pos} in {elapsed}  {wide_msg}")
    }

    fn with_template(title: &'static str, total: Option<u64>, template: &str) -> Self {
        let style = ProgressStyle::with_template(template).expect("the templates are constants");
        let bar =
            ProgressBar::with_draw_target(total, ProgressDrawTarget::stderr_with_hz(REDRAWS_PER_SECOND))
                .with_style(style.progress_chars("━╸─"))
                .with_prefix(title);
        Self { _foreground: logging::write_above(bar.clone()), bar }
    }

    pub fn advance(&self, steps: usize) {
        self.bar.inc(steps as u64);
    }

    /// Puts printable text after the bar.
    pub fn note(&self, text: String) {
        self.bar.set_message(text);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
