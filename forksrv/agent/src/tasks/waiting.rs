//! Calls that wait. Each is tried without waiting, again and again, while the other threads have their turns.
//! When none can go on, the steady clock jumps to the next deadline, so sleeping costs no time.

use core::time::Duration;

use linux_raw_sys::general::*;

use super::Wait;
use crate::Agent;
use crate::calls::Call;
use crate::files::each_watch;
use crate::machine::kernel::{Argument, Reply, Stop};
use crate::machine::user::{self, NANOS};
use crate::memory::prepare_write;
use crate::passthrough::Use;

/// How long to leave the core to other processes before looking again.
pub(super) const NAP: Duration = Duration::from_micros(50);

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
    pub fn wait(&mut self) -> &mut Wait {
        self.threads.current().call.get_or_insert_default()
    }

    /// Blocks the call under way. Returns zero once `timeout` has passed since its first attempt.
    pub fn block_for(&mut self, timeout: Option<Duration>) -> Reply {
        let now = self.now();
        let wait = self.wait();
        wait.deadline = wait.deadline.or(timeout.map(|timeout| now.saturating_add(timeout)));
        if wait.is_over(now) { Ok(0) } else { Err(Stop::Block) }
    }

    /// Whether a call may wait in the kernel, where it holds up all else and the agent cannot see it.
    pub(super) fn may_block(&self) -> bool {
        self.threads.is_alone() && !self.is_daemon()
    }

    /// Finds something else to do after the running thread has blocked.
    pub fn wait_for_others(&mut self) {
        if self.threads.note_stuck() {
            if !self.is_daemon() {
                self.let_time_pass(self.ids.has_relatives());
            } else if self.on_daemon_idle().is_err() {
                return;
            }
            self.threads.note_progress();
        }
        self.switch_threads();
    }

    /// When the next timer goes off or wait ends.
    pub fn next_deadline(&mut self) -> Option<Duration> {
        let waits = self.threads.all().iter().filter_map(|thread| thread.call?.deadline);
        waits.chain(self.process.timers.next_deadline()).min()
    }

    /// Moves the steady clock on to `time`.
    pub fn jump_to(&mut self, time: Duration) {
        self.process.steady.sleep(time.saturating_sub(self.now()));
        self.fire_timers();
    }

    /// `relatives`: whether there are other processes.
    pub fn let_time_pass(&mut self, relatives: bool) {
        let (now, next) = (self.now(), self.next_deadline());
        let on_others =
            self.threads.all().iter().any(|thread| thread.call.is_some_and(|wait| wait.on_others));
        let step = match next.map(|next| next.saturating_sub(now)) {
            Some(left) if !relatives => left,
            // Other processes have clocks of their own. Steps that grow let the shorter sleep end first.
            Some(left) if !on_others => left.min(NAP.max(self.threads.waited / 4)),
            // Another process works in real time, and a jump would give up on it too early.
            _ => NAP,
        };
        if next.is_none() || relatives {
            let _ = syscall!(__NR_nanosleep, &user::time_fields(NAP, NANOS), 0);
        }
        // How long a wait with no end takes is chance, and must not show on the clock.
        if next.is_some() {
            self.threads.waited = self.threads.waited.saturating_add(step);
            self.jump_to(now.saturating_add(step));
        }
        self.end_if_left_idle(next.is_some());
    }

    /// Notes that the call under way waits for nothing but time.
    fn note_sleep(&mut self) {
        let has_polled = self.daemon.poller == Some(self.threads.current().id);
        let wait = self.wait();
        (wait.is_sleep, wait.on_socket) = (true, has_polled);
    }

    pub fn sleep(&mut self, clock: i32, flags: u32, request: u64, remaining: u64) -> Reply {
        let request = user::read::<u64>(request).map_err(Stop::from).and(user::read_time(request, NANOS))?;
        self.note_sleep();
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
        if count as u32 == 0 {
            self.note_sleep();
        }
        prepare_write(entries, u64::from(count as u32) * size_of::<pollfd>() as u64);
        if self.seeks_socket() {
            let fds = (0..u64::from(count as u32))
                .map_while(|index| user::read::<i32>(entries.wrapping_add(8 * index)).ok());
            fds.for_each(|fd| _ = self.note_awaited(fd));
        }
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
        if count == 0 {
            self.note_sleep();
        }
        let len = count.max(0).unsigned_abs().div_ceil(64) as usize * 8;
        let addresses = [reading, writing, failing];
        let mut sets = [[0_u64; SET_WORDS]; 3];
        for (set, address) in sets.iter_mut().zip(addresses).filter(|&(_, address)| address != 0) {
            user::copy(set.word(), address, len)?;
        }
        let [reading, writing, failing] = &mut sets;
        if self.seeks_socket() {
            (0..count)
                .filter(|&fd| reading[fd as usize / 64] >> (fd % 64) & 1 != 0)
                .for_each(|fd| _ = self.note_awaited(fd));
        }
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
        if self.seeks_socket() {
            each_watch(fd as i32, |watched, _| _ = self.note_awaited(watched));
        }
        self.ready_or_block(syscall!(__NR_epoll_wait, fd, events, most, 0)?, milliseconds(timeout))
    }
}
