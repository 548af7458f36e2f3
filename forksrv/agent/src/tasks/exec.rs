//! `execve`, after which the fuzzer puts a new agent into the process.

use core::mem::MaybeUninit;

use linux_raw_sys::general::{
    __NR_close, __NR_dup3, __NR_execve, __NR_memfd_create, __NR_pread64, __NR_write,
};
use ptfuzz_abi::identity::Identity;
use ptfuzz_abi::mailbox::Event;
use ptfuzz_abi::steady::Steady;

use super::Ids;
use crate::calls::Call;
use crate::files::{FdSet, HERITAGE_FD};
use crate::machine::kernel::Reply;
use crate::machine::user;
use crate::signals::Timers;
use crate::{Agent, Role, fuzzer, memory};

/// What one agent leaves to the next.
#[derive(Clone, Copy)]
pub struct Heritage {
    pub role: Role,
    pub ids: Ids,
    pub identity: Identity,
    pub steady: Steady,
    pub ignored_signals: u64,
    pub signal_mask: u64,
    pub timers: Timers,
    pub outputs: FdSet,
    pub stdin_is_input: bool,
}

impl Heritage {
    fn leave(&self) -> Reply {
        let file = syscall!(__NR_memfd_create, c"heritage", 0)?;
        let left = syscall!(__NR_write, file, self, size_of::<Self>())
            .and_then(|_| syscall!(__NR_dup3, file, HERITAGE_FD, 0));
        let _ = syscall!(__NR_close, file);
        left
    }

    /// `None` in the process that the fuzzer started.
    pub fn receive() -> Option<Self> {
        let mut heritage = MaybeUninit::<Self>::uninit();
        let len = syscall!(__NR_pread64, HERITAGE_FD, &mut heritage, size_of::<Self>(), 0).ok()?;
        let _ = syscall!(__NR_close, HERITAGE_FD);
        // SAFETY: only `leave` opens that descriptor, in this same code, and the value holds no pointer.
        (len as usize == size_of::<Self>()).then(|| unsafe { heritage.assume_init() })
    }
}

impl Agent {
    pub fn exec(&mut self, call: &Call) -> Reply {
        let path = user::path(call.args[usize::from(call.number != __NR_execve)])?;
        // A wrapper that becomes the real program is still part of starting up.
        if !self.role.is_before_snapshot() || self.mentions_input(path) {
            self.materialize_input()?;
        }
        memory::stop_tracking();
        fuzzer::end_trace();
        let mut heritage = Heritage {
            role: self.role,
            ids: self.ids,
            identity: self.process.identity,
            steady: self.process.steady,
            ignored_signals: self.process.signals.ignored(),
            signal_mask: self.threads.current().signals.mask,
            timers: self.process.timers.after_exec(),
            outputs: self.process.descriptors.outputs_after_exec(),
            stdin_is_input: self.process.input.is_placeholder(0),
        };
        heritage.identity.exec();
        heritage.leave()?;
        fuzzer::ask(Event::Exec);
        let failure = call.forward();
        fuzzer::ask(Event::ExecFailed);
        let _ = syscall!(__NR_close, HERITAGE_FD);
        failure
    }
}
