//! The agent's end of the mailbox.

use core::fmt::{Arguments, Write};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use arrayvec::ArrayString;
use linux_raw_sys::general::{
    __NR_fcntl, __NR_futex, __NR_getpid, __NR_sched_yield, F_SETOWN, FUTEX_WAIT, FUTEX_WAKE,
};
use ptfuzz_abi::layout::{CONTROL_FD, PAYLOAD, PROBE_LOG};
use ptfuzz_abi::mailbox::{Event, FUZZER_TURN};

use crate::machine::fixed::{context, mailbox};
use crate::machine::kernel::{self, Argument};
use crate::machine::user;
use crate::tasks::has_ended;

/// The image of this program, which goes with each event.
pub static IMAGE: AtomicU32 = AtomicU32::new(0);

/// Holds the lock in place of the worker's id at the end of a run, which saves asking for that.
const WORKER: u32 = u32::MAX;

/// Posts an event and waits for the answer.
pub fn ask(event: Event) -> [u64; 2] {
    ask_with(event, 0, 0)
}

/// The same, with `len` bytes from `payload` to go with it.
pub fn ask_with(event: Event, payload: u64, len: usize) -> [u64; 2] {
    let mailbox = mailbox();
    let is_done = matches!(event, Event::Done { .. });
    let pid = if is_done { WORKER } else { syscall!(__NR_getpid).unwrap_or(0) as u32 };
    let mut free = 0;
    while let Err(holder) = mailbox.lock.compare_exchange(free, pid, Acquire, Relaxed) {
        let _ = syscall!(__NR_sched_yield);
        free = if holder != WORKER && (holder == pid || has_ended(holder)) { holder } else { 0 };
    }
    // A process that was killed may have left its event behind.
    await_answer();
    if !is_done {
        let _ = syscall!(__NR_fcntl, CONTROL_FD, F_SETOWN, pid);
        let _ = user::copy(PAYLOAD.address(), payload, len);
    }
    for (cell, word) in mailbox.event.iter().zip(event.encode()) {
        cell.store(word, Relaxed);
    }
    mailbox.image.store(IMAGE.load(Relaxed), Relaxed);
    mailbox.turn.store(FUZZER_TURN, Release);
    let _ = syscall!(__NR_futex, &mailbox.turn, FUTEX_WAKE, i32::MAX);
    await_answer();
    let answer = mailbox.answer.each_ref().map(|cell| cell.load(Relaxed));
    mailbox.lock.store(0, Release);
    answer
}

fn await_answer() {
    while mailbox().turn.load(Acquire) == FUZZER_TURN {
        let _ = syscall!(__NR_futex, &mailbox().turn, FUTEX_WAIT, FUZZER_TURN);
    }
}

/// Hands over what emulated PT has logged in this process.
pub fn flush_probe_log() {
    let count = core::mem::take(&mut context().logged).min(PROBE_LOG.len as u64 / 4);
    if count != 0 {
        ask_with(Event::ProbesFired { count }, PROBE_LOG.address(), 4 * count as usize);
    }
}

/// Hands over all that tracing needs from this process, before it exits, restores itself or calls `execve`.
pub fn end_trace() {
    flush_probe_log();
    if mailbox().wants_endings.load(Relaxed) != 0 {
        ask(Event::Ending);
    }
}

/// Fails because the target has more than `limit` of `what` at the snapshot point.
pub fn fail_over_limit(limit: usize, what: &str) -> ! {
    fail(format_args!(
        "the target has more than {limit} {what} before it reads its input; name an earlier place with --snapshot-at"
    ))
}

/// Tells the fuzzer why the agent cannot go on, and ends the process.
pub fn fail(why: Arguments) -> ! {
    let mut text = ArrayString::<512>::new();
    let _ = text.write_fmt(why);
    mailbox().lock.store(0, Release);
    ask_with(Event::Failed { len: text.len() as u64 }, text.as_bytes().word(), text.len());
    kernel::exit(1)
}
