//! The target's threads, all on one kernel thread.
//!
//! A thread is then only saved registers, so a snapshot holds any number of them, `fork` loses none, and they
//! take turns in the same order in every run. A thread runs until it waits, or has spun through two ticks.

use core::time::Duration;

use arrayvec::ArrayVec;
use linux_raw_sys::errno::{EAGAIN, EPERM};
use linux_raw_sys::general::*;
use ptfuzz_abi::context::Registers;
use ptfuzz_abi::context::reg::{RAX, RSP};
use ptfuzz_abi::mailbox::STOP_SIGNAL;

use crate::Agent;
use crate::calls::Call;
use crate::machine::cpu::Fpu;
use crate::machine::fixed::{Global, registers};
use crate::machine::kernel::{Reply, Stop, error};
use crate::machine::user::{self, NANOS};
use crate::passthrough::{Use, Yields};
use crate::signals::ThreadSignals;
use crate::start::set_fs_base;

const MAX_THREADS: usize = 512;
const TICK: Duration = Duration::from_millis(1);
/// Longer than most programs take to start, so that they reach the snapshot point the same way each time.
const START_UP_TICK: Duration = Duration::from_millis(25);
/// What a change of threads costs on the steady clock, so that a sleeper wakes while others are busy.
const TURN: Duration = Duration::from_micros(10);

type List = ArrayVec<Thread, MAX_THREADS>;

static LIVE: Global<List> = Global::new(ArrayVec::new_const());
static AT_SNAPSHOT: Global<List> = Global::new(ArrayVec::new_const());
/// The parent's, while a child of `vfork` uses its memory.
static LENT: Global<List> = Global::new(ArrayVec::new_const());

/// What a thread's unfinished system call has established so far.
#[derive(Clone, Copy, Default)]
pub struct Wait {
    /// On the steady monotonic clock.
    pub deadline: Option<Duration>,
    /// The futex that it sleeps on, and its bit set.
    pub futex: Option<(u64, u32)>,
    pub woken: bool,
    /// Whether another process could end the wait.
    pub on_others: bool,
    /// Whether it waits for nothing but time.
    pub is_sleep: bool,
    /// Whether it waits for a daemon's named socket.
    pub on_socket: bool,
    /// Whether it is from before a daemon's snapshot, so that its time never runs out.
    pub is_dormant: bool,
    /// The bytes that it has written.
    pub written: u64,
}

impl Wait {
    pub fn is_over(&self, now: Duration) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now) && !self.is_dormant
    }
}

#[derive(Clone, Copy)]
pub struct Thread {
    pub id: u32,
    /// Present while the registers describe a system call that has not returned.
    pub call: Option<Wait>,
    pub signals: ThreadSignals,
    /// Cleared and woken when it exits.
    tid_address: u64,
    fs_base: u64,
    /// These two are stale while it runs.
    registers: Registers,
    fpu: Fpu,
}

impl Thread {
    /// Whether only time, a signal for the process or a wake-up that has not come can end its wait.
    fn is_asleep(&self, now: Duration) -> bool {
        let sleeps = |wait: Wait| wait.is_sleep || wait.futex.is_some() && !wait.on_others && !wait.woken;
        self.call.is_some_and(|wait| sleeps(wait) && !wait.is_over(now)) && !self.signals.has_pending()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Threads {
    current: usize,
    current_at_snapshot: usize,
    /// The base that the kernel has.
    fs_base: u64,
    /// Threads that have found themselves unable to go on since anything last happened.
    stuck: usize,
    /// Ticks since the running thread got its turn.
    ticks: u8,
    /// Whether the running thread has offered its turn.
    yielded: bool,
    /// The time that all threads have spent waiting since one last finished a call.
    pub(super) waited: Duration,
    pub(super) idle_as_leftover: u32,
    /// Whether any has got anywhere since this was last asked.
    worked: bool,
    /// The process that has a ticker; a child does not inherit it.
    ticking_in: u64,
}

impl Threads {
    pub fn new(id: u32, signal_mask: u64) -> Self {
        LIVE.get().push(Thread {
            id,
            call: None,
            signals: ThreadSignals::with_mask(signal_mask),
            tid_address: 0,
            fs_base: 0,
            registers: *registers(),
            fpu: user::zeroed(),
        });
        Self::default()
    }

    pub fn all(&mut self) -> &mut [Thread] {
        LIVE.get()
    }

    pub fn current(&mut self) -> &mut Thread {
        &mut LIVE.get()[self.current]
    }

    pub fn is_alone(&self) -> bool {
        LIVE.get().len() == 1
    }

    fn save_current(&mut self) {
        let thread = self.current();
        thread.registers = *registers();
        thread.fpu.save();
    }

    fn load(&mut self, index: usize) {
        (self.current, self.ticks, self.yielded) = (index, 0, false);
        let thread = &LIVE.get()[index];
        *registers() = thread.registers;
        thread.fpu.load();
        if core::mem::replace(&mut self.fs_base, thread.fs_base) != thread.fs_base {
            let _ = set_fs_base(thread.fs_base);
        }
    }

    /// Passes over the threads that are sure to find themselves stuck at `now`, as most of a pool would.
    /// `None` passes over none.
    fn switch(&mut self, now: Option<Duration>) {
        (self.ticks, self.yielded) = (0, false);
        let threads = LIVE.get();
        let is_asleep = |index: usize| now.is_some_and(|now| threads[index].is_asleep(now));
        let passed =
            (1..threads.len()).take_while(|step| is_asleep((self.current + step) % threads.len())).count();
        self.stuck += passed;
        let next = (self.current + passed + 1) % threads.len();
        if next != self.current {
            self.save_current();
            self.load(next);
        }
    }

    pub fn tick(&mut self) {
        self.ticks = self.ticks.saturating_add(1);
    }

    /// A thread that gets to new code is not spinning, and the time that translation takes must not end its turn.
    pub fn note_new_code(&mut self) {
        self.ticks = 0;
    }

    pub fn is_overdue(&self) -> bool {
        self.ticks >= 2 || self.yielded
    }

    pub fn note_progress(&mut self) {
        self.stuck = 0;
    }

    /// As [`Self::note_progress`], for something that another process may have waited for.
    pub fn note_work(&mut self) {
        (self.stuck, self.worked) = (0, true);
    }

    pub fn take_worked(&mut self) -> bool {
        core::mem::take(&mut self.worked)
    }

    /// Notes that the running thread cannot go on, and tells whether that is true of all.
    pub fn note_stuck(&mut self) -> bool {
        self.stuck += 1;
        self.stuck >= LIVE.get().len()
    }

    pub fn finish_call(&mut self) {
        let thread = self.current();
        thread.call = None;
        thread.signals.finish_call();
        self.waited = Duration::ZERO;
        self.note_work();
    }

    pub fn take_snapshot(&mut self) {
        self.save_current();
        AT_SNAPSHOT.get().clone_from(LIVE.get());
        self.current_at_snapshot = self.current;
    }

    pub fn restore(&mut self) {
        LIVE.get().clone_from(AT_SNAPSHOT.get());
        self.load(self.current_at_snapshot);
        self.note_progress();
        if !self.is_alone() {
            self.start_ticker(TICK);
        }
    }

    /// Saves all that a child in this same memory may change.
    pub fn lend(&mut self) -> Self {
        self.save_current();
        LENT.get().clone_from(LIVE.get());
        *self
    }

    pub fn is_lent(&self) -> bool {
        !LENT.get().is_empty()
    }

    pub fn take_back(&mut self, lent: Self) {
        LIVE.get().clone_from(LENT.get());
        LENT.get().clear();
        *self = lent;
        self.load(self.current);
    }

    /// Leaves only the running thread, as in the child of a `fork`.
    pub fn keep_only_current(&mut self, id: u32, tid_address: u64) {
        LIVE.get().swap(0, core::mem::take(&mut self.current));
        LIVE.get().truncate(1);
        (self.current().id, self.current().tid_address) = (id, tid_address);
    }

    pub fn set_tid_address(&mut self, address: u64) -> Reply {
        self.current().tid_address = address;
        Ok(self.current().id.into())
    }

    /// The ticker counts CPU time, so it is silent while the process waits.
    fn start_ticker(&mut self, tick: Duration) {
        let pid = syscall!(__NR_getpid).unwrap_or(0);
        if core::mem::replace(&mut self.ticking_in, pid) != pid {
            let mut event = [0_i32; 16];
            (event[2], event[3]) = (STOP_SIGNAL, SIGEV_SIGNAL as i32);
            let mut timer = 0_i32;
            let _ = syscall!(__NR_timer_create, CLOCK_THREAD_CPUTIME_ID, &event, &mut timer).and_then(|_| {
                syscall!(__NR_timer_settime, timer, 0, &[user::time_fields(tick, NANOS); 2], 0)
            });
        }
    }
}

impl Agent {
    /// Gives the next thread its turn.
    pub(super) fn switch_threads(&mut self) {
        if !self.threads.is_alone() {
            self.process.steady.sleep(TURN);
            self.fire_timers();
        }
        self.threads.switch((!self.process.signals.has_pending()).then(|| self.now()));
    }

    /// Takes the turn from a thread that could go on. While there is one, the clock must not jump.
    pub fn preempt(&mut self) {
        if self.threads.ticks >= 2 {
            self.process.steady.sleep(TICK * self.threads.ticks.into());
        }
        self.threads.note_progress();
        self.switch_threads();
    }

    pub fn spawn_thread(&mut self, call: &Call) -> Reply {
        let [flags, stack, parent_tid, child_tid, tls, _] = call.args;
        let if_set = |flag: u32, value: u64| if flags as u32 & flag != 0 { value } else { 0 };
        if LIVE.get().is_full() {
            return error(EAGAIN);
        }
        self.process.last_thread_id += 1;
        // Above any process id, so that the two never meet.
        let id = 1 << 22 | self.process.last_thread_id;
        user::write_optional(if_set(CLONE_PARENT_SETTID, parent_tid), &id)?;
        user::write_optional(if_set(CLONE_CHILD_SETTID, child_tid), &id)?;

        self.threads.save_current();
        let parent = *self.threads.current();
        let mut thread = Thread {
            id,
            call: None,
            signals: ThreadSignals::with_mask(parent.signals.mask),
            tid_address: if_set(CLONE_CHILD_CLEARTID, child_tid),
            fs_base: if flags as u32 & CLONE_SETTLS != 0 { tls } else { parent.fs_base },
            ..parent
        };
        thread.registers.general[RAX] = 0;
        if stack != 0 {
            thread.registers.general[RSP] = stack;
        }
        LIVE.get().push(thread);
        self.threads.start_ticker(if self.role.is_before_snapshot() { START_UP_TICK } else { TICK });
        Ok(id.into())
    }

    pub fn exit_thread(&mut self, status: u8) -> Reply {
        if self.threads.is_alone() {
            return self.exit(status);
        }
        let Thread { tid_address, .. } = LIVE.get().remove(self.threads.current);
        self.threads.load(self.threads.current % LIVE.get().len());
        if tid_address != 0 && user::write(tid_address, &0_u32).is_ok() {
            self.wake_futex(tid_address, u32::MAX, 1);
        }
        Err(Stop::Replaced)
    }

    pub fn sched_yield(&mut self) -> Reply {
        self.threads.yielded = true;
        if self.ids.has_relatives() { syscall!(__NR_sched_yield) } else { Ok(0) }
    }

    pub fn arch_prctl(&mut self, call: &Call) -> Reply {
        const SET_GS: u64 = 0x1001;
        const SET_FS: u64 = 0x1002;
        const GET_FS: u64 = 0x1003;
        match call.args {
            [SET_FS, base, ..] => set_fs_base(base)
                .inspect(|_| (self.threads.current().fs_base, self.threads.fs_base) = (base, base)),
            [GET_FS, ..] => self.pass(call, &[Use::Plain, Use::Out(8)], Yields::Value),
            [SET_GS, ..] => error(EPERM),
            _ => self.pass_unknown(call),
        }
    }
}
