//! A target that takes its input on a socket.
//!
//! The agent is the [`client`] of a real socket, and takes its next step whenever the daemon has nothing left
//! to do. Each thread's waits pass through the agent, and the [`roster`] extends that to processes.

mod client;
mod inetd;
mod roster;
mod socket;

use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

pub use client::Conversation;
use client::{Client, Step};
use inetd::Inetd;
use ptfuzz_abi::mailbox::End;
pub use roster::Member;
use socket::Endpoint;
pub use socket::socket_option;

use crate::machine::fixed::mailbox;
use crate::machine::kernel::Stop;
use crate::{Agent, Role, fuzzer};

/// The snapshot waits for a lull of this length between two timers, so that none goes off in a run.
const LULL: Duration = Duration::from_millis(50);
/// How many timers may go off before it is taken without one.
const MAX_WARM_UPS: u32 = 1000;
/// How often a daemon may find itself idle without the socket before it is given up on.
const MAX_IDLE_TURNS: u32 = 5000;

/// What lasts from run to run.
#[derive(Default)]
pub struct Daemon {
    /// Where the socket is, once a thread has waited on it.
    endpoint: Option<Endpoint>,
    client: Client,
    inetd: Option<Inetd>,
    pub member: Member,
    /// A thread that has looked at the socket without waiting. Its sleeps count as waits for it.
    pub poller: Option<u32>,
    warm_ups: u32,
    idle_turns: u32,
}

impl Agent {
    pub fn is_daemon(&self) -> bool {
        self.settings.daemon.is_some()
    }

    /// Whether it matters what the running thread's call waits for.
    pub fn seeks_socket(&mut self) -> bool {
        self.is_daemon() && self.process.conversation.step == Step::Connect && !self.wait().is_dormant
    }

    /// Notes that the running thread waits for `fd`, and tells whether that is the socket.
    pub fn note_awaited(&mut self, fd: i32) -> bool {
        let Some(found) = self.settings.daemon.and_then(|daemon| Endpoint::of(fd, &daemon.socket)) else {
            return false;
        };
        self.wait().on_socket = true;
        if self.daemon.endpoint.is_none_or(|known| known.is_ipv6()) {
            self.daemon.endpoint = Some(found);
        }
        true
    }

    fn awaits_socket(&mut self) -> bool {
        self.threads.all().iter().any(|thread| thread.call.is_some_and(|wait| wait.on_socket))
    }

    /// Called when no thread can go on. [`Stop::Replaced`] if a new run has begun.
    pub fn on_daemon_idle(&mut self) -> Result<(), Stop> {
        if self.role.is_before_snapshot() {
            return self.on_idle_while_starting();
        }
        if self.skip_sleep() {
            return Ok(());
        }
        let worked = self.threads.take_worked();
        let is_alone = mailbox().forks.load(Relaxed) == 0;
        if !is_alone {
            // This process may be killed where it waits.
            fuzzer::flush_probe_log();
            if !self.daemon.member.settle(worked, false).all_idle || self.role != Role::Worker {
                self.daemon.member.await_news();
                return Ok(());
            }
        }
        if self.converse() || self.wake_sleepers() {
            self.threads.note_work();
            return Ok(());
        }
        self.end_process(End::Exited(0));
        Err(Stop::Replaced)
    }

    /// Lets a sleep that is not dormant pass, since a reply may come after it.
    fn skip_sleep(&mut self) -> bool {
        let waits = self.threads.all().iter().filter_map(|thread| thread.call);
        let sleeps = waits.filter(|wait| wait.is_sleep && !wait.is_dormant);
        let end = self.process.conversation.allow_sleep(sleeps.filter_map(|wait| wait.deadline));
        end.inspect(|&end| self.jump_to(end)).is_some()
    }

    /// A connection that is still open after the client's end may be waiting for a thread that looks for work
    /// between long sleeps. Tells whether there is any that this run has not woken yet.
    fn wake_sleepers(&mut self) -> bool {
        if !self.process.conversation.is_left_open {
            return false;
        }
        let waits = self.threads.all().iter_mut().filter_map(|thread| thread.call.as_mut());
        let mut woken = 0;
        for wait in waits.filter(|wait| wait.is_sleep && wait.is_dormant) {
            (wait.is_dormant, woken) = (false, woken + 1);
        }
        if woken > 0 {
            self.process.conversation.renew_sleeps();
        }
        woken > 0
    }

    fn on_idle_while_starting(&mut self) -> Result<(), Stop> {
        let (worked, is_ready) = (self.threads.take_worked(), self.awaits_socket());
        let view = self.daemon.member.settle(worked, is_ready);
        if !view.all_idle || view.another_is_chosen {
            self.daemon.member.await_news();
        } else if !is_ready {
            self.daemon.idle_turns += 1;
            if self.daemon.idle_turns > MAX_IDLE_TURNS {
                self.report_end(End::Stopped);
            }
            self.let_time_pass(view.has_others);
        } else if let Some(soon) = self.next_deadline().filter(|&next| next < self.now() + LULL)
            && self.daemon.warm_ups < MAX_WARM_UPS
        {
            self.daemon.warm_ups += 1;
            self.jump_to(soon);
        } else {
            self.reach_snapshot_point()?;
            // The user has chosen another point, which the daemon will not get to by itself.
            self.report_end(End::Stopped);
        }
        Ok(())
    }

    /// The part of the snapshot that is particular to a daemon. Its other processes stay as they are for good.
    pub fn take_daemon_snapshot(&mut self) {
        if mailbox().roster.has_snapshot.swap(1, Relaxed) != 0 {
            roster::park();
        }
        // Housekeeping that is asleep now stays so in every run. A thread that never sleeps long looks for work.
        let soon = self.now() + LULL;
        for wait in self.threads.all().iter_mut().filter_map(|thread| thread.call.as_mut()) {
            let polls = wait.is_sleep && (wait.on_socket || wait.deadline.is_some_and(|end| end < soon));
            wait.is_dormant = !polls && (wait.deadline.is_some() || wait.on_socket);
        }
        self.take_over_from_inetd();
        self.process.descriptors.find_logs();
    }

    /// Stops a starting process for good if another has become the snapshot, so that it takes no connection.
    pub fn yield_to_snapshot(&self) {
        if self.role.is_before_snapshot() && mailbox().roster.has_snapshot.load(Relaxed) != 0 {
            roster::park();
        }
    }
}
