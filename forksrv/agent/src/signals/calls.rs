//! The system calls that set, send and wait for signals.

use linux_raw_sys::errno::{EAGAIN, EINVAL, ENOMEM, EPERM, ESRCH};
use linux_raw_sys::general::*;
use ptfuzz_abi::context::reg::RSP;

use super::{Action, Info, LAST_SIGNAL, SIG_IGN, UNCATCHABLE, bit, handler};
use crate::calls::Call;
use crate::machine::fixed::registers;
use crate::machine::kernel::{Reply, Stop, error};
use crate::machine::user::{self, NANOS, User};
use crate::passthrough::Yields;
use crate::{Agent, memory};

const MASK_LEN: u64 = 8;

impl Agent {
    pub fn sigaction(&mut self, signal: u32, new: u64, old: u64, mask_len: u64) -> Reply {
        if mask_len != MASK_LEN
            || !(1..=LAST_SIGNAL).contains(&signal)
            || new != 0 && UNCATCHABLE & bit(signal) != 0
        {
            return error(EINVAL);
        }
        let before = self.process.signals.action(signal);
        if let Some([handler, flags, restorer, mask]) = user::read_optional::<[u64; 4]>(new)? {
            self.process.signals.actions[signal as usize - 1] = Action { handler, flags, restorer, mask };
            if self.process.signals.has_no_effect(signal) {
                while self.pending_among(bit(signal)).is_some() {
                    self.dequeue(signal);
                }
            }
            if signal == SIGCHLD && self.ids.has_children {
                self.apply_child_policy();
            }
        }
        user::write_optional(old, &[before.handler, before.flags, before.restorer, before.mask])?;
        Ok(0)
    }

    /// Tells the kernel whether the target leaves its children to be reaped by it.
    pub fn apply_child_policy(&self) {
        let action = self.process.signals.action(SIGCHLD);
        handler::catch(
            SIGCHLD,
            if action.handler == SIG_IGN || action.has(SA_NOCLDWAIT) { SA_NOCLDWAIT } else { 0 },
        );
    }

    pub fn sigprocmask(&mut self, how: u32, new: u64, old: u64, mask_len: u64) -> Reply {
        let thread = &mut self.threads.current().signals;
        let before = thread.mask;
        thread.mask = !UNCATCHABLE
            & match (how, user::read_optional::<u64>(new)?) {
                _ if mask_len != MASK_LEN => return error(EINVAL),
                (_, None) => before,
                (SIG_BLOCK, Some(set)) => before | set,
                (SIG_UNBLOCK, Some(set)) => before & !set,
                (SIG_SETMASK, Some(set)) => set,
                _ => return error(EINVAL),
            };
        // glibc's `siglongjmp` sets the mask just before it jumps, from a buffer where a flag precedes it.
        thread
            .crash_in_hand
            .take_if(|_| how == SIG_SETMASK && user::read::<u32>(new.wrapping_sub(8)) == Ok(1));
        user::write_optional(old, &before)?;
        Ok(0)
    }

    /// Has the running thread use the mask at `address`, if any, until its call returns.
    pub fn wait_with_mask(&mut self, address: u64) -> Result<(), Stop> {
        if let Some(mask) = user::read_optional::<u64>(address)? {
            let thread = &mut self.threads.current().signals;
            thread.mask_before_call.get_or_insert(thread.mask);
            thread.mask = mask & !UNCATCHABLE;
        }
        Ok(())
    }

    pub fn sigpending(&mut self, to: u64) -> Reply {
        let thread = self.threads.current().signals;
        user::write(to, &((thread.pending | self.process.signals.pending) & thread.mask))?;
        Ok(0)
    }

    pub fn sigaltstack(&mut self, new: u64, old: u64) -> Reply {
        let thread = &mut self.threads.current().signals;
        let before = thread.describe_stack(registers().general[RSP]);
        if let Some([start, flags, size]) = user::read_optional::<[u64; 3]>(new)? {
            thread.stack = match flags as u32 & !SS_AUTODISARM {
                _ if before[1] == SS_ONSTACK.into() => return error(EPERM),
                SS_DISABLE => None,
                0 | SS_ONSTACK if size < MINSIGSTKSZ.into() => return error(ENOMEM),
                0 | SS_ONSTACK => Some((start, size)),
                _ => return error(EINVAL),
            };
        }
        user::write_optional(old, &before)?;
        Ok(0)
    }

    pub fn sigtimedwait(&mut self, set: u64, info: u64, timeout: u64) -> Reply {
        let Some(signal) = self.pending_among(user::read::<u64>(set)? & !UNCATCHABLE) else {
            return self.block_for(user::read_time(timeout, NANOS)?).and_then(|_| error(EAGAIN));
        };
        user::write_optional(info, &self.dequeue(signal).words())?;
        Ok(signal.into())
    }

    pub fn signalfd(&mut self, call: &Call) -> Reply {
        let needed = bit(SIGSEGV) | bit(SIGBUS) | bit(SIGSYS) | bit(SIGTRAP) | bit(LAST_SIGNAL);
        let set = user::read::<u64>(call.args[1])? & !needed;
        memory::stop_tracking();
        self.process.signals.left_to_kernel |= set;
        syscall!(__NR_rt_sigprocmask, SIG_BLOCK, &set, 0, MASK_LEN)?;
        self.pass(call, &[], Yields::Descriptor)
    }

    /// `kill` and `rt_sigqueueinfo`.
    pub fn kill(&mut self, call: &Call) -> Reply {
        let [pid, signal, info, ..] = call.args;
        match pid as i32 {
            pid if self.ids.is_guardian(pid) => return Ok(0),
            // "Every process" must mean no more than the run's.
            -1 => return call.forward_with(0, 0),
            pid if pid as u32 != self.ids.own => return call.forward_with(0, self.ids.real(pid) as u64),
            _ => {}
        }
        let given = if call.number == __NR_kill { 0 } else { info };
        self.signal_self(signal as u32, SI_USER as i32, given, None)
    }

    /// `tkill`, `tgkill` and `rt_tgsigqueueinfo`.
    pub fn kill_thread(&mut self, call: &Call, id: u32, signal: u32) -> Reply {
        let Some(index) = self.threads.all().iter().position(|thread| thread.id == id) else {
            // The first argument is the process, or with `tkill` a thread that may lead one.
            let process = call.args[0] as i32;
            return if process as u32 == self.ids.own || process <= 0 {
                error(ESRCH)
            } else {
                self.kill(&Call { number: __NR_kill, args: [process as u64, signal.into(), 0, 0, 0, 0] })
            };
        };
        let given = if call.number == __NR_rt_tgsigqueueinfo { call.args[3] } else { 0 };
        self.signal_self(signal, SI_TKILL, given, Some(index))
    }

    /// `given` is the address of the sender's own `siginfo`, or null.
    fn signal_self(&mut self, signal: u32, code: i32, given: u64, thread: Option<usize>) -> Reply {
        match signal {
            0 => return Ok(0),
            1..=LAST_SIGNAL => {}
            _ => return error(EINVAL),
        }
        if (self.process.signals.left_to_kernel | bit(SIGSTOP)) & bit(signal) != 0 {
            return syscall!(__NR_getpid).and_then(|pid| syscall!(__NR_kill, pid, signal));
        }
        let uid = self.process.identity.answer(__NR_getuid, &[0; 6], &mut User).unwrap_or(0) as u64;
        let own = [0, (code as u32).into(), u64::from(self.ids.own) | uid << 32, 0];
        let [_, code, details @ ..] = user::read_optional::<[u64; 4]>(given)?.unwrap_or(own);
        self.raise(Info { signal, errno: 0, code: code as i32, details }, thread);
        Ok(0)
    }
}
