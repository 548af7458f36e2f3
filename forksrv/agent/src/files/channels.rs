//! The pipes, socket pairs, event counters and epoll sets that the target holds at the snapshot point.
//!
//! An event loop makes them before any input and uses them in every run. The server shares them with each
//! worker, so they are put back in place: emptied, filled with what they held, and watched as they were.

use core::fmt::Write;

use arrayvec::{ArrayString, ArrayVec};
use linux_raw_sys::errno::EEXIST;
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::FIONREAD;

use super::descriptors::FdSet;
use super::{each_line, file_status};
use crate::machine::kernel::Stop;

/// An event counter is read and written in pieces of this size, which suit a pipe too.
const PIECE: usize = 8;
const MAX_CONTENTS: usize = 16 * PIECE;
/// Enough to empty the largest pipe or socket. A semaphore, which gives up one count at a time, may need more.
const MAX_READS: usize = 1024;

/// Something that holds data until it is read.
struct Stream {
    reader: i32,
    writer: i32,
    contents: ArrayVec<u8, MAX_CONTENTS>,
}

impl Stream {
    /// Reads what is waiting, but does not wait.
    fn read(&self, into: &mut [u8]) -> usize {
        let mut entry = pollfd { fd: self.reader, events: POLLIN as i16, revents: 0 };
        let len = into.len();
        match syscall!(__NR_poll, &mut entry, 1, 0) {
            Ok(1) => syscall!(__NR_read, self.reader, into, len).unwrap_or(0) as usize,
            _ => 0,
        }
    }

    /// `None`, with nothing changed, if it holds too much.
    fn capture(reader: i32, writer: i32) -> Option<Self> {
        let mut stream = Self { reader, writer, contents: ArrayVec::new() };
        let mut piece = [0; PIECE];
        while stream.contents.remaining_capacity() >= PIECE
            && let len @ 1.. = stream.read(&mut piece)
        {
            stream.contents.try_extend_from_slice(&piece[..len]).ok()?;
        }
        (stream.refill() && !stream.contents.is_full()).then_some(stream)
    }

    fn refill(&self) -> bool {
        self.contents.chunks(PIECE).all(|piece| syscall!(__NR_write, self.writer, piece, piece.len()).is_ok())
    }

    fn rewind(&self) -> bool {
        let mut discarded = [0; 4096];
        (0..MAX_READS).any(|_| self.read(&mut discarded) == 0) && self.refill()
    }
}

/// One entry of an epoll set.
struct Watch {
    set: i32,
    fd: i32,
    event: epoll_event,
}

#[derive(Default)]
pub struct Channels {
    /// Their descriptors.
    pub members: FdSet,
    streams: ArrayVec<Stream, 32>,
    epoll_sets: FdSet,
    watches: ArrayVec<Watch, 64>,
    /// All of the snapshot's descriptors.
    open: FdSet,
}

impl Channels {
    /// Finds them among the `open` descriptors. `None` if any of them could not be put back.
    pub fn capture(open: FdSet, outputs: FdSet) -> Option<Self> {
        let mut channels = Self { open, ..Self::default() };
        for fd in open.iter().filter(|&fd| !outputs.contains(fd)) {
            let mut name = [0_u8; 32];
            syscall!(__NR_readlink, proc_path("fd", fd).as_bytes(), &mut name, 32).ok()?;
            if name.starts_with(b"anon_inode:[eventpoll]") {
                channels.add_epoll_set(fd)?;
            } else if name.starts_with(b"anon_inode:[eventfd]") {
                channels.add_stream(fd, fd)?;
            } else if name.starts_with(b"pipe:") {
                channels.add_pipe_end(fd)?;
            } else if is_half_of_a_pair(fd) {
                // Nothing tells which socket is the other half, so it cannot be refilled.
                (waiting_bytes(fd) == 0).then(|| channels.add_stream(fd, fd))??;
            } else {
                continue;
            }
            channels.members.set(fd, true);
        }
        // Watching anew can repeat an edge-triggered event, so the first run must see that too.
        channels.rewind().then_some(channels)
    }

    fn add_stream(&mut self, reader: i32, writer: i32) -> Option<()> {
        self.streams.try_push(Stream::capture(reader, writer)?).ok()
    }

    fn add_pipe_end(&mut self, fd: i32) -> Option<()> {
        let access = |fd: i32| syscall!(__NR_fcntl, fd, F_GETFL).map(|flags| flags as u32 & O_ACCMODE);
        if access(fd) == Ok(O_WRONLY) {
            return Some(());
        }
        let id = |fd| file_status(fd).map(|status| (status.st_dev, status.st_ino));
        match self.open.iter().find(|&other| id(other) == id(fd) && access(other) != Ok(O_RDONLY)) {
            Some(writer) if waiting_bytes(fd) <= MAX_CONTENTS - PIECE => self.add_stream(fd, writer),
            _ => (waiting_bytes(fd) == 0).then_some(()),
        }
    }

    fn add_epoll_set(&mut self, set: i32) -> Option<()> {
        self.epoll_sets.set(set, true);
        let mut complete = true;
        each_line(proc_path("fdinfo", set).as_bytes(), |line| {
            if line.starts_with(b"tfd:") {
                complete &= parse_watch(set, line).is_some_and(|watch| {
                    self.open.contains(watch.fd) && self.watches.try_push(watch).is_ok()
                });
            }
        })?;
        complete.then_some(())
    }

    /// Puts them all back, and tells whether that worked. The snapshot's descriptors must be in place.
    pub fn rewind(&self) -> bool {
        // What a run has opened itself leaves a set when it is closed.
        for set in self.epoll_sets.iter() {
            for fd in self.open.iter() {
                let _ = syscall!(__NR_epoll_ctl, set, EPOLL_CTL_DEL, fd, 0);
            }
        }
        self.streams.iter().all(Stream::rewind)
            && self.watches.iter().all(|Watch { set, fd, event }| {
                // Two descriptors may lead to one set.
                matches!(
                    syscall!(__NR_epoll_ctl, *set, EPOLL_CTL_ADD, *fd, event),
                    Ok(_) | Err(Stop::Errno(EEXIST))
                )
            })
    }
}

/// With its zero byte.
fn proc_path(folder: &str, fd: i32) -> ArrayString<32> {
    let mut path = ArrayString::new();
    let _ = write!(path, "/proc/self/{folder}/{fd}\0");
    path
}

fn waiting_bytes(fd: i32) -> usize {
    let mut count = 0_u32;
    let _ = syscall!(__NR_ioctl, fd, FIONREAD, &mut count);
    count as usize
}

/// Whether `fd` is a socket whose own address and whose peer's are only a family.
fn is_half_of_a_pair(fd: i32) -> bool {
    [__NR_getsockname, __NR_getpeername].into_iter().all(|number| {
        let (mut family, mut len) = (0_u16, 2_u32);
        syscall!(number, fd, &mut family, &mut len).is_ok() && len == 2
    })
}

/// Reads `tfd: DECIMAL events: HEX data: HEX`.
fn parse_watch(set: i32, line: &[u8]) -> Option<Watch> {
    let mut values = core::str::from_utf8(line).ok()?.split_ascii_whitespace().skip(1).step_by(2);
    let mut next = |radix| u64::from_str_radix(values.next()?, radix).ok();
    Some(Watch {
        set,
        fd: next(10)? as i32,
        event: epoll_event { events: next(16)? as u32, data: next(16)? },
    })
}
