//! Running the target's handlers, on frames like the kernel's.

use linux_raw_sys::errno::EINTR;
use linux_raw_sys::general::*;
use ptfuzz_abi::context::reg::{RAX, RDI, RDX, RSI, RSP};
use ptfuzz_abi::crash::SignalFrame;
use ptfuzz_abi::mailbox::{End, is_crash};
use ptfuzz_abi::memory::Fault;

use super::{Action, Info, SIG_DFL, ThreadSignals, UNCATCHABLE, bit};
use crate::Agent;
use crate::calls::Call;
use crate::machine::cpu::{DIRECTION_FLAG, Fpu, SignalContext, TRAP_FLAG};
use crate::machine::fixed::registers;
use crate::machine::kernel::{Reply, Stop};
use crate::machine::user::{self, User};
use crate::server::note_child_crash;

const RED_ZONE: u64 = 128;
const CONTEXT_LEN: u64 = size_of::<SignalContext>() as u64;
const INFO_LEN: u64 = 128;
/// The user code and stack segments, as they stand in a frame.
const SEGMENTS: u64 = 0x33 | 0x2b << 48;
/// The flags that a handler may change in its frame.
const USER_FLAGS: u64 = 0xdd5;
const SYSCALL_LEN: u64 = 2;

impl ThreadSignals {
    /// The alternate stack as `sigaltstack` reports it.
    pub(super) fn describe_stack(&self, stack_pointer: u64) -> [u64; 3] {
        match self.stack {
            None => [0, SS_DISABLE.into(), 0],
            Some((start, size)) => {
                let on_it = stack_pointer.wrapping_sub(start).wrapping_sub(1) < size;
                [start, if on_it { SS_ONSTACK.into() } else { 0 }, size]
            }
        }
    }
}

impl Agent {
    /// Makes a signal pending for the process, or for the thread with that index.
    pub fn raise(&mut self, info: Info, thread: Option<usize>) {
        let signals = &mut self.process.signals;
        // A timer counts an overrun instead.
        let queues = info.signal >= SIGRTMIN && info.code != SI_TIMER && thread.is_none();
        if queues && signals.pending & bit(info.signal) != 0 {
            let _ = signals.queued.try_push(info);
            return;
        }
        signals.infos[info.signal as usize - 1] = info;
        match thread {
            Some(index) => self.threads.all()[index].signals.pending |= bit(info.signal),
            None => signals.pending |= bit(info.signal),
        }
        self.threads.note_progress();
    }

    /// Forgets what was pending for the parent, in a new child.
    pub fn forget_pending_signals(&mut self) {
        super::discard_incoming();
        self.process.signals.pending = 0;
        self.process.signals.queued.clear();
        self.threads.current().signals.pending = 0;
    }

    /// The lowest signal in `set` that is pending for the running thread.
    pub(super) fn pending_among(&mut self, set: u64) -> Option<u32> {
        let pending = (self.threads.current().signals.pending | self.process.signals.pending) & set;
        (pending != 0).then(|| pending.trailing_zeros() + 1)
    }

    pub(super) fn dequeue(&mut self, signal: u32) -> Info {
        let own = &mut self.threads.current().signals.pending;
        let pending = if *own & bit(signal) != 0 { own } else { &mut self.process.signals.pending };
        *pending &= !bit(signal);
        let signals = &mut self.process.signals;
        let info = signals.infos[signal as usize - 1];
        if signals.pending & bit(signal) == 0
            && let Some(at) = signals.queued.iter().position(|next| next.signal == signal)
        {
            let next = signals.queued.remove(at);
            self.raise(next, None);
        }
        info
    }

    /// The signal that the running thread must act on next. Drops those that have no effect.
    pub fn next_signal(&mut self) -> Option<u32> {
        loop {
            let mask = self.threads.current().signals.mask;
            let signal = self.pending_among(!mask)?;
            if !self.process.signals.has_no_effect(signal) {
                return Some(signal);
            }
            self.dequeue(signal);
        }
    }

    pub fn deliver_pending(&mut self, signal: u32) {
        let info = self.dequeue(signal);
        self.deliver(info, [0; 4]);
    }

    /// If a signal is due, breaks off a call that waits and delivers it.
    pub fn interrupt_call(&mut self, call: &Call) -> bool {
        let Some(signal) = self.next_signal() else { return false };
        let restartable = matches!(
            call.number,
            __NR_read
                | __NR_readv
                | __NR_write
                | __NR_writev
                | __NR_wait4
                | __NR_waitid
                | __NR_accept
                | __NR_accept4
                | __NR_recvfrom
                | __NR_recvmsg
                | __NR_sendto
                | __NR_sendmsg
                | __NR_connect
                | __NR_open
                | __NR_openat
                | __NR_flock
                | __NR_fcntl
        ) || call.number == __NR_futex && call.args[3] == 0;
        if restartable && self.process.signals.action(signal).has(SA_RESTART) {
            registers().rip -= SYSCALL_LEN;
        } else {
            registers().general[RAX] = u64::from(EINTR).wrapping_neg();
        }
        self.threads.current().call = None;
        self.deliver_pending(signal);
        true
    }

    /// Ends the process or enters the handler. `trap` is [`SignalContext::trap`].
    pub(super) fn deliver(&mut self, info: Info, trap: [u64; 4]) {
        let action = self.process.signals.action(info.signal);
        if action.handler == SIG_DFL {
            self.die_of(info.signal);
        } else if self.enter_handler(&info, &action, trap).is_err() {
            self.die_of(SIGSEGV);
        } else if action.has(SA_RESETHAND) {
            self.process.signals.actions[info.signal as usize - 1].handler = SIG_DFL;
        }
    }

    /// Ends the process by `signal`. In the handler of a crash, that crash is the cause.
    pub(super) fn die_of(&mut self, signal: u32) {
        let cause = self.threads.current().signals.crash_in_hand();
        if self.role.is_forked() {
            // Its parent must see the signal that really ends it.
            cause.inspect(|&cause| note_child_crash(cause));
        }
        self.end_process(End::Signalled(cause.filter(|_| !self.role.is_forked()).unwrap_or(signal) as u8));
    }

    fn enter_handler(&mut self, info: &Info, action: &Action, trap: [u64; 4]) -> Result<(), Fault> {
        let thread = &mut self.threads.current().signals;
        let is_nested = thread.crash_in_hand().is_some();
        let registers = registers();
        let stack @ [start, flags, size] = thread.describe_stack(registers.general[RSP]);
        let switches = action.has(SA_ONSTACK) && flags == 0;
        let floor = if switches || flags == SS_ONSTACK.into() { start } else { 0 };
        let top =
            if switches { start.wrapping_add(size) } else { registers.general[RSP].wrapping_sub(RED_ZONE) };
        let fpu_at = top.wrapping_sub(size_of::<Fpu>() as u64) & !63;
        let context_at = fpu_at.wrapping_sub(CONTEXT_LEN + INFO_LEN) & !15;
        let frame_at = context_at.wrapping_sub(8);
        if frame_at < floor {
            return Err(Fault);
        }

        let mut fpu = user::zeroed::<Fpu>();
        fpu.save();
        let mask = thread.mask_before_call.take().unwrap_or(thread.mask);
        let mut context =
            SignalContext { stack, segments: SEGMENTS, trap, fpu: fpu_at, mask, ..user::zeroed() };
        context.set_registers(registers);
        user::write(fpu_at, &fpu)?;
        user::write(context_at.wrapping_add(CONTEXT_LEN), &info.words())?;
        user::write(context_at, &context)?;
        user::write(frame_at, &action.restorer)?;

        Fpu::reset();
        thread.mask |=
            (action.mask | if action.has(SA_NODEFER) { 0 } else { bit(info.signal) }) & !UNCATCHABLE;
        if is_crash(info.signal) && !is_nested {
            thread.crash_in_hand = SignalFrame::at(&mut User, frame_at).map(|frame| (info.signal, frame));
        }
        registers.rip = action.handler;
        registers.rflags &= !(DIRECTION_FLAG | TRAP_FLAG);
        let arguments = [(RDI, info.signal.into()), (RSI, context_at + CONTEXT_LEN), (RDX, context_at)];
        for (reg, value) in arguments.into_iter().chain([(RAX, 0), (RSP, frame_at)]) {
            registers.general[reg] = value;
        }
        Ok(())
    }

    pub fn sigreturn(&mut self) -> Reply {
        if self.leave_handler().is_err() {
            self.end_process(End::Signalled(SIGSEGV as u8));
        }
        Err(Stop::Replaced)
    }

    fn leave_handler(&mut self) -> Result<(), Fault> {
        let context_at = registers().general[RSP];
        let context = user::read::<SignalContext>(context_at)?;
        match user::read_optional::<Fpu>(context.fpu)? {
            Some(mut fpu) => {
                fpu.sanitize();
                fpu.load();
            }
            None => Fpu::reset(),
        }
        let rflags = registers().rflags & !USER_FLAGS | context.rflags & USER_FLAGS;
        *registers() = SignalContext { rflags, ..context }.registers();
        let thread = self.threads.current();
        thread.call = None;
        thread.signals.mask = context.mask & !UNCATCHABLE;
        thread.signals.crash_in_hand.take_if(|(_, frame)| frame.address + 8 == context_at);
        Ok(())
    }
}
