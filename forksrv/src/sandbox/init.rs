//! The fuzzer's hold on an instance's init process.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Once};
use std::time::Duration;

use memmap2::{MmapMut, MmapOptions};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, Shutdown};
use rustix::process::{self, Pid, WaitId, WaitIdOptions};

use super::census::Census;
use super::child::{self, Plan};
use super::sys::set_signal_mask;
use super::watch::Excess;
use crate::Error;
use crate::printable::printable_path;

/// Only the pages that init touches cost anything.
const STACK_LEN: usize = 1 << 20;
/// How long to wait for an instance to end. Only a process stuck in the kernel takes longer.
const PATIENCE: Duration = Duration::from_secs(10);
const NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS;

/// Dropping it ends every process of the instance.
pub(super) struct Init {
    pid: i32,
    pidfd: OwnedFd,
    channel: Arc<OwnedFd>,
    plan: Arc<Plan>,
    stack: Option<MmapMut>,
}

/// Ends every process of an instance, from any thread.
pub(crate) struct KillSwitch(Arc<OwnedFd>);

impl KillSwitch {
    pub(crate) fn pull(&self) {
        // It cannot fail on a connected socket.
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

/// Whether the process behind `pidfd` has ended, or does within `patience`.
pub(crate) fn ends_within(pidfd: BorrowedFd, patience: Duration) -> bool {
    let timeout = patience.try_into().ok();
    retry_on_intr(|| poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], timeout.as_ref())) == Ok(1)
}

/// Waits for a child or tracee to end. For any other process it returns at once.
pub(super) fn reap(pidfd: BorrowedFd) {
    let options = WaitIdOptions::EXITED | WaitIdOptions::from_bits_retain(libc::__WALL as u32);
    // A tracee's stops are reported too, asked for or not.
    while let Ok(Some(status)) = retry_on_intr(|| process::waitid(WaitId::PidFd(pidfd), options)) {
        if !status.trapped() {
            break;
        }
    }
}

impl Init {
    /// Starts init on `plan`, whose children talk to `channel`.
    pub(super) fn start(plan: Plan, channel: OwnedFd) -> Result<Self, Error> {
        let namespaces = if plan.host_scratch.is_none() { NAMESPACES } else { 0 };
        let mut stack =
            MmapOptions::new().len(STACK_LEN).stack().map_anon().map_err(Error::setup("map a stack"))?;
        let plan = Arc::new(plan);
        let mut pidfd = -1;
        // The fuzzer's signal handlers must never run in init.
        let mask = set_signal_mask(u64::MAX);
        // With no exit signal, init is hidden from a plain `wait` elsewhere in the fuzzer.
        let flags = libc::CLONE_VM | libc::CLONE_PIDFD | namespaces;
        let (top, argument) = (stack.as_mut_ptr_range().end.cast(), Arc::as_ptr(&plan).cast_mut().cast());
        // SAFETY: the stack and the plan are freed only once init has ended, and init keeps to the rules
        // for sharing memory that its module sets out.
        let pid = unsafe { libc::clone(child::init, top, flags, argument, &raw mut pidfd) };
        let error = io::Error::last_os_error();
        set_signal_mask(mask);
        if pid < 0 {
            return Err(Error::setup(if namespaces == 0 { "start a process" } else { "create namespaces" })(
                error,
            ));
        }
        // SAFETY: `clone` has just made this descriptor.
        let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
        let init = Self { pid, pidfd, channel: channel.into(), plan, stack: Some(stack) };
        if namespaces != 0 {
            map_ids(pid).map_err(Error::setup("map ids into a user namespace"))?;
        }
        init.go();
        Ok(init)
    }

    /// Lets the waiting child go on. If it has died instead, the next report tells.
    pub(super) fn go(&self) {
        let _ = net::send(&self.channel, &[0], SendFlags::NOSIGNAL);
    }

    pub(super) fn census(&self) -> io::Result<Census> {
        Census::of_init(self.pid, self.plan.host_scratch.is_none())
    }

    /// Ends every process, and tells whether they have gone in time.
    pub(super) fn end(&self) -> bool {
        self.kill_switch().pull();
        ends_within(self.pidfd.as_fd(), PATIENCE)
    }

    pub(super) fn kill_switch(&self) -> KillSwitch {
        KillSwitch(Arc::clone(&self.channel))
    }

    /// The next report's tag, value and sender; `None` once init has ended.
    fn receive(&self) -> Option<(i32, i32, Pid)> {
        let mut words = [[0; 4]; 2];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut buffers = [IoSliceMut::new(words.as_flattened_mut())];
        let received =
            retry_on_intr(|| net::recvmsg(&self.channel, &mut buffers, &mut control, RecvFlags::empty()));
        received.ok().filter(|message| message.bytes != 0)?;
        let [tag, value] = words.map(i32::from_ne_bytes);
        match control.drain().next()? {
            RecvAncillaryMessage::ScmCredentials(sender) => Some((tag, value, sender.pid)),
            _ => None,
        }
    }

    /// Waits until the target is about to call `execve`, and gives its id on the host.
    pub(super) fn await_target(&self) -> Result<Pid, Error> {
        match self.receive() {
            Some((child::READY, _, sender)) => Ok(sender),
            other => Err(self.explain(other)),
        }
    }

    /// Why the target ended before its first instruction.
    pub(super) fn failure(&self) -> Error {
        self.explain(self.receive())
    }

    fn explain(&self, report: Option<(i32, i32, Pid)>) -> Error {
        let path = printable_path(&*self.plan.program.to_string_lossy());
        match report {
            Some((child::EXEC_FAILED, errno, _)) => {
                Error::Exec { path, cause: io::Error::from_raw_os_error(errno) }
            }
            Some((child::ENDED, ..)) | None => Error::Exec { path, cause: io::Error::other("it was killed") },
            Some((index, errno, _)) => Error::Setup {
                action: self
                    .plan
                    .steps
                    .get(index as usize)
                    .map_or("start the target".into(), |step| step.describe()),
                cause: io::Error::from_raw_os_error(errno),
            },
        }
    }

    /// Waits for the target's wait status. If init was killed, so was the target.
    pub(super) fn await_status(&self) -> i32 {
        match self.receive() {
            Some((child::ENDED, status, _)) => status,
            Some((child::TOOK_TOO_MUCH, excess, _)) => {
                static TOLD: Once = Once::new();
                TOLD.call_once(|| {
                    tracing::warn!("a run was ended because the target {}", Excess::describe(excess))
                });
                libc::SIGKILL
            }
            _ => libc::SIGKILL,
        }
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        if self.end() {
            reap(self.pidfd.as_fd());
        } else {
            tracing::warn!("a process of the target is slow to die; going on without waiting for it");
            std::mem::forget((self.stack.take(), Arc::clone(&self.plan)));
        }
    }
}

/// Gives ids the same numbers inside as outside: all of them if the fuzzer may, else only its own.
fn map_ids(pid: i32) -> io::Result<()> {
    std::fs::write(format!("/proc/{pid}/setgroups"), "deny")?;
    for (map, own) in [("uid_map", process::geteuid().as_raw()), ("gid_map", process::getegid().as_raw())] {
        let all: String = std::fs::read_to_string(format!("/proc/self/{map}"))?
            .lines()
            .filter_map(|range| {
                let mut fields = range.split_whitespace();
                Some(format!("{0} {0} {1}\n", fields.next()?, fields.nth(1)?))
            })
            .collect();
        let path = format!("/proc/{pid}/{map}");
        std::fs::write(&path, all).or_else(|_| std::fs::write(&path, format!("{own} {own} 1")))?;
    }
    Ok(())
}
