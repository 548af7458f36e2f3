//! `alarm` and the interval timers.
//!
//! The real-time timer runs on the steady clock, so that it goes off during a sleep that costs nothing. The
//! kernel's runs beside it, for a target that waits for it without a system call.

use core::time::Duration;

use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::{__NR_setitimer, ITIMER_REAL, SI_KERNEL, SIGALRM};

use super::Info;
use crate::Agent;
use crate::machine::kernel::{Reply, error};
use crate::machine::user::{self, MICROS};

const REAL: usize = ITIMER_REAL as usize;

#[derive(Clone, Copy)]
struct Timer {
    deadline: Duration,
    interval: Duration,
}

/// By their `ITIMER_*` number.
#[derive(Clone, Copy, Default)]
pub struct Timers([Option<Timer>; 3]);

impl Timers {
    /// Stops the kernel's timers, and remembers them.
    pub fn disarm(&self) {
        for which in (0..3).filter(|&which| self.0[which].is_some()) {
            let _ = syscall!(__NR_setitimer, which, &[0_u64; 4], 0);
        }
    }

    pub fn next_alarm(&self) -> Option<Duration> {
        self.0[REAL].map(|timer| timer.deadline)
    }
}

impl Agent {
    /// A timer as an `itimerval`.
    fn describe_timer(&self, which: usize) -> [[u64; 2]; 2] {
        let times = self.process.timers.0[which].map(|Timer { deadline, interval }| {
            [interval, deadline.saturating_sub(self.now()).max(Duration::from_micros(1))]
        });
        times.unwrap_or_default().map(|time| user::time_fields(time, MICROS))
    }

    fn set_timer(&mut self, which: usize, value: Duration, interval: Duration) {
        let timer = Timer { deadline: self.now().saturating_add(value), interval };
        self.process.timers.0[which] = (!value.is_zero()).then_some(timer);
        let _ = syscall!(__NR_setitimer, which, &self.describe_timer(which), 0);
    }

    /// Starts the kernel's timers to match the target's.
    pub fn arm_timers(&self) {
        for which in (0..3).filter(|&which| self.process.timers.0[which].is_some()) {
            let _ = syscall!(__NR_setitimer, which, &self.describe_timer(which), 0);
        }
    }

    /// Raises `SIGALRM` if its time has come.
    pub fn fire_timers(&mut self) {
        if let Some(Timer { deadline, interval }) = self.process.timers.0[REAL]
            && deadline <= self.now()
        {
            self.set_timer(REAL, interval, interval);
            self.raise(Info { signal: SIGALRM, code: SI_KERNEL as i32, ..Info::default() }, None);
        }
    }

    /// Moves the steady clock up to the alarm, which has gone off in real time.
    pub(super) fn catch_up_with_alarm(&mut self) {
        if let Some(deadline) = self.process.timers.next_alarm() {
            self.process.steady.sleep(deadline.saturating_sub(self.now()));
            self.fire_timers();
        }
    }

    pub fn alarm(&mut self, seconds: u32) -> Reply {
        let [_, [left, micros]] = self.describe_timer(REAL);
        self.set_timer(REAL, Duration::from_secs(seconds.into()), Duration::ZERO);
        Ok(left + u64::from(left == 0 && micros != 0 || micros >= MICROS / 2))
    }

    pub fn getitimer(&mut self, which: usize, to: u64) -> Reply {
        if which >= 3 {
            return error(EINVAL);
        }
        user::write_optional(to, &self.describe_timer(which))?;
        Ok(0)
    }

    pub fn setitimer(&mut self, which: usize, new: u64, old: u64) -> Reply {
        let time = |offset| user::read_time(if new == 0 { 0 } else { new.wrapping_add(offset) }, MICROS);
        let (interval, value) = (time(0)?.unwrap_or_default(), time(16)?.unwrap_or_default());
        self.getitimer(which, old)?;
        self.set_timer(which, value, interval);
        Ok(0)
    }
}
