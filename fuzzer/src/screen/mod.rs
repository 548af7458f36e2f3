//! What the user sees of a running campaign: the screen on a terminal, and log lines elsewhere.
//!
//! A [`Monitor`] knows nothing but the [`Stats`] that it is handed. The screen is drawn on a thread of its
//! own, so that a slow terminal never holds up the loop and a slow run never freezes the screen.

mod charts;
mod panels;
mod terminal;
#[cfg(test)]
mod tests;
mod timeline;
mod view;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{env, io};

use signal_hook::consts::{SIGCONT, SIGQUIT, SIGTSTP};
use tracing::{info, warn};

use self::terminal::Terminal;
pub use self::timeline::Timeline;
use self::view::View;
use crate::output::Stats;
use crate::{advice, logging, text};

/// How soon the screen answers Ctrl-Z or a new size.
const POLL_PERIOD: Duration = Duration::from_millis(100);
/// Log lines come at twice the last interval, from the first of these to the second.
const LOG_PERIODS: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(60));

/// Shows figures until it is dropped, which gives the terminal back.
pub struct Monitor(Outlet);

enum Outlet {
    Lines(Lines),
    Screen { sender: Option<SyncSender<Stats>>, thread: Option<JoinHandle<()>> },
}

impl Monitor {
    /// `title` is printable, and `timeline` has the earlier sessions. The screen opens with the first figures.
    pub fn start(title: String, timeline: Timeline, wants_screen: bool) -> io::Result<Self> {
        if !wants_screen || !terminal::is_capable() {
            return Ok(Self(Outlet::Lines(Lines::new())));
        }
        let (sender, receiver) = mpsc::sync_channel(1);
        let signals = Signals::catch()?;
        let thread = thread::Builder::new().name("screen".into());
        let thread = thread.spawn(move || keep_screen(&receiver, &title, timeline, &signals))?;
        Ok(Self(Outlet::Screen { sender: Some(sender), thread: Some(thread) }))
    }

    /// Never waits for the screen.
    pub fn show(&mut self, stats: Stats) {
        match &mut self.0 {
            Outlet::Lines(lines) => lines.show(&stats),
            Outlet::Screen { sender: Some(sender), .. } => _ = sender.try_send(stats),
            Outlet::Screen { sender: None, .. } => {}
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if let Outlet::Screen { sender, thread } = &mut self.0 {
            sender.take();
            thread.take().map(JoinHandle::join);
        }
    }
}

/// The signals that take the terminal away or bring it back.
struct Signals {
    suspend: Arc<AtomicBool>,
    quit: Arc<AtomicBool>,
    resumed: Arc<AtomicBool>,
    /// Once set, they have their usual effect again.
    released: Arc<AtomicBool>,
}

impl Signals {
    fn catch() -> io::Result<Self> {
        let [suspend, quit, resumed, released] = std::array::from_fn(|_| Arc::<AtomicBool>::default());
        for (signal, flag) in [(SIGTSTP, &suspend), (SIGQUIT, &quit), (SIGCONT, &resumed)] {
            signal_hook::flag::register(signal, flag.clone())?;
            signal_hook::flag::register_conditional_default(signal, released.clone())?;
        }
        Ok(Self { suspend, quit, resumed, released })
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.released.store(true, Ordering::Relaxed);
    }
}

fn keep_screen(receiver: &Receiver<Stats>, title: &str, mut timeline: Timeline, signals: &Signals) {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    let has_colour = !["NO_COLOR", "AFL_NO_COLOR", "AFL_NO_COLOUR"].into_iter().any(is_set);
    let (mut terminal, mut latest, mut lines) = (Terminal::new(), None, Lines::new());
    loop {
        let is_fresh = match receiver.recv_timeout(POLL_PERIOD) {
            Ok(stats) => {
                timeline.add(latest.insert(stats));
                true
            }
            Err(RecvTimeoutError::Timeout) => false,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        for (signal, flag) in [(SIGTSTP, &signals.suspend), (SIGQUIT, &signals.quit)] {
            if flag.swap(false, Ordering::Relaxed) {
                terminal.leave();
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        }
        if signals.resumed.swap(false, Ordering::Relaxed) {
            // After SIGSTOP, a shell has been using the terminal.
            terminal.leave();
        }
        let Some(stats) = &latest else { continue };
        if !terminal.enter() {
            lines.show(stats);
        } else if is_fresh || terminal.is_outdated() {
            terminal.draw(View { title, stats, timeline: &timeline, log: &logging::recent(), has_colour });
        }
    }
}

/// Progress and advice for a log file.
struct Lines {
    started: Instant,
    next: Duration,
    /// Each problem is named once.
    advised: Vec<advice::Topic>,
}

impl Lines {
    fn new() -> Self {
        Self { started: Instant::now(), next: LOG_PERIODS.0, advised: Vec::new() }
    }

    fn show(&mut self, stats: &Stats) {
        let elapsed = self.started.elapsed();
        if elapsed < self.next {
            return;
        }
        self.next = elapsed + elapsed.min(LOG_PERIODS.1);
        let Stats { history, recent_rate, entries, edges, crashes, hangs, .. } = stats;
        info!(
            "{}  runs {} ({recent_rate:.0}/s)  corpus {entries}  edges {edges}  bugs {}  crashes {crashes}  \
             hangs {hangs}",
            text::clock(history.run_time),
            history.runs,
            stats.bugs.len(),
        );
        for advice in advice::on(stats) {
            if !self.advised.contains(&advice.topic) {
                self.advised.push(advice.topic);
                warn!("{}", advice.text);
            }
        }
    }
}
