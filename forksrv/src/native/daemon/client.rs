//! Holds one conversation: each message goes out when the daemon has nothing left to do.

use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ebpf::Idleness;
use ptfuzz_abi::conversation::messages;
use rustix::event::{PollFd, PollFlags, poll};

use super::connection::Connection;
use super::waiters::{Waiter, all_waiting};
use crate::Listen;
use crate::sandbox::{Census, ClientSockets, OpenSocket};

/// How long a daemon may take to open its socket, unless a run may take longer.
const START_LIMIT: Duration = Duration::from_secs(10);
/// How long it may be idle without having opened it. On a loaded machine that time may hold very few looks.
const START_GRACE: Duration = Duration::from_secs(1);
const START_LOOKS: usize = 10;
/// How long it may sleep before it first turns to the client, and later over a message.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_millis(250);
/// A sleep that is longer than that is still seen to its end, up to this much in a conversation or its time limit.
const LONG_SLEEPS: Duration = Duration::from_secs(10);
/// Nothing announces a change in `/proc`. The time between two looks doubles from the first of these to the second.
const FIRST_INTERVAL: Duration = Duration::from_micros(50);
const LAST_INTERVAL: Duration = Duration::from_millis(5);

/// Why a conversation was not held to its end.
pub(super) enum Stop {
    /// None of the daemon's processes is left.
    Ended,
    TimedOut,
    /// It has gone idle without the socket.
    Deaf,
    Failed(io::Error),
}

pub(super) struct Client<'a> {
    census: &'a Census,
    observer: Option<&'a mut Idleness>,
    /// Hangs up when the last process has ended.
    ended: PipeReader,
    pub connection: Option<Connection>,
    /// The sockets that it had when it was last idle without the named one.
    pub other_sockets: Vec<Listen>,
    started: Instant,
    allowed: Duration,
    /// The time that it has been seen to be busy.
    busy: Duration,
    patience: Duration,
    /// What is left for long sleeps.
    long_sleeps: Duration,
    /// The threads as they were when it was last idle.
    before: Vec<Waiter>,
}

impl<'a> Client<'a> {
    pub(super) fn new(census: &'a Census, observer: Option<&'a mut Idleness>, ended: PipeReader) -> Self {
        Self {
            census,
            observer,
            ended,
            connection: None,
            other_sockets: Vec::new(),
            started: Instant::now(),
            allowed: START_LIMIT,
            busy: Duration::ZERO,
            patience: FIRST_PATIENCE,
            long_sleeps: LONG_SLEEPS,
            before: Vec::new(),
        }
    }

    /// `limit` counts from when the daemon is ready.
    pub(super) fn converse(
        &mut self,
        listen: &Listen,
        mut sockets: ClientSockets,
        input: &[u8],
        limit: Duration,
    ) -> Result<(), Stop> {
        self.allowed = limit.max(START_LIMIT);
        let is_accepted = self.connect(listen, &mut sockets)?;
        (self.started, self.allowed, self.long_sleeps) = (Instant::now(), limit, limit.max(LONG_SLEEPS));
        let is_stream = self.connection.as_ref().is_some_and(Connection::is_stream);
        if is_stream && !is_accepted {
            self.settle(true)?;
        }
        'messages: for mut rest in messages(input).filter(|message| !is_stream || !message.is_empty()) {
            loop {
                let open = self.connection.as_ref().filter(|connection| connection.open_socket().is_some());
                let Some(unsent) = open.and_then(|connection| connection.send(rest)) else { break 'messages };
                self.settle(true)?;
                if unsent.is_empty() {
                    break;
                }
                rest = unsent;
            }
        }
        if is_stream {
            self.settle(self.connection.as_ref().is_some_and(Connection::finish))?;
        }
        Ok(())
    }

    /// Waits until the daemon is ready, and connects. Tells whether it had the connection from its start.
    fn connect(&mut self, listen: &Listen, sockets: &mut ClientSockets) -> Result<bool, Stop> {
        if let Some(socket) = sockets.take_connected() {
            self.connection = Some(Connection::new(socket, None).map_err(Stop::Failed)?);
            self.before = self.await_idleness()?;
            return Ok(true);
        }
        let mut looks = 0;
        loop {
            let waiters = self.await_idleness()?;
            if waiters != self.before {
                self.before = waiters;
                let open = self.census.sockets();
                self.connection =
                    Connection::open(listen, &open, self.census, sockets).map_err(Stop::Failed)?;
                if self.connection.is_some() {
                    return Ok(false);
                }
                self.other_sockets = OpenSocket::names(open);
            }
            let may_be_starting = self.other_sockets.is_empty() && self.before.iter().any(Waiter::sleeps);
            looks += 1;
            if self.started.elapsed() >= self.busy + START_GRACE && looks >= START_LOOKS && !may_be_starting {
                return Err(Stop::Deaf);
            }
            self.wait(LAST_INTERVAL)?;
        }
    }

    /// Waits until the daemon has dealt with what it was sent, which `wakes_it` if it is waiting for that.
    ///
    /// A thread that was sleeping before keeps house, and is idle. One that has only now begun to is likely
    /// to go on with the message, and if no other has stirred a sleeper must be the one to take it.
    fn settle(&mut self, wakes_it: bool) -> Result<(), Stop> {
        fn alert(waiters: &[Waiter]) -> impl Iterator<Item = &Waiter> {
            waiters.iter().filter(|waiter| !waiter.sleeps())
        }
        let mut patience = std::mem::replace(&mut self.patience, PATIENCE);
        // The sleeps that are under way when the patience runs out.
        let mut last_sleeps: Option<Vec<Waiter>> = None;
        loop {
            let now = self.await_idleness()?;
            let is_unnoticed = wakes_it && alert(&now).eq(alert(&self.before));
            let keeps_house =
                |one: &Waiter| self.before.iter().any(|old| old.sleeps() && old.thread == one.thread);
            let mut will_go_on = now.iter().filter(|it| it.sleeps() && (is_unnoticed || !keeps_house(it)));
            if patience.is_zero() && last_sleeps.is_none() {
                let affordable = will_go_on.clone().filter(|it| !it.outsleeps(self.long_sleeps));
                last_sleeps = Some(affordable.cloned().collect());
            }
            let is_awaited =
                |it| last_sleeps.as_ref().is_none_or(|last| !self.long_sleeps.is_zero() && last.contains(it));
            if !will_go_on.any(is_awaited) {
                self.before = now;
                return Ok(());
            }
            let waited = self.wait(LAST_INTERVAL)?;
            let account = if patience.is_zero() { &mut self.long_sleeps } else { &mut patience };
            (*account, self.allowed) = (account.saturating_sub(waited), self.allowed.saturating_add(waited));
        }
    }

    /// Waits until all threads wait, with every reply taken.
    fn await_idleness(&mut self) -> Result<Vec<Waiter>, Stop> {
        let (mut interval, began) = (FIRST_INTERVAL, Instant::now());
        let busy_before = self.busy;
        loop {
            let is_busy = self.observer.as_mut().is_some_and(|observer| observer.is_busy());
            let waiters = if is_busy { None } else { all_waiting(self.census) };
            // Taking a reply may wake its writer.
            let has_received = self.connection.as_mut().is_some_and(Connection::receive);
            let left = self.allowed.checked_sub(self.started.elapsed()).ok_or(Stop::TimedOut)?;
            match waiters {
                _ if has_received => {}
                Some(waiters) => return Ok(waiters),
                None => {
                    self.wait(if is_busy { left } else { interval })?;
                    self.busy = busy_before + began.elapsed();
                }
            }
            interval = (interval * 2).min(LAST_INTERVAL);
        }
    }

    /// Waits for a reply or the observer's signal, for at most `span`. Gives the time that it took.
    fn wait(&self, span: Duration) -> Result<Duration, Stop> {
        let socket = self.connection.as_ref().and_then(Connection::open_socket);
        let sources =
            [Some(self.ended.as_fd()), socket, self.observer.as_ref().map(|observer| observer.as_fd())];
        let mut events: Vec<_> =
            sources.into_iter().flatten().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let began = Instant::now();
        match poll(&mut events, span.try_into().ok().as_ref()) {
            _ if !events[0].revents().is_empty() => Err(Stop::Ended),
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(began.elapsed()),
            Err(errno) => Err(Stop::Failed(errno.into())),
        }
    }
}
