//! Several workers in one campaign. `docs/workers.md` describes it for users.
//!
//! Each worker is a process with a whole [`Campaign`](crate::campaign::Campaign), and a [`Team`] through which it
//! keeps that in step with the others'. The [`supervisor`] starts them and adds up their figures.

mod board;
mod journal;
mod link;
mod locks;
mod staff;
pub mod supervisor;
mod totals;

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyhow::{Context, Result, ensure};
use board::Board;
use forksrv::Hit;
pub use journal::FiledHits;
use journal::Journal;
pub use link::{Ending, Link, Message};
use locks::Locks;
pub use locks::{Held, Lock};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use staff::{MAX_WORKERS, Staff};

use crate::output::Stats;

/// The most runs that a worker takes at a time from those that `-E` allows.
const MAX_GRANT: u64 = 1024;
/// Nanoseconds for which a worker keeps a core that one other waits for. With more it keeps the core for much longer,
/// since each turn begins with translating the code that the others have reached meanwhile.
const SLICE: u64 = 100_000_000;
const LONGEST_SLICE: u64 = 10_000_000_000;

/// A worker's place, which its replacement takes over.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Seat {
    pub number: usize,
    pub workers: usize,
    /// How many workers were started before this one.
    pub serial: u64,
    pub core: usize,
    /// How many other workers have the same core.
    pub rivals: u64,
    /// The clock at the start of the session.
    pub started: u64,
    supervisor: u32,
}

/// The other workers, as one of them sees them. The default has none: every lock is free, and there is no news.
#[derive(Default)]
pub struct Team(Option<Member>);

struct Member {
    seat: Seat,
    link: &'static Link,
    board: Board,
    locks: Locks,
    journal: Journal,
    slot_log: File,
    /// The core, while it is this worker's turn on it, and the clock at which that ends.
    slice: Option<(Held, u64)>,
    /// How many of its runs are on the board.
    posted_runs: u64,
}

/// The right to add to the journal and to the shelves. It must be used for a record or handed back.
pub struct Pen {
    /// Its last holder died or failed, and may have saved a file without telling.
    pub was_dropped: bool,
    _held: Held,
}

impl Team {
    pub fn join(link: &'static Link) -> Result<(Self, Seat)> {
        let [board, journal, slot_log] = link.receive_files()?;
        let seat: Seat = link.receive()?;
        // Its death may have come too early to be signalled.
        ensure!(std::os::unix::process::parent_id() == seat.supervisor, "the supervisor has gone");
        let member = Member {
            seat,
            link,
            locks: Locks::open(&board)?,
            board: Board::map(&board)?,
            journal: Journal::new(journal),
            slot_log,
            slice: None,
            posted_runs: 0,
        };
        Ok((Self(Some(member)), seat))
    }

    /// `None` for a sole worker.
    pub fn seat(&self) -> Option<Seat> {
        self.0.as_ref().map(|member| member.seat)
    }

    /// Where the workers agree on the slots of edges that they are the first to see.
    pub fn slot_log(&self) -> Option<PathBuf> {
        self.0.as_ref().map(|member| locks::path_to(&member.slot_log))
    }

    pub fn wait_for(&self, lock: Lock) -> Result<Held> {
        Ok(self.0.as_ref().map_or(Ok(Held::default()), |member| member.locks.wait_for(lock))?)
    }

    pub fn try_for(&self, lock: Lock) -> Result<Option<Held>> {
        Ok(self.0.as_ref().map_or(Ok(Some(Held::default())), |member| member.locks.try_for(lock))?)
    }

    /// The oldest record that this worker has neither read nor written.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<Option<(T, FiledHits)>> {
        let has_news =
            |member: &&mut Member| member.journal.position < member.board.journal_end.0.load(Acquire);
        self.0.as_mut().filter(has_news).map(|member| member.journal.read()).transpose()
    }

    pub fn take_pen(&self) -> Result<Pen> {
        let _held = self.wait_for(Lock::Pen)?;
        let was_dropped = self.0.as_ref().is_some_and(|member| member.board.is_writing.0.swap(true, Relaxed));
        Ok(Pen { was_dropped, _held })
    }

    /// Adds a record. All earlier ones must have been read since the pen was taken.
    pub fn write(&mut self, _: &Pen, news: &impl Serialize, hits: &[Hit]) -> Result<Option<FiledHits>> {
        let Some(member) = &mut self.0 else { return Ok(None) };
        let filed = member.journal.write(news, hits);
        let filed = filed
            .context("cannot write to the output folder; free some space, and the same command resumes")?;
        member.board.journal_end.0.store(member.journal.position, Release);
        Ok(Some(filed))
    }

    pub fn hand_back(&self, _: Pen) {
        self.0.iter().for_each(|member| member.board.is_writing.0.store(false, Relaxed));
    }

    /// Tells the others how many runs this worker has made, and returns how many they have.
    pub fn exchange_runs(&mut self, own: u64) -> u64 {
        let Some(member) = &mut self.0 else { return 0 };
        let posted = std::mem::replace(&mut member.posted_runs, own);
        member.board.runs.0.fetch_add(own - posted, Relaxed) - posted
    }

    /// Takes some of the session's `allowed` runs, beyond the `overdraft` that this worker has already made.
    pub fn grant_runs(&self, allowed: u64, overdraft: u64) -> u64 {
        let Some(member) = &self.0 else { return 0 };
        let granted = &member.board.granted_runs.0;
        // Smaller towards the end, so that all finish together.
        let share = allowed.saturating_sub(granted.load(Relaxed)) / (2 * member.seat.workers as u64);
        let wanted = overdraft + share.clamp(1, MAX_GRANT);
        wanted.min(allowed.saturating_sub(granted.fetch_add(wanted, Relaxed)))
    }

    /// Whether it is another worker's turn on this core.
    pub fn must_give_way(&self, now: u64) -> bool {
        let is_due = |member: &Member| member.slice.as_ref().is_none_or(|&(_, end)| now >= end);
        self.0.as_ref().is_some_and(|member| member.seat.rivals > 0 && is_due(member))
    }

    /// Lets all who wait for this worker's core go first. It must hold no lock that they might wait for.
    ///
    /// Left to the kernel, a run would wait for the core for longer than its time limit, and lose its caches.
    pub fn give_way(&mut self) -> Result<()> {
        let Some(member) = self.0.as_mut().filter(|member| member.seat.rivals > 0) else { return Ok(()) };
        member.slice = None;
        // Without the first lock, this worker would have the second again before a waiter has woken.
        let _next = member.locks.wait_for(Lock::NextOnCore(member.seat.core as u32))?;
        let core = member.locks.wait_for(Lock::Core(member.seat.core as u32))?;
        member.slice =
            Some((core, crate::runner::clock() + LONGEST_SLICE.min(SLICE * member.seat.rivals.pow(2))));
        Ok(())
    }

    /// Gives the supervisor this worker's figures.
    pub fn report(&self, stats: Stats) {
        if let Some(member) = &self.0 {
            // Without a supervisor this process is about to be killed.
            let _ = member.link.send(&Message::Figures(stats.into(), member.journal.position));
        }
    }
}

/// Loading the observer and laying out code leave megabytes free within the heap, which many workers cannot spare.
pub fn return_free_memory() {
    // SAFETY: it has no preconditions.
    unsafe { nix::libc::malloc_trim(0) };
}
