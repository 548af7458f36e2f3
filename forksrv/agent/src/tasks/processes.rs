//! Forking, waiting for children, and exiting.

use linux_raw_sys::general::*;
use linux_raw_sys::prctl::PR_SET_CHILD_SUBREAPER;
use ptfuzz_abi::context::reg::RSP;
use ptfuzz_abi::mailbox::{End, Event, NO_SIGNAL};

use super::clone_process;
use crate::calls::Call;
use crate::daemon::Member;
use crate::machine::fixed::registers;
use crate::machine::kernel::{Argument, Reply, Stop};
use crate::machine::user;
use crate::memory::prepare_write;
use crate::server::{note_child_crash, note_child_death};
use crate::start::intercept_system_calls;
use crate::{Agent, Process, Role, cycles, fuzzer, memory, signals};

impl Agent {
    /// Any `clone` that makes a process.
    pub fn fork(&mut self, args @ &[flags, ..]: &[u64; 6]) -> Reply {
        let child = self.prepare_for_child()?;
        memory::stop_tracking();
        fuzzer::flush_probe_log();
        self.apply_child_policy();
        // A signal for the child can come before it has dropped the parent's.
        signals::holding_back(|| {
            self.collect_signals();
            self.make_child_or_lend_memory(child, flags as u32, args)
        })
    }

    fn make_child_or_lend_memory(&mut self, child: Role, flags: u32, args: &[u64; 6]) -> Reply {
        let flags = flags & !(CLONE_SIGHAND | CLONE_SETTLS | CLONE_CHILD_CLEARTID | CLONE_FILES);
        // The agent's state lies in memory too, so two processes can share that only by turns.
        if flags & CLONE_VM == 0 || flags & CLONE_VFORK == 0 || self.threads.is_lent() {
            return self.make_child(child, flags & !CLONE_VM, args);
        }
        // `posix_spawn` and its like learn through memory why an `execve` failed.
        let (process, ids, role) = (self.process.clone(), self.ids, self.role);
        let threads = self.threads.lend();
        let result = self.make_child(child, flags, args);
        if result != Ok(0) {
            self.process = Process { brk: self.process.brk, ..process };
            (self.ids, self.role, self.in_cache) = (ids, role, None);
            self.ids.has_children |= result.is_ok();
            self.threads.take_back(threads);
        }
        result
    }

    fn make_child(
        &mut self,
        role: Role,
        flags: u32,
        &[asked, stack, parent_tid, child_tid, ..]: &[u64; 6],
    ) -> Reply {
        let id = self.ids.count_child();
        let pid = clone_process(flags, parent_tid, child_tid, self.settings.has_namespaces.then_some(id))?;
        self.ids.has_children = pid != 0;
        if pid != 0 && self.is_daemon() {
            Member::enrol(pid as u32);
        } else if pid == 0 {
            self.role = role;
            if role == Role::Helper {
                cycles::intercept(false);
            }
            self.ids.own = syscall!(__NR_getpid)? as u32;
            let tid_address = if asked as u32 & CLONE_CHILD_CLEARTID != 0 { child_tid } else { 0 };
            self.threads.keep_only_current(self.ids.own, tid_address);
            self.process.timers = self.process.timers.after_fork();
            self.forget_pending_signals();
            intercept_system_calls();
            if stack != 0 {
                registers().general[RSP] = stack;
            }
        }
        Ok(pid)
    }

    /// Tells what a child will be. No run would have one from before the snapshot, so a fork is the snapshot
    /// point unless the fuzzer hopes that the child will be gone by then.
    fn prepare_for_child(&mut self) -> Result<Role, Stop> {
        if self.is_daemon() && self.role.is_before_snapshot() {
            return Ok(Role::Helper);
        }
        if self.role == Role::Starting && fuzzer::ask(Event::WantHelper)[0] == 1 {
            // Or a daemon that the helper leaves behind would go unnoticed.
            let _ = syscall!(__NR_prctl, PR_SET_CHILD_SUBREAPER, 1);
        } else if self.role != Role::Helper {
            return self.materialize_input().map(|()| Role::Child);
        }
        Ok(Role::Helper)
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
        if !self.may_block() {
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

    /// Ends the process. Exiting from the handler of a crash is that crash, and some other exits are one too.
    pub fn exit(&mut self, status: u8) -> Reply {
        let is_crash = match self.role {
            Role::Starting | Role::Helper => false,
            Role::Worker if self.settings.crash_exit_code == Some(status) => true,
            _ => self.process.last_words.is_crash(status),
        };
        match self.threads.current().signals.crash_in_hand().or(is_crash.then_some(NO_SIGNAL)) {
            Some(signal) if !self.role.is_forked() => self.end_process(End::Signalled(signal as u8)),
            crash => {
                crash.inspect(|&signal| note_child_crash(signal));
                self.end_process(End::Exited(status));
            }
        }
        Err(Stop::Replaced)
    }
}
