//! The pipes, event counters, listening sockets and epoll sets that the target holds at the snapshot point.
//!
//! An event loop makes them before any input and uses them in every run, so they are put back in place. One
//! that does not fit here stays as it is, and a run that changes it costs a new start.

use core::fmt::Write;
use core::mem::MaybeUninit;

use arrayvec::{ArrayString, ArrayVec};
use linux_raw_sys::errno::EEXIST;
use linux_raw_sys::general::*;
use linux_raw_sys::net::{AF_UNIX, MSG_DONTWAIT, SO_ACCEPTCONN, SO_DOMAIN, SO_TYPE, SOCK_DGRAM, SOL_SOCKET};

use super::descriptors::{Descriptors, FdSet};
use super::pipes::Pipe;
use super::{each_line, is_readable};
use crate::daemon::socket_option;
use crate::machine::kernel::{Reply, Stop};

/// A semaphore gives up one count for each read.
const MAX_READS: usize = 1024;
const MAX_WATCHES: usize = 128;

/// An `eventfd`.
struct Counter {
    fd: i32,
    count: u64,
}

impl Counter {
    fn capture(fd: i32) -> Option<Self> {
        let mut count = None;
        each_line(proc_path("fdinfo", fd).as_bytes(), |line| {
            if line.starts_with(b"eventfd-count:") {
                count = values(line).next().and_then(|count| u64::from_str_radix(count, 16).ok());
            }
        })?;
        Some(Self { fd, count: count? })
    }

    fn rewind(&self) -> bool {
        drain(self.fd, || syscall!(__NR_read, self.fd, &mut 0_u64, 8))
            && (self.count == 0 || syscall!(__NR_write, self.fd, &self.count, 8).is_ok())
    }
}

/// Calls `take` for as long as `fd` is readable, and tells whether that came to an end.
fn drain(fd: i32, take: impl Fn() -> Reply) -> bool {
    (0..MAX_READS).any(|_| !is_readable(fd) || take().is_err() && !is_readable(fd))
}

/// Whether `fd` is a socket on which connections or datagrams arrive, with none waiting.
fn is_empty_port(fd: i32) -> bool {
    let option = |name| socket_option(fd, SOL_SOCKET, name);
    let takes_datagrams = || option(SO_TYPE) == Some(SOCK_DGRAM);
    // A write to a connected Unix socket stays in its peer.
    let has_peer = || syscall!(__NR_getpeername, fd, 0, &mut 0_u32).is_ok();
    (option(SO_ACCEPTCONN) == Some(1)
        || takes_datagrams() && (option(SO_DOMAIN) != Some(AF_UNIX) || !has_peer()))
        && !is_readable(fd)
}

fn empty_port(fd: i32) -> bool {
    drain(fd, || {
        let refused = syscall!(__NR_accept, fd).and_then(|connection| syscall!(__NR_close, connection));
        refused.or_else(|_| syscall!(__NR_recvfrom, fd, 0, 0, MSG_DONTWAIT))
    })
}

/// Hands each entry of an epoll set to `visit`, and tells whether all could be read.
pub fn each_watch(set: i32, mut visit: impl FnMut(i32, epoll_event)) -> bool {
    // `tfd: DECIMAL events: HEX data: HEX`
    let parse = |line: &[u8]| {
        let mut values = values(line);
        let mut next = |radix| u64::from_str_radix(values.next()?, radix).ok();
        Some((next(10)? as i32, epoll_event { events: next(16)? as u32, data: next(16)? }))
    };
    let mut complete = true;
    let listed = each_line(proc_path("fdinfo", set).as_bytes(), |line| {
        if line.starts_with(b"tfd:") {
            complete &= parse(line).map(|(fd, event)| visit(fd, event)).is_some();
        }
    });
    complete && listed.is_some()
}

/// One entry of an epoll set.
struct Watch {
    set: i32,
    fd: i32,
    event: epoll_event,
}

impl Watch {
    /// It may be there already, since two descriptors can lead to one set.
    fn add(&self) -> bool {
        let added = syscall!(__NR_epoll_ctl, self.set, EPOLL_CTL_ADD, self.fd, &self.event);
        matches!(added, Ok(_) | Err(Stop::Errno(EEXIST)))
    }
}

#[derive(Default)]
pub struct Channels {
    /// The descriptors of all of them.
    pub members: FdSet,
    /// Those of the pipes and socket pairs, which the server has closed.
    pub pipe_ends: FdSet,
    pipes: ArrayVec<Pipe, 16>,
    counters: ArrayVec<Counter, 32>,
    epoll_sets: FdSet,
    watches: ArrayVec<Watch, MAX_WATCHES>,
    /// The sockets on which connections or datagrams arrive.
    ports: FdSet,
    is_idle: bool,
    /// All of the snapshot's descriptors.
    open: FdSet,
}

impl Channels {
    /// Finds them among the `open` descriptors. Each worker must then [`Self::rewind`] them first.
    pub fn capture(open: FdSet, is_idle: bool) -> Self {
        let mut channels = Self { open, is_idle, ..Self::default() };
        for fd in open.iter() {
            channels.ports.set(fd, is_empty_port(fd));
            // What a `signalfd` reads belongs to the process.
            let is_member = channels.ports.contains(fd)
                || is_a(fd, b"anon_inode:[signalfd]")
                || is_a(fd, b"anon_inode:[eventpoll]") && channels.add_epoll_set(fd)
                || is_a(fd, b"anon_inode:[eventfd]")
                    && Counter::capture(fd)
                        .is_some_and(|counter| channels.counters.try_push(counter).is_ok());
            channels.members.set(fd, is_member);
        }
        // Last, because closing a pipe takes it out of the epoll sets.
        for fd in open.iter() {
            let take = if is_a(fd, b"pipe:") { Pipe::take } else { Pipe::take_pair };
            if !channels.pipes.is_full()
                && let Some(pipe) = take(fd, open)
            {
                for end in pipe.descriptors() {
                    channels.members.set(end, true);
                    channels.pipe_ends.set(end, true);
                }
                channels.pipes.push(pipe);
            }
        }
        channels
    }

    fn add_epoll_set(&mut self, set: i32) -> bool {
        let (before, mut all_fit) = (self.watches.len(), true);
        let listed = each_watch(set, |fd, event| {
            all_fit &= self.open.contains(fd) && self.watches.try_push(Watch { set, fd, event }).is_ok();
        });
        let complete = listed && all_fit;
        if !complete {
            self.watches.truncate(before);
        }
        self.epoll_sets.set(set, complete);
        complete
    }

    /// Puts them all back, and tells whether that worked. The snapshot's other descriptors must be in place.
    pub fn rewind(&self) -> bool {
        // What a run has opened itself leaves a set when it is closed.
        for set in self.epoll_sets.iter() {
            for fd in self.open.iter() {
                let _ = syscall!(__NR_epoll_ctl, set, EPOLL_CTL_DEL, fd, 0);
            }
        }
        let complete = self.pipes.iter().all(|pipe| pipe.renew().is_ok())
            && self.counters.iter().all(Counter::rewind)
            && self.ports.iter().all(empty_port)
            && self.watches.iter().all(Watch::add);
        self.forget_edges();
        complete
    }

    /// The same, at a cost that follows what `run` has done to them.
    pub fn restore(&self, run: &Descriptors) -> bool {
        let is_used = |fd| run.used.contains(fd);
        // Only the entries themselves hold this state, so they must be made again.
        let stateful = if self.is_idle { EPOLLONESHOT } else { EPOLLONESHOT | EPOLLET };
        let is_spoilt = run.replaced.iter().chain(run.changed.iter()).any(|fd| self.members.contains(fd))
            || self.watches.iter().any(|watch| is_used(watch.set) && watch.event.events & stateful != 0)
            || self.pipes.iter().any(|pipe| pipe.descriptors().any(is_used) && !pipe.is_still_empty());
        if is_spoilt {
            return self.rewind();
        }
        // The daemon's client reaches a port that the run may never have looked at.
        let complete = self.counters.iter().filter(|counter| is_used(counter.fd)).all(Counter::rewind)
            && self.ports.iter().all(empty_port);
        self.forget_edges();
        complete
    }

    /// An idle target had seen every edge, and would wake for those that putting things back has caused.
    fn forget_edges(&self) {
        let mut last_set = None;
        for watch in self.watches.iter().filter(|watch| self.is_idle && watch.event.events & EPOLLET != 0) {
            if last_set.replace(watch.set) != Some(watch.set) {
                let mut events = MaybeUninit::<[epoll_event; MAX_WATCHES]>::uninit();
                let _ = syscall!(__NR_epoll_wait, watch.set, &mut events, MAX_WATCHES, 0);
            }
        }
    }
}

/// With its zero byte.
pub fn proc_path(folder: &str, fd: i32) -> ArrayString<32> {
    let mut path = ArrayString::new();
    let _ = write!(path, "/proc/self/{folder}/{fd}\0");
    path
}

/// Whether the kernel's name for what `fd` leads to starts with `kind`.
fn is_a(fd: i32, kind: &[u8]) -> bool {
    let mut name = [0_u8; 32];
    syscall!(__NR_readlink, proc_path("fd", fd).as_bytes(), &mut name, 32).is_ok() && name.starts_with(kind)
}

/// The values in a line of `key: value key: value`.
fn values(line: &[u8]) -> impl Iterator<Item = &str> {
    core::str::from_utf8(line).unwrap_or_default().split_ascii_whitespace().skip(1).step_by(2)
}
