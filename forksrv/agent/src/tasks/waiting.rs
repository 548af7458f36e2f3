//! Calls that wait. Each is tried without waiting, again and again, while the other threads have their turns.
//! When none can go on, the steady clock jumps to the next deadline, so sleeping costs no time.

use core::time::Duration;

use linux_raw_sys::general::*;

use super::Wait;
use crate::Agent;
use crate::calls::Call;
use crate::machine::kernel::{Argument, Reply, Stop};
use crate::machine::user::{self, NANOS};
use crate::memory::prepare_write;
use crate::passthrough::Use;

/// How long to leave the core to other processes before looking again.
const NAP: Duration = Duration::from_micros(50);

/// `fd_set`s up to this many words are put back between attempts.
const SET_WORDS: usize = 16;

/// A timeout in milliseconds, where a negative one is none.
fn milliseconds(timeout: u64) -> Option<Duration> {
    u64::try_from(timeout as i32).ok().map(Duration::from_millis)
}

impl Agent {
    /// The steady monotonic clock.
    pub fn now(&self) -> Duration {
        self.process.steady.peek(CLOCK_MONOTONIC as i32)
    }

    /// The state of the call under way.
    pub(super) fn wait(&mut self) -> &mut Wait {
        self.threads.current().call.get_or_insert_default()
    }

    /// Blocks the call under way. Returns zero once `timeout` has passed since its first attempt.
    pub fn block_for(&mut self, timeout: Option<Duration>) -> Reply {
        let now = self.now();
        let wait = self.wait();
        wait.deadline = wait.deadline.or(timeout.map(|timeout| now.saturating_add(timeout)));
        if wait.deadline.is_some_and(|deadline| deadline <= now) { Ok(0) } else { Err(Stop::Block) }
    }

    /// Finds something else to do after the running thread has blocked.
    pub fn wait_for_others(&mut self) {
        if self.threads.note_stuck() {
            self.let_time_pass();
            self.threads.note_progress();
        }
        self.threads.switch();
    }

    fn let_time_pass(&mut self) {
        let (now, alarm, relatives) =
            (self.now(), self.process.timers.next_deadline(), self.ids.has_relatives(self.role));
        let waits = self.threads.all().iter().filter_map(|thread| thread.call);
        let (next, on_others) = waits.fold((alarm, false), |(next, on_others), wait| {
            ([next, wait.deadline].into_iter().flatten().min(), on_others || wait.on_others)
        });
        // Another process works in real time, and a jump would give up on it too early.
        let jump = next.filter(|_| !(relatives && on_others)).map(|next| next.saturating_sub(now));
        if jump.is_none() || relatives {
            let _ = syscall!(__NR_nanosleep, &user::time_fields(NAP, NANOS), 0);
        }
        self.process.steady.sleep(jump.unwrap_or(NAP));
        self.fire_timers();
    }

    pub fn sleep(&mut self, clock: i32, flags: u32, request: u64, remaining: u64) -> Reply {
        let request = user::read::<u64>(request).map_err(Stop::from).and(user::read_time(request, NANOS))?;
        if flags & TIMER_ABSTIME != 0 {
            return self.block_for(request.map(|end| end.saturating_sub(self.process.steady.peek(clock))));
        }
        let result = self.block_for(request);
        if result.is_err() && self.next_signal().is_some() {
            let left = self.wait().deadline.unwrap_or_default().saturating_sub(self.now());
            user::write_optional(remaining, &user::time_fields(left, NANOS))?;
        }
        result
    }

    /// Blocks the call under way if the kernel would, and so hold up the other threads.
    pub fn await_descriptor(&mut self, call: &Call, fd: i32, reading: bool) -> Result<(), Stop> {
        const MSG_DONTWAIT: u64 = 0x40;
        let message_flags = match call.number {
            __NR_recvfrom | __NR_sendto => call.args[3],
            __NR_recvmsg | __NR_sendmsg => call.args[2],
            _ => 0,
        };
        if self.threads.is_alone() || message_flags & MSG_DONTWAIT != 0 {
            return Ok(());
        }
        let mut entry = pollfd { fd, events: if reading { POLLIN } else { POLLOUT } as i16, revents: 0 };
        if syscall!(__NR_poll, &mut entry, 1, 0)? != 0
            || syscall!(__NR_fcntl, fd, F_GETFL)? as u32 & O_NONBLOCK != 0
        {
            return Ok(());
        }
        self.wait().on_others = true;
        Err(Stop::Block)
    }

    /// Finishes an attempt that has found `ready` descriptors.
    fn ready_or_block(&mut self, ready: u64, timeout: Option<Duration>) -> Reply {
        self.wait().on_others = true;
        if ready != 0 { Ok(ready) } else { self.block_for(timeout) }
    }

    /// `poll`, or with the unit of its timeout, `ppoll`. A placeholder for the input polls as a file does.
    pub fn poll(&mut self, call: &Call, ticks_per_second: Option<u64>) -> Reply {
        let [entries, count, timeout, mask, ..] = call.args;
        let timeout = match ticks_per_second {
            Some(unit) => self.wait_with_mask(mask).and(user::read_time(timeout, unit))?,
            None => milliseconds(timeout),
        };
        prepare_write(entries, u64::from(count as u32) * size_of::<pollfd>() as u64);
        self.ready_or_block(syscall!(__NR_poll, entries, count, 0)?, timeout)
    }

    /// `select` and `pselect6`.
    pub fn select(&mut self, call: &Call, ticks_per_second: u64) -> Reply {
        let [count, reading, writing, failing, timeout_at, mask] = call.args;
        if call.number == __NR_pselect6 {
            self.wait_with_mask(user::read_optional::<u64>(mask)?.unwrap_or(0))?;
        }
        let timeout = user::read_time(timeout_at, ticks_per_second)?;
        let count = (count as i32).min(64 * SET_WORDS as i32);
        let len = count.max(0).unsigned_abs().div_ceil(64) as usize * 8;
        let addresses = [reading, writing, failing];
        let mut sets = [[0_u64; SET_WORDS]; 3];
        for (set, address) in sets.iter_mut().zip(addresses).filter(|&(_, address)| address != 0) {
            user::copy(set.word(), address, len)?;
        }
        let [reading, writing, failing] = &mut sets;
        let ready = syscall!(__NR_select, count, reading, writing, failing, &mut [0_u64; 2])?;
        let ready = self.ready_or_block(ready, timeout)?;
        for (set, address) in sets.iter().zip(addresses).filter(|&(_, address)| address != 0) {
            user::copy(address, set.word(), len)?;
        }
        if let Some(deadline) = self.wait().deadline {
            let left = deadline.saturating_sub(self.now());
            user::write_optional(timeout_at, &user::time_fields(left, ticks_per_second))?;
        }
        Ok(ready)
    }

    /// `epoll_wait` and `epoll_pwait`.
    pub fn epoll_wait(&mut self, call: &Call) -> Reply {
        let [fd, events, most, timeout, mask, _] = call.args;
        if call.number == __NR_epoll_pwait {
            self.wait_with_mask(mask)?;
        }
        self.pass_only(call, &[Use::Fd])?;
        prepare_write(events, u64::from(most as u32) * size_of::<epoll_event>() as u64);
        self.ready_or_block(syscall!(__NR_epoll_wait, fd, events, most, 0)?, milliseconds(timeout))
    }
}
