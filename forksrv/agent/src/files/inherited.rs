//! The descriptors, working directory and file mode mask at the snapshot point.

use arrayvec::ArrayVec;
use linux_raw_sys::general::*;

use super::channels::Channels;
use super::descriptors::{Descriptors, FIRST_HIDDEN, FdSet, LAST_SPARE, hidden_copy, move_out_of_sight};
use super::locks::Locks;
use crate::fuzzer::fail_over_limit;

const MAX_INHERITED: usize = LAST_SPARE as usize + 1 - FIRST_HIDDEN as usize;

struct Entry {
    fd: i32,
    /// A hidden copy.
    spare: u64,
    close_on_exec: bool,
    status_flags: u64,
    offset: Option<u64>,
}

impl Entry {
    /// Resets what the descriptor shares with its copies, the server's among them.
    fn rewind(&self) {
        if let Some(offset) = self.offset {
            let _ = syscall!(__NR_lseek, self.spare, offset, SEEK_SET);
        }
        let _ = syscall!(__NR_fcntl, self.spare, F_SETFL, self.status_flags);
    }
}

pub struct Inherited {
    entries: ArrayVec<Entry, MAX_INHERITED>,
    pub channels: Channels,
    locks: Locks,
    directory: Option<u64>,
    umask: u64,
}

impl Inherited {
    /// `is_idle`: the target has dealt with every event so far.
    pub fn capture(descriptors: &Descriptors, is_idle: bool) -> Self {
        let mut entries = ArrayVec::new();
        let open = FdSet::open();
        let channels = Channels::capture(open, is_idle);
        for fd in open.iter() {
            let Ok(flags) = syscall!(__NR_fcntl, fd, F_GETFD) else { continue };
            let Some(spare) = hidden_copy(fd as u64).ok().filter(|_| !entries.is_full()) else {
                fail_over_limit(MAX_INHERITED, "files open")
            };
            entries.push(Entry {
                fd,
                spare,
                close_on_exec: flags & u64::from(FD_CLOEXEC) != 0,
                status_flags: syscall!(__NR_fcntl, fd, F_GETFL).unwrap_or(0),
                offset: syscall!(__NR_lseek, fd, 0, SEEK_CUR)
                    .ok()
                    .filter(|_| !descriptors.outputs.contains(fd)),
            });
        }
        let directory = syscall!(__NR_open, c".", O_PATH).and_then(move_out_of_sight).ok();
        let umask = syscall!(__NR_umask, 0).unwrap_or(0);
        let _ = syscall!(__NR_umask, umask);
        let mut inherited = Self { entries, channels, locks: Locks::default(), directory, umask };
        for file in Self::files(&inherited.entries) {
            inherited.locks.capture(file);
        }
        Self::files(&inherited.entries).for_each(Locks::release);
        inherited
    }

    /// The hidden copies of those that can be locked.
    fn files(entries: &[Entry]) -> impl Iterator<Item = u64> {
        entries.iter().filter(|entry| entry.offset.is_some()).map(|entry| entry.spare)
    }

    /// Gives a worker the snapshot's locks, and no others on its files.
    pub fn reset_locks(&self) {
        Self::files(&self.entries).for_each(Locks::release);
        self.locks.acquire();
    }

    /// Undoes, from the server, what a worker did to the open files that the two share.
    pub fn rewind_all(&self) {
        self.entries.iter().for_each(Entry::rewind);
    }

    /// Undoes what a run did, and tells whether that worked.
    pub fn restore(&self, run: &Descriptors) -> bool {
        for fd in run.opened.iter() {
            let _ = syscall!(__NR_close, fd);
        }
        let mut complete = true;
        for entry in &self.entries {
            if run.replaced.contains(entry.fd) {
                let flags = if entry.close_on_exec { O_CLOEXEC } else { 0 };
                complete &= syscall!(__NR_dup3, entry.spare, entry.fd, flags).is_ok();
            }
            if run.used.contains(entry.fd) {
                entry.rewind();
            }
        }
        complete &= self.channels.restore(run);
        // Closing any descriptor of a file drops the process's locks on it.
        if run.has_locked {
            self.reset_locks()
        } else {
            self.locks.acquire()
        }
        if run.file_context_changed {
            let _ = syscall!(__NR_umask, self.umask);
            complete &= self.directory.is_some_and(|directory| syscall!(__NR_fchdir, directory).is_ok());
        }
        complete
    }
}
