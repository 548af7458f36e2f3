//! Timed waits under the steady clock.
//!
//! They are skipped, except in a daemon, whose housekeeping loops would then spin. There a deadline is moved from the
//! steady clock to the kernel's, and the steady clock catches up when a wait has run out.

use std::time::Duration;

use libc::user_regs_struct;
use linux_raw_sys::general::{__NR_clock_nanosleep, __NR_nanosleep};
use nix::time::{ClockId, clock_gettime};
use ptfuzz_abi::memory::Memory;
use ptfuzz_abi::steady::Steady;

use crate::ProcessMemory;

/// What a function may use below its stack pointer.
const RED_ZONE: u64 = 128;

/// A daemon's call that is under way.
pub(super) struct RealWait {
    /// The registers that may have been pointed at another deadline.
    rdx: u64,
    r10: u64,
    /// What the call returns when its time is up, and the steady clock's reading then.
    expiry: Option<(i64, i32, Duration)>,
}

impl RealWait {
    /// Adapts the call in `registers`. `None` if it is no timed wait, or a bad one that the kernel will refuse.
    pub(super) fn begin(
        registers: &mut user_regs_struct,
        steady: &Steady,
        memory: &mut ProcessMemory,
    ) -> Option<Self> {
        let user_regs_struct { rdi, rsi, rdx, r10, rsp, .. } = *registers;
        let is_absolute = rsi as i32 & libc::TIMER_ABSTIME != 0;
        let after = |clock, span| Some((0, clock, steady.peek(clock).saturating_add(span)));
        let scratch = rsp.wrapping_sub(RED_ZONE + size_of::<libc::itimerspec>() as u64);
        let on_kernels_clock = |clock, deadline: Duration| {
            let now = Duration::from(clock_gettime(ClockId::from_raw(clock)).ok()?);
            Some(now.saturating_add(deadline.saturating_sub(steady.peek(clock))))
        };
        let expiry = match registers.orig_rax as i64 {
            libc::SYS_nanosleep => after(libc::CLOCK_MONOTONIC, read_time(memory, rdi)?),
            libc::SYS_clock_nanosleep if !is_absolute => after(rdi as i32, read_time(memory, rdx)?),
            libc::SYS_clock_nanosleep => {
                let deadline = read_time(memory, rdx)?;
                registers.rdx = write_times(memory, scratch, &[on_kernels_clock(rdi as i32, deadline)?])?;
                Some((0, rdi as i32, deadline))
            }
            libc::SYS_futex => {
                let (clock, deadline) = (futex_clock(rsi), read_time(memory, r10)?);
                registers.r10 = write_times(memory, scratch, &[on_kernels_clock(clock, deadline)?])?;
                Some((-i64::from(libc::ETIMEDOUT), clock, deadline))
            }
            libc::SYS_timerfd_settime if is_absolute => {
                let interval = read_time(memory, rdx)?;
                // Zero disarms the timer. Any other deadline shows by its size which clock it is on.
                let deadline = read_time(memory, rdx + 16).filter(|deadline| !deadline.is_zero())?;
                let is_a_date = deadline > steady.peek(libc::CLOCK_REALTIME) / 2;
                let clock = if is_a_date { libc::CLOCK_REALTIME } else { libc::CLOCK_MONOTONIC };
                registers.rdx =
                    write_times(memory, scratch, &[interval, on_kernels_clock(clock, deadline)?])?;
                None
            }
            _ => return None,
        };
        Some(Self { rdx, r10, expiry })
    }

    /// Call as the system call returns.
    pub(super) fn end(self, registers: &mut user_regs_struct, steady: &mut Steady) {
        (registers.rdx, registers.r10) = (self.rdx, self.r10);
        if let Some((_, clock, deadline)) = self.expiry.filter(|&(result, ..)| result == registers.rax as i64)
        {
            steady.sleep(deadline.saturating_sub(steady.peek(clock)));
        }
    }
}

/// The clock of the deadline in a `FUTEX_WAIT_BITSET` with these flags.
fn futex_clock(operation: u64) -> i32 {
    if operation as i32 & libc::FUTEX_CLOCK_REALTIME != 0 {
        libc::CLOCK_REALTIME
    } else {
        libc::CLOCK_MONOTONIC
    }
}

/// Writes a `timespec` for each, and gives `address`.
fn write_times(memory: &mut ProcessMemory, address: u64, times: &[Duration]) -> Option<u64> {
    let words =
        times.iter().flat_map(|time| [time.as_secs().min(i64::MAX as u64), time.subsec_nanos().into()]);
    memory.write(address, &words.flat_map(u64::to_ne_bytes).collect::<Vec<_>>()).ok().map(|()| address)
}

/// The kernel would read a futex's deadline on its own clock, and find it long past. Such a wait instead wakes
/// for no reason, as any may, until the steady clock gets there.
pub(super) fn wait_for_deadline(
    steady: &mut Steady,
    args: &[u64; 6],
    memory: &mut ProcessMemory,
) -> Option<i64> {
    /// About what a round through the tracer takes.
    const ROUND: Duration = Duration::from_micros(50);
    let deadline = read_time(memory, args[3])?;
    steady.sleep(ROUND);
    Some(if steady.peek(futex_clock(args[1])) < deadline { 0 } else { -i64::from(libc::ETIMEDOUT) })
}

/// A valid `timespec`.
fn read_time(memory: &mut ProcessMemory, address: u64) -> Option<Duration> {
    let seconds = memory.word(address).ok().filter(|&seconds| seconds as i64 >= 0)?;
    let nanos = memory.word(address + 8).ok().filter(|&nanos| nanos < 1_000_000_000)?;
    Some(Duration::new(seconds, nanos as u32))
}

/// Moves the clock instead of sleeping. A bad request is left for the kernel to refuse.
pub(super) fn skip_sleep(
    steady: &mut Steady,
    number: u32,
    args: &[u64; 6],
    memory: &mut ProcessMemory,
) -> Option<i64> {
    let relative = number == __NR_nanosleep;
    if !relative && number != __NR_clock_nanosleep {
        return None;
    }
    let mut span = read_time(memory, args[if relative { 0 } else { 2 }])?;
    if !relative && args[1] as i32 & libc::TIMER_ABSTIME != 0 {
        span = span.saturating_sub(steady.peek(args[0] as i32));
    }
    steady.sleep(span);
    Some(0)
}
