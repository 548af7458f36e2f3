//! Finding the moment when all of a daemon's processes wait.
//!
//! A process that has done something starts a new epoch once it is idle again. Each other process then tries its
//! waits once more, and writes the epoch on its seat if they all fail. All are idle when every seat shows it.
//!
//! Seats are read one by one, and meanwhile a process can seat a child among those already read and then end. So a
//! new seat starts an epoch too, and what the seats have shown counts only if the epoch has lasted.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::time::Duration;

use linux_raw_sys::general::{__NR_futex, __NR_getpid, __NR_pause, FUTEX_WAIT, FUTEX_WAKE};
use ptfuzz_abi::daemon::Roster;

use crate::machine::fixed::mailbox;
use crate::machine::user::{self, NANOS};
use crate::signals::holding_back;
use crate::tasks::has_ended;

/// Only the end of a process that is no child of this one comes unannounced.
const PATIENCE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
struct Seat {
    pid: u32,
    /// The last epoch in which the process was idle.
    idle_in: u32,
    /// Whether it then waited on the named socket.
    is_ready: bool,
}

impl Seat {
    fn read(cell: &AtomicU64) -> Self {
        let word = cell.load(SeqCst);
        Self { pid: (word >> 33) as u32, is_ready: word >> 32 & 1 != 0, idle_in: word as u32 }
    }

    fn word(self) -> u64 {
        u64::from(self.pid) << 33 | u64::from(self.is_ready) << 32 | u64::from(self.idle_in)
    }
}

/// What an idle process sees of the others.
#[derive(Default)]
pub struct View {
    pub all_idle: bool,
    pub has_others: bool,
    /// Whether the first that waits on the named socket is another.
    pub another_is_chosen: bool,
}

/// This process's place among them.
#[derive(Default)]
pub struct Member {
    /// The epoch in which it began to try its waits.
    tried_in: u32,
    /// Whether it should try them again at once.
    is_stale: bool,
}

fn own_pid() -> u32 {
    syscall!(__NR_getpid).unwrap_or(0) as u32
}

fn wake_all() {
    let _ = syscall!(__NR_futex, &mailbox().roster.epoch, FUTEX_WAKE, i32::MAX);
}

fn announce() {
    mailbox().roster.epoch.fetch_add(1, Relaxed);
    wake_all();
}

/// Frees the seat of a process that has ended, and tells whether it did.
fn free_if_ended(cell: &AtomicU64, seat: Seat) -> bool {
    has_ended(seat.pid) && cell.compare_exchange(seat.word(), 0, Relaxed, Relaxed).is_ok()
}

impl Member {
    /// Starts a roster that holds only this process.
    pub fn found() {
        mailbox().roster.seats.iter().for_each(|cell| cell.store(0, Relaxed));
        Self::enrol(own_pid());
    }

    /// A parent does this for its child, and so is not idle before the child has a seat.
    pub fn enrol(pid: u32) {
        let roster = &mailbox().roster;
        let seat = Seat { pid, idle_in: roster.epoch.load(Relaxed).wrapping_sub(1), is_ready: false };
        let take = |cell: &AtomicU64| cell.compare_exchange(0, seat.word(), Relaxed, Relaxed).is_ok();
        let _ = roster.seats.iter().any(take)
            || roster.seats.iter().any(|cell| free_if_ended(cell, Seat::read(cell)) && take(cell));
        roster.epoch.fetch_add(1, SeqCst);
    }

    /// Gives up this process's seat, and tells whether any other process is left.
    pub fn leave() -> bool {
        let (pid, Roster { seats, epoch, .. }) = (own_pid(), &mailbox().roster);
        seats.iter().filter(|cell| Seat::read(cell).pid == pid).for_each(|cell| cell.store(0, SeqCst));
        loop {
            let before = epoch.load(SeqCst);
            let has_others = seats.iter().map(Seat::read).any(|seat| seat.pid != 0 && !has_ended(seat.pid));
            if has_others || epoch.load(SeqCst) == before {
                return has_others;
            }
        }
    }

    /// Notes that all of this process's waits have failed, and whether it has `worked` since they last did.
    pub fn settle(&mut self, worked: bool, is_ready: bool) -> View {
        let roster = &mailbox().roster;
        if worked {
            announce();
        }
        let epoch = roster.epoch.load(SeqCst);
        self.is_stale = core::mem::replace(&mut self.tried_in, epoch) != epoch;
        if self.is_stale {
            return View::default();
        }
        let own = Seat { pid: own_pid(), idle_in: epoch, is_ready };
        let (mut view, mut chosen) = (View { all_idle: true, ..View::default() }, None);
        for cell in roster.seats.iter().filter(|cell| cell.load(SeqCst) != 0) {
            let mut seat = Seat::read(cell);
            if seat.pid == own.pid {
                seat = own;
                if cell.swap(own.word(), Relaxed) != own.word() {
                    wake_all();
                }
            } else if free_if_ended(cell, seat) {
                // Its descriptors have closed, which another may have waited for.
                announce();
                return View::default();
            }
            view.all_idle &= seat.idle_in == epoch;
            view.has_others |= seat.pid != own.pid;
            chosen = chosen.or(seat.is_ready.then_some(seat.pid));
        }
        view.all_idle &= roster.epoch.load(SeqCst) == epoch;
        view.another_is_chosen = chosen.is_some_and(|pid| pid != own.pid);
        view
    }

    /// Waits until another process has worked or settled.
    pub fn await_news(&self) {
        if !self.is_stale {
            let patience = user::time_fields(PATIENCE, NANOS);
            let _ = syscall!(__NR_futex, &mailbox().roster.epoch, FUTEX_WAIT, self.tried_in, &patience);
        }
    }
}

/// Stops this process for good.
pub fn park() -> ! {
    loop {
        let _ = holding_back(|| syscall!(__NR_pause));
    }
}
