//! Forking, waiting for children, and exiting.

use linux_raw_sys::general::*;
use ptfuzz_abi::context::reg::RSP;
use ptfuzz_abi::mailbox::End;

use super::clone_process;
use crate::calls::Call;
use crate::machine::fixed::registers;
use crate::machine::kernel::{Argument, Reply, Stop};
use crate::machine::user;
use crate::memory::prepare_write;
use crate::server::note_child_death;
use crate::start::intercept_system_calls;
use crate::{Agent, Process, Role, fuzzer, memory, signals};

impl Agent {
    /// Any `clone` that makes a process.
    pub fn fork(&mut self, args @ &[flags, ..]: &[u64; 6]) -> Reply {
        // A child that was made before the snapshot would not be there in each run.
        self.materialize_input()?;
        memory::stop_tracking();
        fuzzer::flush_probe_log();
        self.apply_child_policy();
        // A signal for the child can come before it has dropped the parent's.
        signals::holding_back(|| {
            self.collect_signals();
            self.make_child_or_lend_memory(flags as u32, args)
        })
    }

    fn make_child_or_lend_memory(&mut self, flags: u32, args: &[u64; 6]) -> Reply {
        let flags = flags & !(CLONE_SIGHAND | CLONE_SETTLS | CLONE_CHILD_CLEARTID | CLONE_FILES);
        // The agent's state lies in memory too, so two processes can share that only by turns.
        if flags & CLONE_VM == 0 || flags & CLONE_VFORK == 0 || self.threads.is_lent() {
            return self.make_child(flags & !CLONE_VM, args);
        }
        // `posix_spawn` and its like learn through memory why an `execve` failed.
        let (process, ids, role) = (self.process.clone(), self.ids, self.role);
        let threads = self.threads.lend();
        let result = self.make_child(flags, args);
        if result != Ok(0) {
            self.process = Process { brk: self.process.brk, ..process };
            (self.ids, self.role, self.in_cache) = (ids, role, None);
            self.ids.has_children |= result.is_ok();
            self.threads.take_back(threads);
        }
        result
    }

    fn make_child(&mut self, flags: u32, &[asked, stack, parent_tid, child_tid, ..]: &[u64; 6]) -> Reply {
        let pid = clone_process(flags, parent_tid, child_tid, self.ids.next_child())?;
        self.ids.has_children = pid != 0;
        if pid == 0 {
            self.role = Role::Child;
            self.ids.own = syscall!(__NR_getpid)? as u32;
            let tid_address = if asked as u32 & CLONE_CHILD_CLEARTID != 0 { child_tid } else { 0 };
            self.threads.keep_only_current(self.ids.own, tid_address);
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
        if !is_waitid {
            attempt.args[0] = self.ids.real(call.args[0] as i32) as u64;
        }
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
