//! The locks that the target holds on files at the snapshot point.
//!
//! Those of `flock` and of an open file are shared with the server, and so outlast a run. Those of `lockf` belong
//! to one process, and a worker would find the server's in its way.

use arrayvec::ArrayVec;
use linux_raw_sys::general::*;

use super::channels::proc_path;
use super::each_line;
use crate::fuzzer::fail_over_limit;

const MAX_LOCKS: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Flock,
    OfProcess,
    OfOpenFile,
}

#[derive(Clone, Copy)]
struct Lock {
    /// A hidden descriptor.
    fd: u64,
    kind: Kind,
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    mode: u32,
    start: i64,
    /// Zero is up to any end.
    len: i64,
}

impl Lock {
    /// From `lock: 1: POSIX ADVISORY WRITE PID DEVICE:INODE FIRST LAST`, where the last may be `EOF`.
    fn parse(fd: u64, line: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(line.strip_prefix(b"lock:")?).ok()?.split_ascii_whitespace();
        let kind = match words.nth(1)? {
            "FLOCK" => Kind::Flock,
            "POSIX" => Kind::OfProcess,
            "OFDLCK" => Kind::OfOpenFile,
            _ => return None,
        };
        let mode = if words.nth(1)? == "WRITE" { F_WRLCK } else { F_RDLCK };
        let start: i64 = words.nth(2)?.parse().ok()?;
        let len = words.next()?.parse::<i64>().map_or(0, |last| last - start + 1);
        Some(Self { fd, kind, mode, start, len })
    }

    fn set(&self) {
        let &Self { fd, kind, mode, start, len } = self;
        let range =
            flock { l_type: mode as i16, l_whence: SEEK_SET as i16, l_start: start, l_len: len, l_pid: 0 };
        let _ = match (kind, mode) {
            (Kind::OfProcess, _) => syscall!(__NR_fcntl, fd, F_SETLK, &range),
            (Kind::OfOpenFile, _) => syscall!(__NR_fcntl, fd, F_OFD_SETLK, &range),
            (Kind::Flock, F_UNLCK) => syscall!(__NR_flock, fd, LOCK_UN),
            (Kind::Flock, F_RDLCK) => syscall!(__NR_flock, fd, LOCK_SH | LOCK_NB),
            (Kind::Flock, _) => syscall!(__NR_flock, fd, LOCK_EX | LOCK_NB),
        };
    }
}

#[derive(Default)]
pub struct Locks(ArrayVec<Lock, MAX_LOCKS>);

impl Locks {
    /// Adds those of the file behind the hidden descriptor `fd`.
    pub fn capture(&mut self, fd: u64) {
        each_line(proc_path("fdinfo", fd as i32).as_bytes(), |line| {
            if Lock::parse(fd, line).is_some_and(|lock| self.0.try_push(lock).is_err()) {
                fail_over_limit(MAX_LOCKS, "file locks")
            }
        });
    }

    /// Gives up every lock on the file behind `fd`.
    pub fn release(fd: u64) {
        for kind in [Kind::Flock, Kind::OfProcess, Kind::OfOpenFile] {
            Lock { fd, kind, mode: F_UNLCK, start: 0, len: 0 }.set();
        }
    }

    /// Takes them all for this process.
    pub fn acquire(&self) {
        self.0.iter().for_each(Lock::set);
    }
}
