//! The loop between an entry into the agent and the way out: system calls, signals and the choice of thread.

use core::sync::atomic::Ordering::Relaxed;

use ptfuzz_abi::context::reg::{R11, RAX, RCX};
use ptfuzz_abi::context::{NO_SITE, Scratch};
use ptfuzz_abi::layout::CODE_CACHE;
use ptfuzz_abi::mailbox::{End, Event, NOWHERE};

use crate::calls::Call;
use crate::machine::entry::Leave;
use crate::machine::fixed::{context, mailbox, registers, scratch};
use crate::machine::kernel::Stop;
use crate::start::agent;
use crate::tasks::Wait;
use crate::{Agent, fuzzer, signals};

/// Translated code makes a system call.
pub extern "C" fn on_syscall() -> Leave {
    let registers = registers();
    registers.rip = registers.general[RCX];
    registers.general[R11] = registers.rflags;
    agent().enter_call()
}

/// Translated code has reached a branch that leads nowhere yet.
pub extern "C" fn on_link() -> Leave {
    let agent = agent();
    let &mut Scratch { exit, site, target, .. } = scratch(agent.code_cache);
    let [address, _] = fuzzer::ask(Event::Link { exit, site, target });
    agent.threads.note_new_code();
    agent.stand_at(address);
    if agent.in_cache.is_none() {
        // There is no code there. The real jump raises the real fault.
        context().resume = address;
        agent.in_cache = Some(address);
        return Leave::Resume;
    }
    agent.proceed()
}

/// A signal arrived on the way out.
pub extern "C" fn on_attention() -> Leave {
    agent().proceed()
}

impl Agent {
    /// Starts the system call that the registers describe.
    pub fn enter_call(&mut self) -> Leave {
        self.in_cache = None;
        self.threads.current().call = Some(Wait::default());
        self.proceed()
    }

    /// Notes that the running thread stands at `address`, which is either original or in the cache.
    pub fn stand_at(&mut self, address: u64) {
        let translated = self.translating && address.wrapping_sub(self.code_cache) < CODE_CACHE.len as u64;
        self.in_cache = translated.then_some(address);
        registers().rip = address;
    }

    /// Takes a thread in the cache back to the original instruction that it is about to run, if there is one.
    pub fn leave_cache(&mut self) -> bool {
        let Some(address) = self.in_cache else { return true };
        let [original, spilled] = fuzzer::ask(Event::Locate { address });
        if original == NOWHERE {
            return false;
        }
        let context = context();
        for reg in (0..16).filter(|reg| spilled & 1 << reg != 0) {
            context.registers.general[reg] = scratch(self.code_cache).spill[reg];
        }
        context.registers.rip = original;
        self.in_cache = None;
        true
    }

    /// Works until some thread can go on.
    pub fn proceed(&mut self) -> Leave {
        loop {
            if signals::ATTENTION.load(Relaxed) {
                self.collect_signals();
                if mailbox().stop.load(Relaxed) != 0 {
                    self.end_process(End::Stopped);
                    continue;
                }
            }
            if let Some(address) = self.in_cache {
                context().resume = address;
                if self.next_signal().is_none() && !self.threads.is_overdue() {
                    return Leave::Resume;
                }
                if !self.leave_cache() {
                    signals::expect_step();
                    return Leave::Step;
                }
            }
            if self.threads.current().call.is_some() {
                self.try_call();
            } else if let Some(signal) = self.next_signal() {
                self.deliver_pending(signal);
            } else if self.threads.is_overdue() {
                self.preempt();
            } else {
                context().resume = registers().rip;
                if self.translating {
                    let scratch = scratch(self.code_cache);
                    (scratch.target, scratch.site) = (registers().rip, NO_SITE);
                    context().resume = self.code_cache;
                }
                return Leave::Resume;
            }
        }
    }

    fn try_call(&mut self) {
        self.yield_to_snapshot();
        let call = Call::current();
        let result = match self.system_call(&call) {
            Ok(value) => value,
            Err(Stop::Errno(errno)) => u64::from(errno).wrapping_neg(),
            Err(Stop::Replaced) => return self.threads.note_progress(),
            Err(Stop::Block) => {
                self.collect_signals();
                if !self.interrupt_call(&call) {
                    self.wait_for_others();
                }
                return;
            }
        };
        registers().general[RAX] = result;
        self.threads.finish_call();
        self.fire_timers();
    }
}
