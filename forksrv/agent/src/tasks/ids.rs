//! Process ids that are the same in every run.
//!
//! Every worker goes by the id of the process that became the snapshot. Its children have real ids, which the kernel
//! lets the agent choose in a process namespace of the sandbox's own.

use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::errno::{EINVAL, ESRCH};
use linux_raw_sys::general::*;

use crate::calls::Call;
use crate::files::is_readable;
use crate::machine::fixed::mailbox;
use crate::machine::kernel::{Reply, Stop};

#[derive(Clone, Copy)]
pub struct Ids {
    pub own: u32,
    /// The id that the main process goes by, and the one that it really has.
    main: (u32, u32),
    /// The parent of the main process, which is the sandbox's.
    guardian: u32,
    /// The last id that was given out before the snapshot.
    earlier: u32,
    pub has_children: bool,
}

impl Ids {
    pub fn first(pid: u32) -> Self {
        let guardian = syscall!(__NR_getppid).unwrap_or(0) as u32;
        Self { own: pid, main: (pid, pid), guardian, earlier: pid, has_children: false }
    }

    pub fn take_snapshot(&mut self) {
        // A daemon may have gone into the background.
        let earlier = self.earlier.wrapping_add(mailbox().forks.load(Relaxed));
        *self = Self { earlier, ..Self::first(self.own) };
    }

    pub fn become_worker(&mut self) {
        self.main.1 = syscall!(__NR_getpid).unwrap_or(0) as u32;
    }

    fn is_main(&self) -> bool {
        self.own == self.main.0
    }

    /// Whether the run has other processes.
    pub fn has_relatives(&self) -> bool {
        let any_child = || syscall!(__NR_waitid, P_ALL, 0, 0, WEXITED | WNOHANG | WNOWAIT | __WALL).is_ok();
        !self.is_main() || self.has_children && any_child()
    }

    /// Whether a signal for `pid` would leave the run for the process that holds the sandbox.
    pub fn is_guardian(&self, pid: i32) -> bool {
        pid as u32 == self.guardian
    }

    /// The real form of a process id, or of a negated group id.
    pub fn real(&self, pid: i32) -> i32 {
        let (seen, real) = self.main;
        if pid.unsigned_abs() == seen { pid.signum() * real as i32 } else { pid }
    }

    /// The reverse of [`Self::real`].
    pub fn seen(&self, pid: u32) -> u32 {
        if pid == self.main.1 { self.main.0 } else { pid }
    }

    /// The ids that `/proc` does not know the main process by, and does.
    pub fn renamed(&self) -> Option<(u32, u32)> {
        Some(self.main).filter(|(seen, real)| seen != real)
    }

    pub fn parent(&self) -> Reply {
        let real = if self.is_main() { self.main.0 } else { syscall!(__NR_getppid)? as u32 };
        // The server adopts orphans.
        Ok(if real == self.main.0 { self.guardian } else { self.seen(real) }.into())
    }

    /// The calls that get and set groups and sessions.
    pub fn job_control(&self, call: &Call) -> Reply {
        let [pid, group] = [0, 1].map(|index| self.real(call.args[index] as i32));
        match call.number {
            // The kernel refuses the leader of a group, which a program that a script starts is not.
            __NR_setsid if self.is_main() => Ok(self.own.into()),
            number => syscall!(number, pid, group).map(|id| self.seen(id as u32).into()),
        }
    }

    /// Tells the fuzzer that the run makes another process, and gives the id for it.
    pub fn count_child(&self) -> u32 {
        self.earlier.wrapping_add(1).wrapping_add(mailbox().forks.fetch_add(1, Relaxed))
    }
}

/// Out of the way of a run's children, and below every default `kernel.pid_max`.
pub const WORKER_ID: u32 = 30_000;

/// One process of a run may kill another at any moment. `pid` is a real id.
pub fn has_ended(pid: u32) -> bool {
    match syscall!(__NR_pidfd_open, pid, 0) {
        Ok(fd) => {
            let ended = is_readable(fd as i32);
            let _ = syscall!(__NR_close, fd);
            ended
        }
        Err(why) => matches!(why, Stop::Errno(ESRCH | EINVAL)),
    }
}
