//! The pipes, event counters and epoll sets that the target holds at the snapshot point.
//!
//! An event loop makes them before any input and uses them in every run, so they are put back in place. One
//! that does not fit here stays as it is, and a run that changes it costs a new start.

use core::fmt::Write;

use arrayvec::{ArrayString, ArrayVec};
use linux_raw_sys::errno::EEXIST;
use linux_raw_sys::general::*;

use super::descriptors::FdSet;
use super::each_line;
use super::pipes::Pipe;
use crate::machine::kernel::Stop;

/// A semaphore gives up one count for each read.
const MAX_READS: usize = 1024;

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
        let mut entry = pollfd { fd: self.fd, events: POLLIN as i16, revents: 0 };
        let mut take = || {
            syscall!(__NR_poll, &mut entry, 1, 0) == Ok(1)
                && syscall!(__NR_read, self.fd, &mut 0_u64, 8).is_ok()
        };
        (0..MAX_READS).any(|_| !take()) && syscall!(__NR_write, self.fd, &self.count, 8).is_ok()
    }
}

/// One entry of an epoll set.
struct Watch {
    set: i32,
    fd: i32,
    event: epoll_event,
}

impl Watch {
    /// Reads `tfd: DECIMAL events: HEX data: HEX`.
    fn parse(set: i32, line: &[u8]) -> Option<Self> {
        let mut values = values(line);
        let mut next = |radix| u64::from_str_radix(values.next()?, radix).ok();
        Some(Self {
            set,
            fd: next(10)? as i32,
            event: epoll_event { events: next(16)? as u32, data: next(16)? },
        })
    }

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
    watches: ArrayVec<Watch, 128>,
    /// All of the snapshot's descriptors.
    open: FdSet,
}

impl Channels {
    /// Finds them among the `open` descriptors. Each worker must then [`Self::rewind`] them first.
    pub fn capture(open: FdSet) -> Self {
        let mut channels = Self { open, ..Self::default() };
        for fd in open.iter() {
            let is_member = is_a(fd, b"anon_inode:[eventpoll]") && channels.add_epoll_set(fd)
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
        let (before, mut complete) = (self.watches.len(), true);
        let listed = each_line(proc_path("fdinfo", set).as_bytes(), |line| {
            if line.starts_with(b"tfd:") {
                complete &= Watch::parse(set, line).is_some_and(|watch| {
                    self.open.contains(watch.fd) && self.watches.try_push(watch).is_ok()
                });
            }
        });
        complete &= listed.is_some();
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
        self.pipes.iter().all(|pipe| pipe.renew().is_ok())
            && self.counters.iter().all(Counter::rewind)
            && self.watches.iter().all(Watch::add)
    }
}

/// With its zero byte.
fn proc_path(folder: &str, fd: i32) -> ArrayString<32> {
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
