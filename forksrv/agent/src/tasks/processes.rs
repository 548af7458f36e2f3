//! Forking, waiting for children, and exiting.

use linux_raw_sys::general::*;
use ptfuzz_abi::context::reg::RSP;
use ptfuzz_abi::mailbox::End;

use crate::calls::Call;
use crate::machine::fixed::registers;
use crate::machine::kernel::{Argument, Reply, Stop};
use crate::machine::user;
use crate::memory::prepare_write;
use crate::server::note_child_death;
use crate::start::intercept_system_calls;
use crate::{Agent, Role, fuzzer, memory, signals};

/// Process ids as the target sees them. Every worker goes by the id of the process that was started.
#[derive(Clone, Copy)]
pub struct Ids {
    pub own: u32,
    pub parent: u32,
    /// The id that the main process goes by, and the one that it really has.
    main: (u32, u32),
    pub has_children: bool,
}

impl Ids {
    pub fn first(pid: u32) -> Self {
        let parent = syscall!(__NR_getppid).unwrap_or(0) as u32;
        Self { own: pid, parent, main: (pid, pid), has_children: false }
    }

    pub fn become_worker(&mut self) {
        self.main.1 = syscall!(__NR_getpid).unwrap_or(0) as u32;
    }

    /// Whether the run has other processes.
    pub fn has_relatives(&self, role: Role) -> bool {
        self.has_children || role == Role::Child
    }

    /// The real argument for `kill`. "Every process" means those of the run, which are one group.
    pub fn real(&self, pid: i32) -> i32 {
        let (seen, real) = self.main;
        match pid {
            -1 => 0,
            _ if pid.unsigned_abs() == seen => pid.signum() * real as i32,
            _ => pid,
        }
    }

    /// Groups and sessions are only pretended, so that the server can end a run's processes as one group.
    pub fn job_control(&self, call: &Call) -> Reply {
        Ok(match call.number {
            __NR_setpgid => 0,
            __NR_setsid => self.own.into(),
            _ => self.main.0.into(),
        })
    }
}

impl Agent {
    /// Any `clone` that makes a process. `vfork` and its like get a copy of memory too, since the agent's own
    /// state lies in it.
    pub fn fork(&mut self, &[flags, stack, parent_tid, child_tid, ..]: &[u64; 6]) -> Reply {
        // A child that was made before the snapshot would not be there in each run.
        self.materialize_input()?;
        memory::stop_tracking();
        fuzzer::flush_probe_log();
        self.apply_child_policy();
        let flags = flags as u32;
        let kept = flags & !(CLONE_VM | CLONE_SIGHAND | CLONE_SETTLS | CLONE_CHILD_CLEARTID | CLONE_FILES);
        let pid = syscall!(__NR_clone, kept, 0, parent_tid, child_tid, 0)?;
        self.ids.has_children = pid != 0;
        if pid == 0 {
            self.role = Role::Child;
            self.ids.parent = core::mem::replace(&mut self.ids.own, syscall!(__NR_getpid)? as u32);
            self.threads.keep_only_current(
                self.ids.own,
                if flags & CLONE_CHILD_CLEARTID != 0 { child_tid } else { 0 },
            );
            self.process.timers = signals::Timers::new();
            self.forget_pending_signals();
            intercept_system_calls();
            if stack != 0 {
                registers().general[RSP] = stack;
            }
        }
        Ok(pid)
    }

    /// `wait4` and `waitid`. They also show the crash of a child that had no agent left to report it.
    pub fn wait_for_child(&mut self, call: &Call) -> Reply {
        let is_waitid = call.number == __NR_waitid;
        let (report_at, options_at) = if is_waitid { (2, 3) } else { (1, 2) };
        let mut report = [0_i32; 32];
        let mut attempt = *call;
        attempt.args[report_at] = (&mut report).word();
        if !self.threads.is_alone() {
            attempt.args[options_at] |= u64::from(WNOHANG);
        }
        prepare_write(call.args[options_at + 1], size_of::<rusage>() as u64);
        let result = attempt.forward()?;

        let [status, _, code, _, pid, _, signal, ..] = report;
        let (found, signal) = match (is_waitid, End::from_wait_status(status)) {
            (true, _) => (pid != 0, matches!(code as u32, CLD_KILLED | CLD_DUMPED).then_some(signal as u32)),
            (false, End::Signalled(signal)) => (result != 0, Some(signal.into())),
            (false, _) => (result != 0, None),
        };
        if !found && call.args[options_at] as u32 & WNOHANG == 0 {
            self.wait().on_others = true;
            return Err(Stop::Block);
        }
        signal.inspect(|&signal| note_child_death(signal));
        if is_waitid {
            user::write_optional(call.args[report_at], &report)?;
        } else if found {
            user::write_optional(call.args[report_at], &status)?;
        }
        Ok(result)
    }

    /// Ends the process. Exiting from the handler of a crash is that crash.
    pub fn exit(&mut self, status: u8) -> Reply {
        match self.threads.current().signals.crash_in_hand(registers().general[RSP]) {
            Some(signal) if self.role != Role::Child => self.end_process(End::Signalled(signal as u8)),
            crash => {
                crash.inspect(|&signal| note_child_death(signal));
                self.end_process(End::Exited(status));
            }
        }
        Err(Stop::Replaced)
    }
}
