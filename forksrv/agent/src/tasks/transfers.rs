//! Reads and writes that the kernel would hold up, and with them the other threads or a daemon's client.

use core::time::Duration;

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::FIONREAD;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_WAITALL, SO_TYPE, SOCK_STREAM, SOL_SOCKET};

use super::waiting::NAP;
use crate::calls::Call;
use crate::daemon::socket_option;
use crate::files::{each_vector, file_type};
use crate::machine::kernel::{Reply, Stop};
use crate::machine::user::{self, NANOS};
use crate::passthrough::{Use, Yields};
use crate::{Agent, Role};

fn message_flags(call: &Call) -> u32 {
    match call.number {
        __NR_recvfrom | __NR_sendto | __NR_recvmmsg | __NR_sendmmsg => call.args[3] as u32,
        __NR_recvmsg | __NR_sendmsg => call.args[2] as u32,
        _ => 0,
    }
}

/// Whether `call` waits until `fd` is ready.
fn may_wait(call: &Call, fd: i32) -> Result<bool, Stop> {
    Ok(message_flags(call) & MSG_DONTWAIT == 0 && syscall!(__NR_fcntl, fd, F_GETFL)? as u32 & O_NONBLOCK == 0)
}

fn is_stream_socket(fd: i32) -> bool {
    socket_option(fd, SOL_SOCKET, SO_TYPE) == Some(SOCK_STREAM)
}

/// As [`each_vector`], for any call's buffers. That of `sendfile` has no address.
fn each_buffer(call: &Call, mut transfer: impl FnMut(u64, u64) -> Reply) -> Reply {
    let [_, bytes, len, count, ..] = call.args;
    match call.number {
        __NR_writev => each_vector(bytes, len, transfer),
        __NR_sendmsg | __NR_recvmsg => {
            let [_, _, vectors, count] = user::read::<[u64; 4]>(bytes)?;
            each_vector(vectors, count, transfer)
        }
        __NR_sendfile => transfer(0, count),
        _ => transfer(bytes, len),
    }
}

fn total_len(call: &Call) -> Reply {
    each_buffer(call, |_, len| Ok(len))
}

/// Whether `call` waits for more bytes than have come.
fn lacks_bytes(call: &Call, fd: i32) -> bool {
    let mut waiting = 0_u32;
    matches!(call.number, __NR_recvfrom | __NR_recvmsg)
        && message_flags(call) & MSG_WAITALL != 0
        && is_stream_socket(fd)
        && syscall!(__NR_ioctl, fd, FIONREAD, &mut waiting).is_ok()
        && total_len(call).is_ok_and(|wanted| wanted > waiting.into())
}

/// The call that makes a part of a write.
fn piece(call: &Call, start: u64, len: u64) -> Call {
    let [fd, source, offset, ..] = call.args;
    let (number, args) = match call.number {
        __NR_sendfile => (__NR_sendfile, [fd, source, offset, len, 0, 0]),
        __NR_sendto | __NR_sendmsg => (__NR_sendto, [fd, start, len, message_flags(call).into(), 0, 0]),
        _ => (__NR_write, [fd, start, len, 0, 0, 0]),
    };
    Call { number, args }
}

impl Agent {
    /// Blocks the call under way if the kernel would, and so hold up the other threads or outlast the run.
    pub fn await_descriptor(&mut self, call: &Call, fd: i32, reading: bool) -> Result<(), Stop> {
        let alone = self.may_block();
        if alone && self.role != Role::Child && !self.process.timers.has_descriptor(fd) {
            return Ok(());
        }
        // Another process may send more than the socket holds, which only the kernel's own wait takes in.
        let counts_bytes = self.is_daemon() || !self.ids.has_relatives();
        let is_ready = |patience: Duration| {
            let events = match reading {
                true if counts_bytes && lacks_bytes(call, fd) => POLLRDHUP,
                true => POLLIN,
                false => POLLOUT,
            };
            let mut entry = pollfd { fd, events: events as i16, revents: 0 };
            syscall!(__NR_ppoll, &mut entry, 1, &mut user::time_fields(patience, NANOS), 0)
                .map(|ready| ready != 0)
        };
        if is_ready(Duration::ZERO)? {
            return Ok(());
        }
        let waits = may_wait(call, fd)?;
        if self.seeks_socket() && self.note_awaited(fd) && !waits {
            self.daemon.poller = Some(self.threads.current().id);
        }
        if !waits || alone && is_ready(4 * NAP)? {
            return Ok(());
        }
        self.wait().on_others = true;
        Err(Stop::Block)
    }

    /// Answers a write that a pipe or stream socket may have no room for. The kernel would wait for the reader,
    /// which may be another thread, so the bytes go in pieces that fit.
    pub fn write_in_pieces(&mut self, call: &Call) -> Option<Reply> {
        let fd = call.args[0] as i32;
        let has_control = || user::read::<[u64; 6]>(call.args[1]).is_ok_and(|[.., len]| len != 0);
        if self.may_block()
            || total_len(call).ok()? <= PIPE_BUF.into()
            || call.number == __NR_sendmsg && has_control()
            || !may_wait(call, fd).ok()?
            || !is_stream_socket(fd) && file_type(fd) != Some(S_IFIFO)
        {
            return None;
        }
        let uses: &[Use] =
            if call.number == __NR_sendfile { &[Use::Sink, Use::Source, Use::Out(8)] } else { &[Use::Sink] };
        let mut skipped = self.wait().written;
        let result = each_buffer(call, |start, len| {
            let mut done = skipped.min(len);
            skipped -= done;
            while done < len {
                let piece = piece(call, start.wrapping_add(done), (len - done).min(PIPE_BUF.into()));
                // The file that is being sent has ended.
                let written @ 1.. = self.pass(&piece, uses, Yields::Value)? else { break };
                done += written;
                self.wait().written += written;
                self.threads.note_work();
            }
            Ok(done)
        });
        // Whatever ends the call early, it has written that much.
        let is_cut_short = result.is_err() && (result != Err(Stop::Block) || self.next_signal().is_some());
        Some(match self.wait().written {
            written @ 1.. if is_cut_short => Ok(written),
            _ => result,
        })
    }
}
