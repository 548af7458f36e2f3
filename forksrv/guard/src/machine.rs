//! System calls, traps and the settings.

use core::arch::asm;
use core::ops::Range;

use linux_raw_sys::general::*;
use ptfuzz_abi::heap::Settings;

#[unsafe(export_name = "ptfuzz_guard_settings")]
static mut SETTINGS: Settings = Settings { guards_start: 0, largest: u64::MAX, watched: 0 };

pub fn settings() -> Settings {
    // SAFETY: nothing writes them once the program runs. The compiler must not assume the values above.
    unsafe { (&raw const SETTINGS).read_volatile() }
}

/// Gives the result, or the negated error number.
///
/// # Safety
/// The call must touch no memory that is in use.
unsafe fn call(number: u32, [a, b, c, d]: [u64; 4]) -> i64 {
    let result;
    // SAFETY: the caller's promise.
    unsafe {
        asm!("syscall", inlateout("rax") i64::from(number) => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") -1_i64, in("r9") 0, lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}

/// Maps zeroes, or gives the error number.
pub fn map(range: Range<u64>, more_flags: u32) -> Result<(), u32> {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE | more_flags;
    let args = [range.start, range.end - range.start, (PROT_READ | PROT_WRITE).into(), flags.into()];
    // SAFETY: it replaces nothing.
    let result = unsafe { call(__NR_mmap, args) };
    if result < 0 { Err(-result as u32) } else { Ok(()) }
}

/// # Safety
/// The pages must be those of a block that has been freed.
pub unsafe fn unmap(range: Range<u64>) {
    // SAFETY: the caller's promise.
    unsafe { call(__NR_munmap, [range.start, range.end - range.start, 0, 0]) };
}

/// True of the process that the sandbox has started.
pub fn leads_session() -> bool {
    // SAFETY: they touch no memory.
    unsafe { call(__NR_getsid, [0; 4]) == call(__NR_getpid, [0; 4]) }
}

pub fn yield_now() {
    // SAFETY: it touches no memory.
    unsafe { call(__NR_sched_yield, [0; 4]) };
}

pub fn exit(status: u64) -> ! {
    loop {
        // SAFETY: it touches no memory.
        unsafe { call(__NR_exit_group, [status, 0, 0, 0]) };
    }
}

/// # Safety
/// Both stretches must be mapped, and apart.
pub unsafe fn copy(to: u64, from: u64, len: u64) {
    // SAFETY: the caller's promise.
    unsafe { asm!("rep movsb", inout("rdi") to => _, inout("rsi") from => _, inout("rcx") len => _) };
}

/// Stops for the tracer, which lets the program go on.
pub fn announce(notice: u64, address: u64) {
    // SAFETY: a trap changes nothing.
    unsafe { asm!("int3", in("rax") notice, in("rdi") address) };
}

/// Ends the program for a heap error.
pub fn report(notice: u64, address: u64) -> ! {
    // SAFETY: a trap changes nothing.
    unsafe { asm!("ud2", in("rax") notice, in("rdi") address, options(noreturn)) }
}
