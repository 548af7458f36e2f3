//! The pipes and socket pairs that the target holds at the snapshot point.
//!
//! Each worker makes its own, and makes them again after a run that changed them. If the server kept an end
//! open, a reader would never see the end of the data.

use arrayvec::ArrayVec;
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::FIONREAD;
use linux_raw_sys::net::{AF_UNIX, MSG_DONTWAIT, MSG_NOSIGNAL, SO_TYPE, SOL_SOCKET};

use super::descriptors::{FdSet, move_out_of_sight};
use super::{file_status, is_readable};
use crate::daemon::socket_option;
use crate::machine::kernel::{Reply, Stop};

const MAX_CONTENTS: usize = 512;

/// One descriptor for one side.
struct End {
    fd: i32,
    /// As `pipe` and `socketpair` number them.
    side: usize,
    close_on_exec: bool,
    status_flags: u64,
}

#[derive(Default)]
pub struct Pipe {
    /// `None` for a real pipe.
    socket_type: Option<u32>,
    ends: ArrayVec<End, 8>,
    contents: ArrayVec<u8, MAX_CONTENTS>,
}

impl Pipe {
    /// Takes over the pipe that `fd` reads from, and closes its descriptors among `open`.
    pub fn take(fd: i32, open: FdSet) -> Option<Self> {
        let side = |other| match syscall!(__NR_fcntl, other, F_GETFL).ok()? as u32 & O_ACCMODE {
            O_RDONLY => Some(0),
            O_WRONLY => Some(1),
            _ => None,
        };
        let len = waiting_bytes(fd);
        if side(fd) != Some(0) || len > MAX_CONTENTS {
            return None;
        }
        let mut pipe = Self::default();
        sharing(fd, open).try_for_each(|other| pipe.add_end(other, side(other)?))?;
        let mut probe = pollfd { fd, events: 0, revents: 0 };
        // The writer is another process, whose end cannot be made again.
        if pipe.ends.iter().all(|end| end.side == 0) && syscall!(__NR_poll, &mut probe, 1, 0) != Ok(1) {
            return None;
        }
        pipe.contents.extend(core::iter::repeat_n(0, len));
        syscall!(__NR_read, fd, &mut pipe.contents[..], len).ok()?;
        Some(pipe.closed())
    }

    /// The same for a socket pair, if it is empty and both its halves are among `open`.
    pub fn take_pair(fd: i32, open: FdSet) -> Option<Self> {
        let halves = || open.iter().filter(|&other| is_half_of_a_pair(other));
        if !is_half_of_a_pair(fd) || halves().any(|half| waiting_bytes(half) != 0) {
            return None;
        }
        let socket_type = socket_option(fd, SOL_SOCKET, SO_TYPE)?;
        // No call names the other half, but a byte finds it.
        syscall!(__NR_sendto, fd, b"?", 1, MSG_DONTWAIT | MSG_NOSIGNAL).ok()?;
        let peer = halves().find(|&half| waiting_bytes(half) != 0)?;
        syscall!(__NR_read, peer, &mut 0_u8, 1).ok()?;

        let mut pair = Self { socket_type: Some(socket_type), ..Self::default() };
        for (side, half) in [fd, peer].into_iter().enumerate() {
            sharing(half, open).try_for_each(|other| pair.add_end(other, side))?;
        }
        Some(pair.closed())
    }

    fn add_end(&mut self, fd: i32, side: usize) -> Option<()> {
        let close_on_exec = syscall!(__NR_fcntl, fd, F_GETFD).ok()? != 0;
        let status_flags = syscall!(__NR_fcntl, fd, F_GETFL).ok()?;
        self.ends.try_push(End { fd, side, close_on_exec, status_flags }).ok()
    }

    fn closed(self) -> Self {
        for fd in self.descriptors() {
            let _ = syscall!(__NR_close, fd);
        }
        self
    }

    pub fn descriptors(&self) -> impl Iterator<Item = i32> {
        self.ends.iter().map(|end| end.fd)
    }

    /// Whether it was empty at the snapshot point, and is so now.
    pub fn is_still_empty(&self) -> bool {
        let is_empty = |end: &End| match self.socket_type {
            Some(_) => !is_readable(end.fd),
            None => end.side == 1 || waiting_bytes(end.fd) == 0,
        };
        self.contents.is_empty() && self.ends.iter().all(is_empty)
    }

    /// Puts a new one behind its descriptors.
    pub fn renew(&self) -> Result<(), Stop> {
        let mut made = [0_i32; 2];
        match self.socket_type {
            Some(socket_type) => syscall!(__NR_socketpair, AF_UNIX, socket_type, 0, &mut made),
            None => syscall!(__NR_pipe, &mut made),
        }?;
        // They may have got the very numbers that are to be filled.
        let sides = made.map(|fd| move_out_of_sight(fd as u64));
        let placed = self.place(sides);
        for side in sides.into_iter().flatten() {
            let _ = syscall!(__NR_close, side);
        }
        placed
    }

    fn place(&self, sides: [Reply; 2]) -> Result<(), Stop> {
        if !self.contents.is_empty() {
            syscall!(__NR_write, sides[1]?, &self.contents[..], self.contents.len())?;
        }
        for end in &self.ends {
            syscall!(__NR_dup3, sides[end.side]?, end.fd, if end.close_on_exec { O_CLOEXEC } else { 0 })?;
            syscall!(__NR_fcntl, end.fd, F_SETFL, end.status_flags)?;
        }
        Ok(())
    }
}

/// Those of `open` that lead to the same pipe or socket as `fd`.
fn sharing(fd: i32, open: FdSet) -> impl Iterator<Item = i32> {
    let id = |fd| file_status(fd).map(|status| (status.st_dev, status.st_ino));
    let own = id(fd);
    open.iter().filter(move |&other| id(other) == own)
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
