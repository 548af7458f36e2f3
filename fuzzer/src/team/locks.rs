//! Locks between workers. Each is a byte of one file, so the kernel frees those of a worker that dies.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::rc::Rc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

#[derive(Clone, Copy)]
pub enum Lock {
    /// Writing to the journal, and numbering files.
    Pen,
    /// Confirming and saving one of these.
    Crashes,
    Hangs,
    Kills,
    /// Running on a core that several workers share, and being the next to.
    Core(u32),
    NextOnCore(u32),
    /// Trimming or sweeping the entry with this index.
    Entry(u32),
    /// A kind of work that is done once, and the number of the piece.
    Chore(u8, u32),
}

impl Lock {
    fn byte(self) -> i64 {
        let (kind, number) = match self {
            Self::Pen => (0, 0),
            Self::Crashes => (0, 1),
            Self::Hangs => (0, 2),
            Self::Kills => (0, 3),
            Self::Core(core) => (1, core),
            Self::NextOnCore(core) => (2, core),
            Self::Entry(index) => (3, index),
            Self::Chore(kind, number) => (4 + i64::from(kind), number),
        };
        kind << 32 | i64::from(number)
    }
}

/// A path under which this process can open `file` again, as if it were another process.
pub fn path_to(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

pub struct Locks(Rc<File>);

/// Frees its lock when dropped. The default holds nothing, which is all that a sole worker needs.
#[derive(Default)]
pub struct Held(Option<(Rc<File>, Lock)>);

impl Locks {
    pub fn open(shared: &File) -> io::Result<Self> {
        Ok(Self(File::options().write(true).open(path_to(shared))?.into()))
    }

    pub fn wait_for(&self, lock: Lock) -> io::Result<Held> {
        loop {
            match fcntl(&*self.0, FcntlArg::F_OFD_SETLKW(&request(lock, libc::F_WRLCK))) {
                Err(Errno::EINTR) => {}
                result => return Ok(result.map(|_| Held(Some((self.0.clone(), lock))))?),
            }
        }
    }

    /// `None` while another worker has it.
    pub fn try_for(&self, lock: Lock) -> io::Result<Option<Held>> {
        match fcntl(&*self.0, FcntlArg::F_OFD_SETLK(&request(lock, libc::F_WRLCK))) {
            Err(Errno::EAGAIN) => Ok(None),
            result => Ok(result.map(|_| Some(Held(Some((self.0.clone(), lock)))))?),
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some((file, lock)) = &self.0 {
            let _ = fcntl(&**file, FcntlArg::F_OFD_SETLK(&request(*lock, libc::F_UNLCK)));
        }
    }
}

fn request(lock: Lock, kind: i32) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: lock.byte(),
        l_len: 1,
        l_pid: 0,
    }
}
