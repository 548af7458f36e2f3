//! The agent's statics and the areas at fixed addresses.
//!
//! One kernel thread runs the agent. Its signal handler may interrupt it, but then touches only atomics and
//! the page tracker, which is never borrowed while the agent writes to the target's memory.

use core::cell::UnsafeCell;

use ptfuzz_abi::context::{Context, Registers, Scratch};
use ptfuzz_abi::layout::{CONTEXT, COUNTERS, INPUT, MAILBOX, SCRATCH, SEEN};
use ptfuzz_abi::mailbox::Mailbox;

/// A mutable static.
pub struct Global<T>(UnsafeCell<T>);

// SAFETY: there is one kernel thread.
unsafe impl<T> Sync for Global<T> {}

impl<T> Global<T> {
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// Callers keep no borrow across a call that takes another.
    #[allow(clippy::mut_from_ref)]
    pub fn get(&self) -> &mut T {
        // SAFETY: see the module's comment.
        unsafe { &mut *self.0.get() }
    }
}

/// Callers use it within one expression or one leaf function.
pub fn context() -> &'static mut Context {
    // SAFETY: the entry code has mapped it, zeroes are valid, and translated code is not running.
    unsafe { &mut *(CONTEXT.address() as *mut Context) }
}

/// The running thread's registers.
pub fn registers() -> &'static mut Registers {
    &mut context().registers
}

/// As [`context`], in a process that has a code cache.
pub fn scratch(code_cache: u64) -> &'static mut Scratch {
    // SAFETY: it is mapped with the cache, zeroes are valid, and translated code is not running.
    unsafe { &mut *(SCRATCH.near(code_cache) as *mut Scratch) }
}

/// The first `len` counters, and the buckets seen for each.
pub fn counters(code_cache: u64, len: usize) -> (&'static mut [u32], &'static [u8]) {
    let len = len.min(SEEN.len);
    // SAFETY: both areas are mapped and that long, and nothing else runs in the target between two runs.
    unsafe {
        (
            core::slice::from_raw_parts_mut(COUNTERS.near(code_cache) as *mut u32, len),
            core::slice::from_raw_parts(SEEN.address() as *const u8, len),
        )
    }
}

/// The inputs of the current batch.
pub fn inputs() -> &'static [u8] {
    // SAFETY: the area is mapped read-only, and the fuzzer writes to it only between two runs.
    unsafe { core::slice::from_raw_parts(INPUT.address() as *const u8, INPUT.len) }
}

pub fn mailbox() -> &'static Mailbox {
    // SAFETY: it is the first thing that the agent maps, and what changes later is atomic.
    unsafe { &*(MAILBOX.address() as *const Mailbox) }
}
