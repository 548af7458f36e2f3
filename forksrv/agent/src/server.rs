//! The snapshot point, the fork server, and the border between two runs.

use core::sync::atomic::Ordering::{Relaxed, Release};

use linux_raw_sys::general::{
    __NR_prctl, __NR_setpgid, __NR_wait4, __WALL, MADV_KEEPONFORK, MADV_WIPEONFORK, SIGCHLD, SIGKILL,
};
use linux_raw_sys::prctl::PR_SET_CHILD_SUBREAPER;
use ptfuzz_abi::buckets::Avx2;
use ptfuzz_abi::mailbox::{CRASHED, End, Event, Order, STOP_RUN, is_crash};
use ptfuzz_abi::obstacle::Obstacle;

use crate::daemon::Member;
use crate::machine::fixed::{mailbox, registers};
use crate::machine::kernel::{self, Stop};
use crate::start::{intercept_system_calls, point_at_entries};
use crate::tasks::{WORKER_ID, clone_process, end_leftovers};
use crate::{Agent, Process, Role, cycles, fail, files, fuzzer, memory, signals};

/// The state that every run starts from, besides threads and memory.
pub struct Snapshot {
    process: Process,
    avx2: Option<Avx2>,
    /// The breakpoint that ends a run, or zero.
    exit_at: u64,
    pub inherited: files::Inherited,
}

impl Agent {
    /// Makes this moment the snapshot point, unless there is one. The system call that is under way is then
    /// made again, in a worker, at the start of each run.
    pub fn reach_snapshot_point(&mut self) -> Result<(), Stop> {
        if self.offer_snapshot_point(0) { Err(Stop::Replaced) } else { Ok(()) }
    }

    /// Deals with the breakpoint that the running thread has just hit, if it is the fuzzer's.
    pub fn take_breakpoint(&mut self) -> bool {
        let address = registers().rip.wrapping_sub(1);
        if self.snapshot.as_ref().is_some_and(|snapshot| snapshot.exit_at == address) {
            self.end_process(End::Exited(0));
            return true;
        }
        self.offer_snapshot_point(address)
    }

    /// Takes the snapshot if the fuzzer agrees, and then returns in a worker.
    fn offer_snapshot_point(&mut self, trap: u64) -> bool {
        if !self.role.is_before_snapshot() {
            return false;
        }
        let alone = !self.ids.has_relatives();
        let [1, exit_at] = fuzzer::ask(Event::SnapshotPoint { trap, alone, code_cache: self.code_cache })
        else {
            return false;
        };
        if trap != 0 {
            registers().rip = trap;
        }
        self.process.descriptors.take_snapshot();
        if self.is_daemon() {
            self.take_daemon_snapshot();
        }
        self.ids.take_snapshot();
        self.process.timers.disarm();
        self.process.input.take_snapshot(&self.settings);
        self.threads.take_snapshot();
        cycles::intercept(false);
        memory::take_snapshot(self.code_cache);
        let inherited = files::Inherited::capture(&self.process.descriptors, self.is_daemon());
        self.snapshot =
            Some(Snapshot { process: self.process.clone(), avx2: Avx2::detect(), exit_at, inherited });
        self.translating = self.code_cache != 0;

        let wiped = memory::WipedOnFork::find();
        wiped.advise(MADV_KEEPONFORK);
        let last_worker = self.serve();
        wiped.advise(MADV_WIPEONFORK);
        self.role = Role::Worker;
        self.ids.become_worker();
        intercept_system_calls();
        if self.is_daemon() {
            Member::found();
        }
        if let Some(Snapshot { inherited, .. }) = &self.snapshot {
            if !inherited.channels.rewind() {
                fuzzer::ask(Event::Tainted(Obstacle::Files));
            }
            inherited.reset_locks();
        }
        let order = Order::decode(fuzzer::ask(Event::Ready { last_worker }));
        if order.restore_in_place {
            memory::start_tracking(self.snapshot.as_ref().and_then(|snapshot| snapshot.avx2));
        }
        self.batch.accept(order);
        self.begin_run();
        true
    }

    /// Forks one worker after another. Returns in each, with the end of the one before.
    fn serve(&mut self) -> End {
        let _ = syscall!(__NR_prctl, PR_SET_CHILD_SUBREAPER, 1);
        // A target that ignores SIGCHLD and has forked has told the kernel to keep no exit status.
        signals::catch_all();
        let mut last_worker = End::Exited(0);
        loop {
            let worker = match clone_process(SIGCHLD, 0, 0, self.settings.has_namespaces.then_some(WORKER_ID))
            {
                Ok(pid) => pid as i32,
                Err(why) => fail(format_args!("cannot fork: {why:?}")),
            };
            // Both sides do it, so that the group exists whichever runs first.
            let _ = syscall!(__NR_setpgid, worker, worker);
            signals::forward_stops_to(worker);
            if worker == 0 {
                return last_worker;
            }
            let mut status = 0_i32;
            while syscall!(__NR_wait4, worker, &mut status, __WALL) == Err(Stop::Block) {}
            signals::forward_stops_to(0);
            last_worker = End::from_wait_status(status);

            // Only a run that exits goes on in what it leaves behind, and a daemon's client has gone.
            if !matches!(last_worker, End::Exited(_)) || self.is_daemon() {
                mailbox().stop.fetch_max(STOP_RUN, Relaxed);
            }
            end_leftovers(worker);
            mailbox().lock.store(0, Release);
            memory::restore_shared();
            if let Some(snapshot) = &self.snapshot {
                snapshot.inherited.rewind_all();
            }
        }
    }

    fn begin_run(&mut self) {
        let snapshot = self.snapshot.as_ref().expect("runs begin at a snapshot");
        self.process.clone_from(&snapshot.process);
        self.process.input.begin_run(self.batch.input());
        self.threads.restore();
        point_at_entries();
        self.in_cache = None;
        self.process.signals.reset_kernels_share();
        signals::discard_incoming();
        self.arm_timers();
        // It has touched the file before a snapshot point that the user chose.
        if self.process.input.is_real() {
            let _ = self.materialize_input();
        }
        if self.is_daemon() {
            self.begin_conversation(self.batch.input());
        }
    }

    /// Ends the process as the target sees it. A worker that can restore itself returns, at the start of the
    /// next run.
    pub fn end_process(&mut self, end: End) {
        fuzzer::end_trace();
        // A daemon that is starting lives on in any of its processes.
        let others_go_on = if self.is_daemon() && self.role.is_before_snapshot() {
            Member::leave()
        } else {
            self.role.is_forked()
        };
        if others_go_on {
            end_child(end);
        }
        self.report_end(end);
    }

    /// Ends the run, or the attempt to get to the snapshot point.
    pub fn report_end(&mut self, end: End) {
        self.end_conversation();
        self.process.timers.disarm();
        let restored = memory::is_tracking()
            && self
                .snapshot
                .as_ref()
                .is_some_and(|snapshot| snapshot.inherited.restore(&self.process.descriptors))
            && memory::restore();
        let avx2 = self.snapshot.as_ref().and_then(|snapshot| snapshot.avx2);
        if !(restored && matches!(end, End::Exited(_)) && self.batch.advance(self.code_cache, avx2)) {
            let answer = fuzzer::ask(Event::Done { end, obstacle: (!restored).then(memory::obstacle) });
            if !restored {
                kernel::exit(0);
            }
            self.batch.accept(Order::decode(answer));
        }
        self.begin_run();
    }
}

/// Ends a child of the run in the way that its parent expects to see.
fn end_child(end: End) -> ! {
    let signal = match end {
        End::Exited(status) => kernel::exit(status),
        End::Signalled(signal) => signal.into(),
        End::Stopped => SIGKILL,
    };
    note_child_death(signal);
    signals::die_by(signal)
}

/// Records that `signal` has ended a child of the run.
pub fn note_child_death(signal: u32) {
    if is_crash(signal) {
        note_child_crash(signal);
    }
}

/// Records a crash in a child of the run, unless one came before it.
pub fn note_child_crash(signal: u32) {
    let _ = mailbox().child_crash.compare_exchange(0, CRASHED | signal, Relaxed, Relaxed);
}
