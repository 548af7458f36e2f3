//! What a run has done to the descriptor table.

use linux_raw_sys::errno::EMFILE;
use linux_raw_sys::general::*;
use ptfuzz_abi::layout::CONTROL_FD;

use super::file_status;
use crate::machine::kernel::{Reply, error};
use crate::memory;

/// Carries the agent's state across `execve`.
pub const HERITAGE_FD: i32 = CONTROL_FD - 1;
/// The descriptors from here up to [`CONTROL_FD`] are the agent's.
pub const FIRST_HIDDEN: i32 = CONTROL_FD - 127;

/// The last that the agent holds for good. The rest are for the working directory, the client of a daemon, and
/// passing needs.
pub const LAST_SPARE: u64 = HERITAGE_FD as u64 - 7;

pub fn is_hidden(fd: i32) -> bool {
    (FIRST_HIDDEN..=CONTROL_FD).contains(&fd)
}

/// A copy of `fd` that the target cannot see.
pub fn hidden_copy(fd: u64) -> Reply {
    syscall!(__NR_fcntl, fd, F_DUPFD_CLOEXEC, FIRST_HIDDEN)
}

/// The same, and closes `fd`.
pub fn move_out_of_sight(fd: u64) -> Reply {
    let copy = hidden_copy(fd);
    let _ = syscall!(__NR_close, fd);
    copy
}

/// A set of descriptors below the hidden ones.
#[derive(Clone, Copy, Default)]
pub struct FdSet([u64; FIRST_HIDDEN as usize / 64]);

impl FdSet {
    /// Asks the kernel which are open.
    pub fn open() -> Self {
        let mut open = Self::default();
        (0..FIRST_HIDDEN).for_each(|fd| open.set(fd, syscall!(__NR_fcntl, fd, F_GETFD).is_ok()));
        open
    }

    pub fn contains(&self, fd: i32) -> bool {
        self.0.get(fd as usize / 64).is_some_and(|word| word & 1 << (fd & 63) != 0)
    }

    pub fn set(&mut self, fd: i32, member: bool) {
        if let Some(word) = self.0.get_mut(fd as usize / 64) {
            *word = *word & !(1 << (fd & 63)) | u64::from(member) << (fd & 63);
        }
    }

    pub fn iter(self) -> impl Iterator<Item = i32> {
        (0..).step_by(64).zip(self.0).flat_map(|(first, mut word)| {
            core::iter::from_fn(move || {
                let bit = (word != 0).then(|| word.trailing_zeros() as i32)?;
                word &= word - 1;
                Some(first + bit)
            })
        })
    }
}

#[derive(Clone)]
pub struct Descriptors {
    /// Those that lead to the stdout or stderr that the target started with.
    pub outputs: FdSet,
    /// Those that lead to a daemon's log, which it cannot read back through them, or to `/dev/null`.
    pub logs: FdSet,
    /// Those that lead to a device for random bytes.
    pub random: FdSet,
    /// Those that this run has opened and not closed.
    pub opened: FdSet,
    /// Those among them that are copies of one from the snapshot.
    pub copies: FdSet,
    /// The snapshot's that this run has used.
    pub used: FdSet,
    /// The snapshot's whose file this run has changed.
    pub changed: FdSet,
    /// The snapshot's that this run has closed, replaced or given other flags.
    pub replaced: FdSet,
    pub file_context_changed: bool,
    /// Whether this run has taken or released a lock through one of the snapshot's.
    pub has_locked: bool,
}

impl Descriptors {
    pub const STANDARD_OUTPUTS: FdSet = {
        let mut set = [0; _];
        set[0] = 0b110;
        FdSet(set)
    };

    pub fn new(outputs: FdSet) -> Self {
        let none = FdSet::default();
        Self {
            outputs,
            logs: none,
            random: none,
            opened: none,
            copies: none,
            used: none,
            changed: none,
            replaced: none,
            file_context_changed: false,
            has_locked: false,
        }
    }

    pub fn take_snapshot(&mut self) {
        *self = Self { random: self.random, ..Self::new(self.outputs) };
    }

    pub fn find_logs(&mut self) {
        const NULL_DEVICE: u64 = 0x103;
        for fd in FdSet::open().iter() {
            let (Some(status), Ok(flags)) = (file_status(fd), syscall!(__NR_fcntl, fd, F_GETFL)) else {
                continue;
            };
            let is_log = match status.st_mode & S_IFMT {
                S_IFREG => flags as u32 & (O_ACCMODE | O_APPEND) == O_WRONLY | O_APPEND,
                S_IFCHR => status.st_rdev == NULL_DEVICE && flags as u32 & O_ACCMODE != O_RDONLY,
                _ => false,
            };
            self.logs.set(fd, is_log);
        }
    }

    pub fn outputs_after_exec(&self) -> FdSet {
        let mut kept = self.outputs;
        self.outputs.iter().for_each(|fd| kept.set(fd, syscall!(__NR_fcntl, fd, F_GETFD) == Ok(0)));
        kept
    }

    /// Notes a descriptor that the kernel has just numbered, and moves it if that number is the agent's.
    pub fn admit(&mut self, fd: u64) -> Reply {
        self.opened(fd as i32);
        if !is_hidden(fd as i32) {
            return Ok(fd);
        }
        let command = if syscall!(__NR_fcntl, fd, F_GETFD)? == 0 { F_DUPFD } else { F_DUPFD_CLOEXEC };
        let moved = syscall!(__NR_fcntl, fd, command, CONTROL_FD + 1);
        let _ = syscall!(__NR_close, fd);
        moved.or(error(EMFILE))
    }

    pub fn opened(&mut self, fd: i32) {
        if fd >= FIRST_HIDDEN {
            memory::stop_tracking();
        }
        self.opened.set(fd, true);
    }

    pub fn closed(&mut self, fd: i32) {
        if !self.opened.contains(fd) {
            self.replaced.set(fd, true);
        }
        for set in [&mut self.opened, &mut self.copies, &mut self.outputs, &mut self.logs, &mut self.random] {
            set.set(fd, false);
        }
    }

    /// Whether `fd`, if it is open, shares its file with the snapshot.
    pub fn is_inherited(&self, fd: i32) -> bool {
        fd >= 0 && (!self.opened.contains(fd) || self.copies.contains(fd))
    }
}
