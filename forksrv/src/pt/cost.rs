//! What capture's system calls cost, measured without PT.

use std::time::Duration;

use nix::time::ClockId;
use nix::unistd::Pid;

use super::CaptureError;
use super::event::Source;
use super::hardware::Hardware;
use super::ring::DEFAULT_RING_SIZE;

const RUNS: u32 = 10_000;

/// The CPU time of one run's open, redirect, enable, disable, read and close on the waiting task `pid`.
///
/// It runs the hardware back end on software events, so it is a lower bound: PT adds the call that
/// sets the filters, and register writes at each context switch.
pub fn perf_cost_per_run(pid: Pid, cpu: usize) -> Result<Duration, CaptureError> {
    let mut hardware = Hardware::new(Source::Software, cpu, DEFAULT_RING_SIZE)?;
    let start = cpu_time();
    for _ in 0..RUNS {
        hardware.begin(pid)?;
        hardware.finish()?;
    }
    Ok((cpu_time() - start) / RUNS)
}

fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("Linux has this clock").into()
}
