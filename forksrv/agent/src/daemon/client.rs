//! The client's side of a conversation: connect, one message at a time, and the end of the stream.

use core::time::Duration;

use linux_raw_sys::errno::EAGAIN;
use linux_raw_sys::general::{
    __NR_bind, __NR_close, __NR_connect, __NR_recvfrom, __NR_sendto, __NR_setsockopt, __NR_shutdown,
    __NR_socket, O_CLOEXEC, O_NONBLOCK,
};
use linux_raw_sys::net::{
    AF_UNIX, AF_UNSPEC, IPPROTO_TCP, MSG_NOSIGNAL, MSG_TRUNC, SHUT_RDWR, SHUT_WR, SO_REUSEADDR, SOCK_DGRAM,
    SOCK_STREAM, SOL_SOCKET, TCP_NODELAY,
};
use ptfuzz_abi::conversation::{CLIENT_PORT, split_first};
use ptfuzz_abi::mailbox::Event;

use super::socket::{Address, Endpoint};
use crate::files::move_out_of_sight;
use crate::machine::fixed::Global;
use crate::machine::kernel::{Argument, Reply, Stop};
use crate::{Agent, fuzzer};

/// The most that a UDP datagram over IPv4 holds. A longer message is cut.
const MAX_DATAGRAM: usize = 65_507;
/// A housekeeping thread that a run has woken would sleep for ever.
const MAX_SLEEPS: u8 = 16;
/// Once those are spent, each message still gets so many. A daemon may poll its socket between sleeps.
const SLEEPS_PER_MESSAGE: u8 = 4;
/// After them, so many skips go to the end of the longest sleep, which one that ticks beside it must not starve.
const LEAPS: u8 = 2;

static REPLY: Global<[u8; 1 << 16]> = Global::new([0; _]);

/// What the client does when the daemon is next idle.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Step {
    #[default]
    Connect,
    Send,
    End,
}

/// How far a run has got.
#[derive(Clone, Copy, Default)]
pub struct Conversation {
    pub(super) step: Step,
    /// The part of the current message that the socket had no room for.
    unsent: Option<&'static [u8]>,
    later: Option<&'static [u8]>,
    sleeps: u8,
    /// Whether the daemon has not closed a connection on which the client has finished.
    pub(super) is_left_open: bool,
}

impl Conversation {
    pub fn new(input: &'static [u8]) -> Self {
        Self { later: Some(input), ..Self::default() }
    }

    /// To which of the `ends` of sleeps the clock may jump now.
    pub(super) fn allow_sleep(&mut self, ends: impl Iterator<Item = Duration>) -> Option<Duration> {
        let end = if self.sleeps < MAX_SLEEPS { ends.min() } else { ends.max() };
        end.filter(|_| self.sleeps < MAX_SLEEPS + LEAPS).inspect(|_| self.sleeps += 1)
    }

    pub(super) fn renew_sleeps(&mut self) {
        self.sleeps = self.sleeps.min(MAX_SLEEPS - SLEEPS_PER_MESSAGE);
    }

    fn next_message(&mut self) -> Option<&'static [u8]> {
        self.unsent.take().or_else(|| {
            let message;
            (message, self.later) = split_first(self.later?);
            Some(message)
        })
    }
}

/// The client's socket, which the target cannot see. One for IP is used for run after run.
#[derive(Default)]
pub struct Client(Option<u64>);

pub fn switch_on(fd: u64, level: u32, option: u32) {
    let _ = syscall!(__NR_setsockopt, fd, level, option, &1_u32, 4);
}

impl Client {
    fn open(to: &Endpoint, has_own_network: bool) -> Reply {
        let family = to.address.family();
        let fd = move_out_of_sight(syscall!(__NR_socket, family, to.kind | O_NONBLOCK | O_CLOEXEC)?)?;
        if family != AF_UNIX {
            switch_on(fd, SOL_SOCKET, SO_REUSEADDR);
            switch_on(fd, IPPROTO_TCP as u32, TCP_NODELAY);
            // On the host's network a closed connection lingers on its port, so each needs another.
            if has_own_network {
                let _ = to.address.with_port(CLIENT_PORT).give_to(__NR_bind, fd);
            }
        } else if to.kind == SOCK_DGRAM {
            // The kernel picks a name, to which the daemon can reply.
            Address::new(AF_UNIX, &[]).give_to(__NR_bind, fd)?;
        }
        Ok(fd)
    }

    /// Whether this worked shows in the first message.
    fn connect(&mut self, to: &Endpoint, has_own_network: bool) {
        self.0 = self.0.or_else(|| Self::open(to, has_own_network).ok());
        let _ = self.0.map(|fd| to.address.give_to(__NR_connect, fd));
    }

    /// Leaves nothing of the connection, in any process.
    fn hang_up(&mut self, from: &Endpoint) {
        let Some(fd) = self.0 else { return };
        if from.address.family() == AF_UNIX {
            let _ = syscall!(__NR_shutdown, fd, SHUT_RDWR);
            let _ = syscall!(__NR_close, fd);
            self.0 = None;
        } else if from.kind == SOCK_DGRAM {
            while !matches!(syscall!(__NR_recvfrom, fd, 0, 0, 0), Err(Stop::Errno(EAGAIN))) {}
        } else {
            disconnect(fd);
        }
    }
}

/// Resets a TCP connection, and leaves the socket fit for another.
pub fn disconnect(fd: u64) {
    let _ = Address::new(AF_UNSPEC, &[]).give_to(__NR_connect, fd);
}

/// What the client found in its socket.
#[derive(PartialEq, Eq)]
enum Heard {
    Nothing,
    Reply,
    End,
}

impl Agent {
    /// Takes the client's next step; `false` if there is none.
    pub fn converse(&mut self) -> bool {
        let Some(endpoint) = self.daemon.endpoint else { return false };
        if self.process.conversation.step == Step::Connect {
            self.daemon.client.connect(&endpoint, self.settings.has_namespaces);
            self.connect_as_inetd();
            self.process.conversation.step = Step::Send;
            return true;
        }
        let Some(fd) = self.daemon.client.0 else { return false };
        let heard = self.take_replies(fd, &endpoint);
        // The daemon may have waited for room.
        if heard == Heard::Reply {
            return true;
        }
        if self.process.conversation.step == Step::End {
            self.process.conversation.is_left_open = heard == Heard::Nothing && endpoint.kind != SOCK_DGRAM;
            return false;
        }
        self.process.conversation.renew_sleeps();
        if heard == Heard::Nothing && self.send_next(fd, &endpoint) {
            return true;
        }
        self.process.conversation.step = Step::End;
        endpoint.kind != SOCK_DGRAM && syscall!(__NR_shutdown, fd, SHUT_WR).is_ok()
    }

    fn send_next(&mut self, fd: u64, to: &Endpoint) -> bool {
        let conversation = &mut self.process.conversation;
        let mut messages = core::iter::from_fn(|| conversation.next_message());
        let Some(message) = messages.find(|message| !message.is_empty() || to.kind == SOCK_DGRAM) else {
            return false;
        };
        let len = if to.kind == SOCK_STREAM { message.len() } else { message.len().min(MAX_DATAGRAM) };
        // If there is no room although the daemon is idle, it has stopped reading.
        let Ok(sent) = syscall!(__NR_sendto, fd, message, len, MSG_NOSIGNAL) else { return false };
        conversation.unsent = message.get(sent as usize..len).filter(|rest| !rest.is_empty());
        true
    }

    fn take_replies(&mut self, fd: u64, from: &Endpoint) -> Heard {
        let (buffer, keeps) = (REPLY.get(), !self.settings.output_is_null);
        // With this flag TCP copies nothing.
        let flags = if keeps { 0 } else { MSG_TRUNC };
        let mut heard = Heard::Nothing;
        loop {
            match syscall!(__NR_recvfrom, fd, &mut *buffer, size_of_val(buffer), flags) {
                Ok(len) if len > 0 || from.kind == SOCK_DGRAM => {
                    if keeps {
                        fuzzer::ask_with(Event::Replied { len }, (&*buffer).word(), len as usize);
                    }
                    heard = Heard::Reply;
                }
                Err(Stop::Errno(EAGAIN)) => return heard,
                _ if heard == Heard::Reply => return heard,
                _ => return Heard::End,
            }
        }
    }

    /// At the start of a run.
    pub fn begin_conversation(&mut self, input: &'static [u8]) {
        self.process.conversation = Conversation::new(input);
        if self.daemon.inetd.is_some() || self.awaits_socket() {
            self.converse();
        }
    }

    /// At the end of a run. The client goes first, so that no closing socket lingers on its port.
    pub fn end_conversation(&mut self) {
        let Some(endpoint) = self.daemon.endpoint else { return };
        if let Some(fd) = self.daemon.client.0.filter(|_| !self.settings.output_is_null) {
            self.take_replies(fd, &endpoint);
        }
        self.daemon.client.hang_up(&endpoint);
    }
}
