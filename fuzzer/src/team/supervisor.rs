//! The main process of a campaign with several workers. It runs no input, so nothing that kills a worker reaches it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::Serialize;
use tracing::warn;

use super::board::Board;
use super::link::{SharedFiles, WORKER_NAME};
use super::totals::Totals;
use super::{Ending, Link, Message, Seat, Staff};
use crate::campaign::{Parcel, Source};
use crate::output::{OutputFolder, PUBLISH_PERIOD, Stats, TICK};
use crate::runner::clock;
use crate::{logging, text};

/// The campaign ends when this many workers in a row have died young in one seat.
const MAX_DEATHS: u32 = 5;
const YOUNG: Duration = Duration::from_secs(60);
/// How soon a signal is passed on.
const PULSE: Duration = Duration::from_millis(50);

/// What there is to supervise.
pub struct Plan<'a, B> {
    pub staff: &'a Staff,
    /// What each worker is told after its seat.
    pub briefing: B,
    pub sources: Vec<Box<dyn Source>>,
    pub interrupted: &'a AtomicBool,
}

struct Worker {
    process: Child,
    link: Arc<Link>,
    born: Instant,
    /// How many have died young in this seat, one after the other.
    deaths: u32,
    ending: Option<Ending>,
    panic: Option<String>,
}

/// A seat's number, and a message or else the end of its link.
type Event = (usize, Option<Message>);

struct Supervisor<'a, B> {
    plan: Plan<'a, B>,
    started: u64,
    files: SharedFiles,
    /// By seat.
    workers: Vec<Option<Worker>>,
    hired: u64,
    events: (Sender<Event>, Receiver<Event>),
    totals: Totals,
    /// The source that was asked last, and its parcel until that has been acknowledged.
    asked: (usize, Option<Parcel>),
    is_stopping: bool,
    failure: Option<anyhow::Error>,
}

/// Runs the campaign, and returns its final figures. They are written out after an error too.
pub fn run(
    plan: Plan<impl Serialize>,
    folder: &mut OutputFolder,
    show: &mut dyn FnMut(Stats),
) -> Result<Stats> {
    plan.staff.unpin()?;
    super::return_free_memory();
    let in_memory = |name| memfd_create(name, MemfdFlags::CLOEXEC).map(File::from);
    let journal = tempfile::tempfile_in(folder.instance())
        .with_context(|| format!("cannot make a file in {}", text::path(folder.instance())))?;
    let (files, started) = ([in_memory("ptfuzz-board")?, journal, in_memory("ptfuzz-slots")?], clock());
    let board = Board::map(&files[0])?;
    let mut it = Supervisor {
        totals: Totals::new(folder.history(), started, plan.staff.workers, plan.staff.cores.len()),
        workers: Vec::from_iter((0..plan.staff.workers).map(|_| None)),
        plan,
        started,
        files,
        hired: 0,
        events: mpsc::channel(),
        asked: (0, None),
        is_stopping: false,
        failure: None,
    };
    let hired = (0..it.plan.staff.workers).try_for_each(|seat| it.hire(seat, 0));
    it.stop_if_failed(hired);
    let (mut next_tick, mut next_publish, mut was_fuzzing) = (started, started + PUBLISH_PERIOD, false);
    while it.workers.iter().any(Option::is_some) {
        let event = it.events.1.recv_timeout(PULSE);
        if it.plan.interrupted.load(Relaxed) {
            it.stop();
        }
        let handled = event.map_or(Ok(()), |event| it.handle(event));
        it.stop_if_failed(handled);
        let now = clock();
        if now >= next_tick
            && let Some(stats) = it.totals.sum(now, board.runs.0.load(Relaxed))
        {
            next_tick = now + TICK;
            if std::mem::replace(&mut was_fuzzing, stats.is_fuzzing) != stats.is_fuzzing
                || now >= next_publish
            {
                next_publish = now + PUBLISH_PERIOD;
                it.stop_if_failed(folder.publish(&stats));
            }
            show(stats);
        }
    }
    it.stop_if_failed(folder.take_back());
    let stats = it.totals.sum(clock(), board.runs.0.load(Relaxed));
    if let Some(stats) = &stats {
        it.stop_if_failed(folder.publish(stats));
        show(stats.clone());
    }
    it.failure.map_or(stats.context("no worker had started yet"), Err)
}

impl<B: Serialize> Supervisor<'_, B> {
    fn hire(&mut self, number: usize, deaths: u32) -> Result<()> {
        let hired = self.start_worker(number, deaths);
        hired
            .with_context(|| format!("cannot start worker {number}; lower -j, or raise the limits of ulimit"))
    }

    fn start_worker(&mut self, number: usize, deaths: u32) -> Result<()> {
        let (staff, (ours, theirs)) = (self.plan.staff, UnixStream::pair()?);
        // This is still the same program after its file has been replaced.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(WORKER_NAME).args(std::env::args_os().skip(1)).stdin(OwnedFd::from(theirs));
        let (link, events) = (Arc::new(Link::new(ours)), self.events.0.clone());
        let process = command.spawn()?;
        drop(command);
        let listener = link.clone();
        thread::Builder::new().name(format!("worker {number}")).spawn(move || {
            while let Ok(message) = listener.receive() {
                let _ = events.send((number, Some(message)));
            }
            let _ = events.send((number, None));
        })?;
        let (core, rivals) = staff.core_of(number);
        let seat = Seat {
            number,
            serial: self.hired,
            workers: staff.workers,
            core,
            rivals,
            started: self.started,
            supervisor: std::process::id(),
        };
        // A worker that cannot be told has died, or will for lack of it.
        let _ = link
            .send_files(&self.files)
            .and_then(|()| link.send(&seat))
            .and_then(|()| link.send(&self.plan.briefing));
        self.hired += 1;
        self.workers[number] =
            Some(Worker { process, link, born: Instant::now(), deaths, ending: None, panic: None });
        Ok(())
    }

    fn handle(&mut self, (seat, message): Event) -> Result<()> {
        let Some(message) = message else { return self.see_off(seat) };
        let Some(worker) = &mut self.workers[seat] else { return Ok(()) };
        match message {
            Message::Log(line) => logging::relay(&line),
            Message::Figures(stats, position) => self.totals.note(seat, *stats, position),
            Message::Fetch => {
                let link = worker.link.clone();
                let fetched = self.fetch();
                let _ = link.send(&self.asked.1);
                fetched?;
            }
            Message::Acknowledge => {
                self.asked.1 = None;
                self.plan.sources[self.asked.0].acknowledge();
            }
            Message::Panicked(text) => worker.panic = Some(text),
            Message::Ended(Ending::Failed(error)) => bail!(error),
            Message::Ended(Ending::Done) => self.stop(),
            Message::Ended(ending) => worker.ending = Some(ending),
        }
        Ok(())
    }

    /// Asks the sources in turn, unless the last parcel went to a worker that has died.
    fn fetch(&mut self) -> Result<()> {
        for _ in 0..self.plan.sources.len() {
            if self.asked.1.is_none() {
                let next = (self.asked.0 + 1) % self.plan.sources.len();
                self.asked = (next, self.plan.sources[next].fetch()?);
            }
        }
        Ok(())
    }

    /// Deals with a worker whose link has closed.
    fn see_off(&mut self, seat: usize) -> Result<()> {
        let Some(mut worker) = self.workers[seat].take() else { return Ok(()) };
        let status = worker.process.wait()?;
        if self.is_stopping || matches!(worker.ending, Some(Ending::OutOfRuns)) {
            return Ok(());
        }
        let cause = worker.panic.unwrap_or_else(|| describe(status));
        let deaths = if worker.born.elapsed() < YOUNG { worker.deaths + 1 } else { 0 };
        if deaths == MAX_DEATHS {
            return Err(anyhow!(
                "worker {seat} has died {deaths} times in a row, and last it {cause}; check any custom mutator and \
                 the free memory, and the same command resumes"
            ));
        }
        warn!("worker {seat} {cause}; starting another");
        self.totals.retire(seat);
        self.hire(seat, deaths)
    }

    fn stop_if_failed(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.failure.get_or_insert(error);
            self.stop();
        }
    }

    fn stop(&mut self) {
        if !std::mem::replace(&mut self.is_stopping, true) {
            for worker in self.workers.iter().flatten() {
                let _ = kill(Pid::from_raw(worker.process.id() as i32), Signal::SIGTERM);
            }
        }
    }
}

fn describe(status: ExitStatus) -> String {
    match (status.signal(), status.code()) {
        (Some(signal), _) => format!("died of {}", text::signal(signal)),
        (_, code) => format!("exited with status {}", code.unwrap_or_default()),
    }
}
