//! The real system calls, made on software events.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::*;
use crate::pt::Missing;
use crate::pt::mapping::{DATA_HEAD, DATA_TAIL};

/// The size of a fork record and of an exit record.
const TASK_RECORD: u64 = 32;

/// A shell that waits for commands, and a capture on the core that it is pinned to.
struct Rig {
    shell: Child,
    hardware: Hardware,
}

impl Rig {
    fn new() -> Option<Self> {
        let cpu = sched_getcpu().unwrap();
        if let Err(error) = Event::idle(Source::Software, cpu) {
            // Straight to stderr, which the test harness does not swallow.
            writeln!(io::stderr(), "SKIPPED: this test needs perf events: {}", error.cause()).unwrap();
            return None;
        }
        let shell = Command::new("sh").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut rig = Self { shell, hardware: Hardware::new(Source::Software, cpu, MIN_RING_SIZE).unwrap() };
        rig.pin(cpu);
        Some(rig)
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.shell.id() as i32)
    }

    fn pin(&mut self, cpu: usize) {
        let mut set = CpuSet::new();
        set.set(cpu).unwrap();
        sched_setaffinity(self.pid(), &set).unwrap();
        self.execute(":");
    }

    fn execute(&mut self, script: &str) {
        writeln!(self.shell.stdin.as_mut().unwrap(), "{script}; echo").unwrap();
        BufReader::new(self.shell.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    }

    /// The run's loss, which is at best `Empty`, and how many bytes of records reached the ring.
    fn run(&mut self, script: &str) -> (Option<Loss>, u64) {
        self.hardware.begin(self.pid()).unwrap();
        self.execute(script);
        let loss = self.hardware.finish().unwrap().loss;
        (loss, self.hardware.ring.as_ref().unwrap().unread(DATA_HEAD, DATA_TAIL).1)
    }

    fn assert_sees_one_fork(&mut self) {
        assert_eq!(self.run("(:)"), (Some(Loss::Empty), 2 * TASK_RECORD));
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.shell.kill().unwrap();
        self.shell.wait().unwrap();
    }
}

#[test]
fn each_run_alone_reaches_the_holders_ring() {
    let Some(mut rig) = Rig::new() else { return };
    for _ in 0..3 {
        rig.assert_sees_one_fork();
        rig.execute("(:)");
    }
    assert!(rig.hardware.has_holder());
}

#[test]
fn children_are_followed_until_they_exec() {
    let Some(mut rig) = Rig::new() else { return };
    assert_eq!(rig.run("( (:); : )").1, 4 * TASK_RECORD);
    assert_eq!(rig.run("sh -c '(:); (:); :'").1, TASK_RECORD);
}

#[test]
fn ring_grows_with_and_without_a_holder() {
    let Some(mut rig) = Rig::new() else { return };
    rig.hardware.resize(2 * MIN_RING_SIZE).unwrap();
    rig.assert_sees_one_fork();
    rig.hardware.drop_holder();
    rig.assert_sees_one_fork();
    rig.assert_sees_one_fork();
    rig.hardware.resize(4 * MIN_RING_SIZE).unwrap();
    rig.assert_sees_one_fork();
    assert_eq!(rig.hardware.ring.as_ref().unwrap().size(), 4 * MIN_RING_SIZE);
}

#[test]
fn refused_redirection_falls_back_to_a_ring_for_each_run() {
    let Some(mut rig) = Rig::new() else { return };
    // The kernel refuses to redirect to an event that has no ring.
    rig.hardware.holder = Some(Event::idle(Source::Software, rig.hardware.cpu).unwrap());
    rig.assert_sees_one_fork();
    assert!(!rig.hardware.has_holder());
}

#[test]
fn refused_filters_leave_a_working_capture() {
    let Some(mut rig) = Rig::new() else { return };
    assert!(rig.hardware.set_filters(&[0x1000..0x2000, 0x5000..0x6000]).is_err());
    rig.assert_sees_one_fork();
}

#[test]
fn dropped_records_are_blamed_on_the_run_that_dropped_them() {
    let Some(mut rig) = Rig::new() else { return };
    let (loss, _) = rig.run("i=0; while [ $i -lt 260 ]; do (:); i=$((i+1)); done");
    assert_eq!(loss, Some(Loss::RecordsLost));
    let lost_record = 24;
    assert_eq!(rig.run("(:)"), (Some(Loss::Empty), lost_record + 2 * TASK_RECORD));
}

#[test]
fn run_on_another_core_is_marked() {
    let Some(mut rig) = Rig::new() else { return };
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let other = (0..CpuSet::count()).find(|&cpu| cpu != rig.hardware.cpu && allowed.is_set(cpu).unwrap());
    let Some(other) = other else {
        return writeln!(io::stderr(), "SKIPPED: this test needs two cores").unwrap();
    };
    rig.pin(other);
    assert_eq!(rig.run("(:)").0, Some(Loss::OffCpu));
}

#[test]
fn run_can_be_finished_after_the_target_is_reaped() {
    let Some(mut rig) = Rig::new() else { return };
    rig.hardware.begin(rig.pid()).unwrap();
    rig.execute("exit");
    rig.shell.wait().unwrap();
    assert_eq!(rig.hardware.finish().unwrap().loss, Some(Loss::Empty));
}

#[test]
fn ring_is_halved_until_it_fits_the_budget() {
    let within = |budget: usize| {
        largest_granted(4 << 20, |layout| {
            (layout.total() <= budget)
                .then_some(layout.aux_size)
                .ok_or(io::Error::from_raw_os_error(libc::EPERM))
        })
    };
    assert_eq!(within(8 << 20).unwrap(), 4 << 20);
    assert_eq!(within(516 << 10).unwrap(), 256 << 10);
    let error = within(64 << 10).unwrap_err();
    assert_eq!(error.missing(), Some(Missing::LockedMemory));
    assert!(error.to_string().contains("ulimit -l"), "{error}");
}
