//! One started target, with every process and file that it makes.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::census::Census;
use super::init::{self, Init, KillSwitch};
use super::network::{ClientSockets, HostSocketFile};
use super::scratch::Scratch;
use super::tracee::{steady_auxiliary_vector, wait_for};
use crate::journal::Journal;
use crate::{Error, Listen};

/// The target's first process. Dropping it kills it and, as init cannot reap a tracee, lets go of it.
struct FirstProcess {
    pid: Pid,
    pidfd: OwnedFd,
}

impl Drop for FirstProcess {
    fn drop(&mut self) {
        if pidfd_send_signal(&self.pidfd, Signal::KILL).is_ok() {
            // A traced leader is reported only after its traced threads.
            let threads =
                std::fs::read_dir(format!("/proc/{}/task", self.pid)).into_iter().flatten().flatten();
            let ids =
                threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok()).map(Pid::from_raw);
            for thread in ids.filter(|&thread| thread != self.pid) {
                while wait_for(thread).is_ok_and(|(_, status)| libc::WIFSTOPPED(status)) {}
            }
            init::reap(self.pidfd.as_fd());
        }
    }
}

/// A target in its sandbox. Dropping it ends and reaps every process there, and discards their files.
///
/// Whoever traces processes other than the first must detach or reap them before that.
pub struct Instance {
    // The order of the fields is the order of tearing down.
    first: FirstProcess,
    init: Init,
    journal: Journal,
    _scratch: Scratch,
    /// Under inetd, the connection stays open for as long as these do.
    pub(crate) client: ClientSockets,
    pub(super) socket_file: Option<HostSocketFile>,
    input_path: PathBuf,
    status: Option<ExitStatus>,
}

impl Instance {
    /// Takes the target that `init` is starting through `execve`.
    pub(super) fn attach(
        init: Init,
        scratch: Scratch,
        input_path: PathBuf,
        input_is_stdin: bool,
        steady: bool,
    ) -> Result<Self, Error> {
        let target = init.await_target()?;
        let pid = Pid::from_raw(target.as_raw_pid());
        let pidfd = pidfd_open(target, PidfdFlags::empty()).map_err(Error::setup("open a pidfd"))?;
        let first = FirstProcess { pid, pidfd };
        let journal = Journal::open(pid, scratch.host_path(), &input_path, input_is_stdin)
            .map_err(Error::setup("open the input file in the sandbox"))?;

        let options =
            Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_EXITKILL;
        ptrace::seize(pid, options).map_err(|errno| Error::Ptrace(errno.into()))?;
        init.go();
        // The first stop is inside `execve`, which would still overwrite a register; the second is after it.
        loop {
            let (_, status) = wait_for(pid).map_err(Error::Ptrace)?;
            // Resuming fails only if the target was killed, which the next wait tells.
            let _ = match status >> 8 {
                _ if !libc::WIFSTOPPED(status) => return Err(init.failure()),
                stop if stop == libc::SIGTRAP | 0x80 => break,
                stop if stop >> 8 == libc::PTRACE_EVENT_EXEC => ptrace::syscall(pid, None),
                stop => ptrace::cont(pid, nix::sys::signal::Signal::try_from(stop).ok()),
            };
        }
        if steady {
            steady_auxiliary_vector(pid).map_err(Error::Ptrace)?;
        }
        // If memory runs out, the kernel should pick the target. The sandbox holds without this.
        let _ = std::fs::write(format!("/proc/{pid}/oom_score_adj"), "1000");
        Ok(Self {
            first,
            init,
            journal,
            _scratch: scratch,
            client: ClientSockets::default(),
            socket_file: None,
            input_path,
            status: None,
        })
    }

    /// The id of the target's first process on the host.
    pub fn pid(&self) -> Pid {
        self.first.pid
    }

    /// A handle on that process, which becomes readable when it ends.
    pub fn pidfd(&self) -> BorrowedFd<'_> {
        self.first.pidfd.as_fd()
    }

    /// Waits for the first process to end, and says how it did. Other processes may live on.
    pub fn wait(&mut self) -> ExitStatus {
        *self.status.get_or_insert_with(|| {
            init::reap(self.first.pidfd.as_fd());
            ExitStatus::from_raw(self.init.await_status())
        })
    }

    /// The sockets that listen or, for datagrams, are bound, each as `--listen` would name it.
    pub fn sockets(&self) -> Vec<Listen> {
        self.census().map_or_default(|census| census.socket_names())
    }

    pub(crate) fn census(&self) -> std::io::Result<Census> {
        self.init.census()
    }

    /// Ends every process, none of which may be traced, and lets go of the daemon's socket.
    pub(crate) fn end(&mut self) {
        self.init.end();
        (self.client, self.socket_file) = Default::default();
    }

    pub(crate) fn kill_switch(&self) -> KillSwitch {
        self.init.kill_switch()
    }

    /// The input file's path as the target sees it. Without namespaces only its length is the same in
    /// every instance.
    pub fn input_path(&self) -> &Path {
        &self.input_path
    }

    /// The input file, open for reading and writing and empty at first. If the target replaces the file,
    /// [`Journal::undo`] points the same descriptor at the new one.
    pub fn input_file(&self) -> &File {
        self.journal.input_file()
    }

    /// The record of what the current run does to files.
    pub fn journal(&mut self) -> &mut Journal {
        &mut self.journal
    }
}
