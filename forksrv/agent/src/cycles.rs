//! A steady cycle counter up to the snapshot point.
//!
//! Runtimes such as Go's seed their hash tables from it, so each start of the target would give other edges.
//! Every reading costs a fault, and so runs read the real one.

use linux_raw_sys::general::{__NR_prctl, CLOCK_PROCESS_CPUTIME_ID};
use linux_raw_sys::prctl::{PR_SET_TSC, PR_TSC_ENABLE, PR_TSC_SIGSEGV};
use ptfuzz_abi::context::reg::{RAX, RCX, RDX};

use crate::Agent;
use crate::machine::fixed::{Global, registers};
use crate::machine::user;

/// Each reading moves the counter, so that a loop that waits for it ends.
const CYCLES_PER_READING: u64 = 1000;

static READINGS: Global<u64> = Global::new(0);

/// Makes reading the counter fault, or lets it work again.
pub fn intercept(on: bool) {
    let _ = syscall!(__NR_prctl, PR_SET_TSC, if on { PR_TSC_SIGSEGV } else { PR_TSC_ENABLE });
}

impl Agent {
    /// Carries out the instruction that has faulted if it is `rdtsc` or `rdtscp`, and tells whether it was.
    pub fn read_cycle_counter(&mut self) -> bool {
        let registers = registers();
        match user::read::<[u8; 3]>(registers.rip) {
            Ok([0x0f, 0x31, _]) => registers.rip += 2,
            Ok([0x0f, 0x01, 0xf9]) => (registers.rip, registers.general[RCX]) = (registers.rip + 3, 0),
            _ => return false,
        }
        *READINGS.get() += 1;
        // It starts near zero, so the change to the real counter is a step forwards.
        let nanos = self.process.steady.peek(CLOCK_PROCESS_CPUTIME_ID as i32).as_nanos() as u64;
        let cycles = nanos.wrapping_add(*READINGS.get() * CYCLES_PER_READING);
        (registers.general[RAX], registers.general[RDX]) = (cycles & 0xffff_ffff, cycles >> 32);
        true
    }
}
