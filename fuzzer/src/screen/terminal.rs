//! Takes the terminal behind stderr, draws on it, and gives it back.
//!
//! The terminal keeps turning Ctrl-C and Ctrl-Z into signals, and nothing is ever read from it.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, panic};

use ratatui::backend::{Backend, CrosstermBackend};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::widgets::Widget;
use rustix::io::Errno;
use rustix::termios::{self, LocalModes, OptionalActions, QueueSelector, Termios};

use crate::logging::{self, Foreground};

/// The alternate screen, with no cursor and no wrapping; and the reverse.
const ENTER: &[u8] = b"\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &[u8] = b"\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l";
const CLEAR: &[u8] = b"\x1b[2J";
/// So often every cell is written, to wipe out what others have printed.
const REPAINT_PERIOD: Duration = Duration::from_secs(10);
/// For a terminal that does not know its size, such as a serial line; and the most that is used of any.
const USUAL_SIZE: (u16, u16) = (80, 24);
const MAX_SIDE: u16 = 500;

/// Global, so that a panic on any thread can give the terminal back before its message is printed.
static TAKEN: Mutex<Option<Taken>> = Mutex::new(None);
static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

struct Taken {
    modes: Termios,
    _held_lines: Foreground,
}

impl Drop for Taken {
    fn drop(&mut self) {
        let _ = io::stderr().write_all(LEAVE);
        // From the background, that would stop the process, and the shell has set its own modes anyway.
        if is_in_foreground() {
            set_modes(&self.modes);
        }
    }
}

fn taken() -> MutexGuard<'static, Option<Taken>> {
    TAKEN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn is_capable() -> bool {
    io::stderr().is_terminal() && env::var_os("TERM").is_none_or(|name| name != "dumb")
}

pub struct Terminal {
    /// Empty if nothing is.
    shown: Buffer,
    repainted: Instant,
}

impl Terminal {
    pub fn new() -> Self {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.store(true, Ordering::Relaxed);
            taken().take();
            report(panic);
        }));
        Self { shown: Buffer::default(), repainted: Instant::now() }
    }

    /// Takes the terminal if that has not been done. False for a job in the background.
    pub fn enter(&mut self) -> bool {
        let mut taken = taken();
        if taken.is_none()
            && !HAS_PANICKED.load(Ordering::Relaxed)
            && is_in_foreground()
            && let Ok(mut modes) = termios::tcgetattr(io::stderr())
        {
            *taken = Some(Taken { modes: modes.clone(), _held_lines: logging::hold() });
            modes.local_modes -= LocalModes::ECHO | LocalModes::ICANON;
            set_modes(&modes);
            let _ = io::stderr().write_all(ENTER);
            self.shown = Buffer::default();
        }
        taken.is_some()
    }

    pub fn leave(&mut self) {
        taken().take();
    }

    pub fn is_outdated(&self) -> bool {
        self.shown.area != area()
    }

    /// Writes the cells that have changed.
    pub fn draw(&mut self, widget: impl Widget) {
        let (mut next, mut bytes) = (Buffer::empty(area()), Vec::new());
        widget.render(next.area, &mut next);
        if self.shown.area != next.area {
            bytes.extend(CLEAR);
            self.shown = Buffer::empty(next.area);
        } else if self.repainted.elapsed() > REPAINT_PERIOD {
            self.shown.content.iter_mut().for_each(|cell| _ = cell.set_char('\u{fffd}'));
            self.repainted = Instant::now();
        }
        let _ = CrosstermBackend::new(&mut bytes).draw(self.shown.diff(&next).into_iter());
        self.shown = next;
        if let Some(_still_ours) = taken().as_ref() {
            let _ = io::stderr().write_all(&bytes);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.leave();
    }
}

fn area() -> Rect {
    let size = termios::tcgetwinsize(io::stderr()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0);
    let (width, height) = size.map_or(USUAL_SIZE, |size| (size.ws_col, size.ws_row));
    Rect::new(0, 0, width.min(MAX_SIDE), height.min(MAX_SIDE))
}

/// Also true of a terminal that does not control this process, where there are no jobs.
fn is_in_foreground() -> bool {
    let foreground = match termios::tcgetpgrp(io::stderr()) {
        Ok(group) => group.as_raw_pid(),
        // A group outside our pid namespace has the number 0.
        Err(Errno::OPNOTSUPP) => 0,
        Err(_) => return true,
    };
    foreground == nix::unistd::getpgrp().as_raw()
}

/// Also forgets the keys that were pressed, which were not meant for the shell.
fn set_modes(modes: &Termios) {
    let _ = termios::tcflush(io::stderr(), QueueSelector::IFlush);
    let _ = termios::tcsetattr(io::stderr(), OptionalActions::Now, modes);
}
