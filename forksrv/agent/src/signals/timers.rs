//! `alarm`, the interval timers, POSIX timers and `timerfd`.
//!
//! They run on the steady clock, so that they go off during a sleep that costs nothing, and survive the
//! server's `fork`. The kernel's real-time timer is set to the earliest, for a target that waits for one
//! without a system call. The two interval timers that count CPU time are left to the kernel.
//! A `timerfd` is an `eventfd` here, to which its timer adds.

use core::time::Duration;

use linux_raw_sys::errno::{EAGAIN, EINVAL};
use linux_raw_sys::general::*;

use super::{Info, LAST_SIGNAL};
use crate::Agent;
use crate::calls::Call;
use crate::files::is_readable;
use crate::machine::kernel::{Reply, Stop, error};
use crate::machine::user::{self, MICROS, NANOS};
use crate::passthrough::Use;

const REAL: usize = ITIMER_REAL as usize;
/// The interval timers come first, by their `ITIMER_*` number.
const FIRST_POSIX: usize = 3;

#[derive(Clone, Copy, Default)]
struct Timer {
    deadline: Option<Duration>,
    interval: Duration,
    clock: i32,
    /// What it raises, if anything, and for which thread; zero is the process.
    signal: u32,
    value: u64,
    thread: u32,
    descriptor: Option<i32>,
}

#[derive(Clone, Copy)]
pub struct Timers {
    timers: [Option<Timer>; FIRST_POSIX + 21],
    /// Whether any has ever been set, which few programs do.
    in_use: bool,
}

impl Timers {
    pub fn new() -> Self {
        let timers = core::array::from_fn(|index| {
            (index < FIRST_POSIX).then(|| Timer { signal: SIGALRM, ..Timer::default() })
        });
        Self { timers, in_use: false }
    }

    /// Without the POSIX timers, which `execve` deletes.
    pub fn after_exec(mut self) -> Self {
        for timer in &mut self.timers[FIRST_POSIX..] {
            timer.take_if(|timer| {
                timer.descriptor.is_none_or(|fd| syscall!(__NR_fcntl, fd, F_GETFD) != Ok(0))
            });
        }
        self
    }

    /// With only those that are descriptors.
    pub fn after_fork(self) -> Self {
        let mut kept = Self::new();
        for (to, timer) in kept.timers.iter_mut().zip(self.timers) {
            if timer.is_some_and(|timer| timer.descriptor.is_some()) {
                (*to, kept.in_use) = (timer, true);
            }
        }
        kept
    }

    fn behind(&self, fd: i32) -> Option<usize> {
        let has = |timer: &Option<Timer>| timer.is_some_and(|timer| timer.descriptor == Some(fd));
        self.in_use.then(|| self.timers.iter().position(has))?
    }

    pub fn has_descriptor(&self, fd: i32) -> bool {
        self.behind(fd).is_some()
    }

    pub fn closed(&mut self, fd: i32) {
        self.behind(fd).inspect(|&index| self.timers[index] = None);
    }

    /// Stops the kernel's timers.
    pub fn disarm(&self) {
        for which in (0..FIRST_POSIX).filter(|_| self.in_use) {
            let _ = syscall!(__NR_setitimer, which, &[0_u64; 4], 0);
        }
    }

    /// The steady timer that goes off next, and when.
    fn next(&self) -> Option<(Duration, usize)> {
        let steady = [REAL].into_iter().chain(FIRST_POSIX..self.timers.len()).filter(|_| self.in_use);
        steady.filter_map(|index| Some((self.timers[index]?.deadline?, index))).min()
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.next().map(|(deadline, _)| deadline)
    }
}

/// An `itimerval` or an `itimerspec`.
fn setting(timer: &Timer, now: Duration, ticks_per_second: u64) -> [[u64; 2]; 2] {
    let left = timer.deadline.map(|deadline| deadline.saturating_sub(now).max(Duration::from_micros(1)));
    [timer.interval, left.unwrap_or_default()].map(|time| user::time_fields(time, ticks_per_second))
}

impl Agent {
    fn timer(&mut self, index: usize) -> Result<&mut Timer, Stop> {
        self.process.timers.timers.get_mut(index).and_then(Option::as_mut).ok_or(Stop::Errno(EINVAL))
    }

    /// Sets the kernel's timers to match the target's.
    pub fn arm_timers(&self) {
        for which in (0..FIRST_POSIX).filter(|_| self.process.timers.in_use) {
            self.arm(which);
        }
    }

    fn arm(&self, index: usize) {
        // A daemon's timers are housekeeping, which must not come into a run by chance.
        if self.is_daemon() {
            return;
        }
        let (which, timer) = match index {
            1 | 2 => (index, self.process.timers.timers[index].unwrap_or_default()),
            _ => (REAL, Timer { deadline: self.process.timers.next_deadline(), ..Timer::default() }),
        };
        let _ = syscall!(__NR_setitimer, which, &setting(&timer, self.now(), MICROS), 0);
    }

    fn set_timer(&mut self, index: usize, value: Duration, interval: Duration) -> Reply {
        let deadline = (!value.is_zero()).then(|| self.now().saturating_add(value));
        let timer = self.timer(index)?;
        (timer.deadline, timer.interval) = (deadline, interval);
        self.process.timers.in_use |= deadline.is_some();
        if self.process.timers.in_use {
            self.arm(index);
        }
        Ok(0)
    }

    /// Raises the signals of the timers whose time has come.
    pub fn fire_timers(&mut self) {
        while self.process.timers.in_use
            && let Some((_, index)) =
                self.process.timers.next().filter(|&(deadline, _)| deadline <= self.now())
            && let Ok(&mut Timer { interval, signal, value, thread, descriptor, .. }) = self.timer(index)
        {
            let _ = self.set_timer(index, interval, interval);
            let (code, id) =
                if index == REAL { (SI_KERNEL as i32, 0) } else { (SI_TIMER, index - FIRST_POSIX) };
            let thread = self.threads.all().iter().position(|candidate| candidate.id == thread);
            if let Some(fd) = descriptor {
                self.process.descriptors.used.set(fd, true);
                let _ = syscall!(__NR_write, fd, &1_u64, 8);
                self.threads.note_progress();
            } else if signal != 0 {
                self.raise(Info { signal, errno: 0, code, details: [id as u64, value] }, thread);
            }
        }
    }

    /// Moves the steady clock up to the timer that has gone off in real time.
    pub(super) fn catch_up_with_alarm(&mut self) {
        if let Some(deadline) = self.process.timers.next_deadline() {
            self.jump_to(deadline);
        }
    }

    pub fn alarm(&mut self, seconds: u32) -> Reply {
        let now = self.now();
        let [_, [left, micros]] = setting(self.timer(REAL)?, now, MICROS);
        self.set_timer(REAL, Duration::from_secs(seconds.into()), Duration::ZERO)?;
        Ok(left + u64::from(left == 0 && micros != 0 || micros >= MICROS / 2))
    }

    /// `getitimer`, `setitimer`, and the calls on a POSIX timer or a `timerfd`.
    pub fn timer_call(&mut self, call: &Call) -> Reply {
        let [id, b, c, d, ..] = call.args;
        let (index, unit) = match call.number {
            __NR_getitimer | __NR_setitimer if id as u32 >= FIRST_POSIX as u32 => return error(EINVAL),
            __NR_getitimer | __NR_setitimer => (id as u32 as usize, MICROS),
            __NR_timerfd_gettime | __NR_timerfd_settime => {
                (self.process.timers.behind(id as i32).ok_or(Stop::Errno(EINVAL))?, NANOS)
            }
            _ => (id as u32 as usize + FIRST_POSIX, NANOS),
        };
        let timer = *self.timer(index)?;
        let before = setting(&timer, self.now(), unit);
        let (new, old, absolute) = match call.number {
            __NR_getitimer | __NR_timer_gettime | __NR_timerfd_gettime => {
                return Ok(user::write(b, &before).map(|()| 0)?);
            }
            __NR_setitimer => (b, c, false),
            __NR_timer_settime => (c, d, b as u32 & TIMER_ABSTIME != 0),
            __NR_timerfd_settime => {
                self.pass_only(call, &[Use::Fd])?;
                if is_readable(id as i32) {
                    let _ = syscall!(__NR_read, id, &mut 0_u64, 8);
                }
                (c, d, b as u32 & TFD_TIMER_ABSTIME != 0)
            }
            __NR_timer_delete => {
                self.set_timer(index, Duration::ZERO, Duration::ZERO)?;
                self.process.timers.timers[index] = None;
                return Ok(0);
            }
            // On the steady clock nothing overruns.
            _ => return Ok(0),
        };
        let time = |offset| user::read_time(if new == 0 { 0 } else { new.wrapping_add(offset) }, unit);
        let (interval, mut value) = (time(0)?.unwrap_or_default(), time(16)?.unwrap_or_default());
        if absolute && !value.is_zero() {
            value = value.saturating_sub(self.process.steady.peek(timer.clock)).max(Duration::from_nanos(1));
        }
        user::write_optional(old, &before)?;
        self.set_timer(index, value, interval)
    }

    fn free_timer(&self) -> Result<usize, Stop> {
        self.process.timers.timers.iter().position(Option::is_none).ok_or(Stop::Errno(EAGAIN))
    }

    pub fn timerfd_create(&mut self, clock: i32, flags: u64) -> Reply {
        let index = self.free_timer()?;
        let fd = self.process.descriptors.admit(syscall!(__NR_eventfd2, 0, flags)?)?;
        self.process.timers.timers[index] =
            Some(Timer { clock, descriptor: Some(fd as i32), ..Timer::default() });
        self.process.timers.in_use = true;
        Ok(fd)
    }

    pub fn timer_create(&mut self, clock: i32, event: u64, id_at: u64) -> Reply {
        let index = self.free_timer()?;
        let id = (index - FIRST_POSIX) as u32;
        let usual = [id, 0, SIGALRM, SIGEV_SIGNAL, 0];
        let [low, high, signal, notify, thread] = user::read_optional::<[u32; 5]>(event)?.unwrap_or(usual);
        if notify != SIGEV_NONE && !(1..=LAST_SIGNAL).contains(&signal) {
            return error(EINVAL);
        }
        user::write(id_at, &id)?;
        self.process.timers.timers[index] = Some(Timer {
            clock,
            signal: if notify == SIGEV_NONE { 0 } else { signal },
            value: u64::from(high) << 32 | u64::from(low),
            thread: if notify == SIGEV_THREAD_ID { thread } else { 0 },
            ..Timer::default()
        });
        Ok(0)
    }
}
