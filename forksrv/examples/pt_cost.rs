//! Prints the microseconds of CPU time that PT capture's system calls add to a run. It needs no PT.

use std::error::Error;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

fn main() -> ExitCode {
    match measure() {
        Ok(cost) => {
            println!("{:.2}", cost.as_secs_f64() * 1e6);
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            if let Err(unavailable) = forksrv::pt::Support::probe() {
                eprintln!("{unavailable}");
            }
            ExitCode::FAILURE
        }
    }
}

fn measure() -> Result<Duration, Box<dyn Error>> {
    let cpu = sched_getcpu()?;
    let mut only_this = CpuSet::new();
    only_this.set(cpu)?;
    sched_setaffinity(Pid::from_raw(0), &only_this)?;

    // Like a target between runs, `cat` waits on our core. It ends when `wait` closes its input.
    let mut target = Command::new("cat").stdin(Stdio::piped()).spawn()?;
    let cost = forksrv::pt::perf_cost_per_run(Pid::from_raw(target.id() as i32), cpu);
    target.wait()?;
    Ok(cost?)
}
