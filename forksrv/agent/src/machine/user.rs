//! The target's memory. A bad address is an error, as it is for the kernel.

use core::mem::MaybeUninit;
use core::time::Duration;

use linux_raw_sys::errno::{EINVAL, ENAMETOOLONG};
use linux_raw_sys::general::stat;
use ptfuzz_abi::layout::PAGE;
use ptfuzz_abi::memory::{Fault, Memory};

use super::kernel::{Argument, Stop, error};

core::arch::global_asm!(
    ".globl agent_copy, agent_clear, agent_touch, agent_access_failed",
    "agent_copy:",
    "    mov rcx, rdx",
    "    rep movsb",
    "    mov eax, 1",
    "    ret",
    "agent_clear:",
    "    mov rcx, rsi",
    "    xor eax, eax",
    "    rep stosb",
    "    mov eax, 1",
    "    ret",
    "agent_touch:",
    "    lock or byte ptr [rdi], 0",
    "    mov eax, 1",
    "    ret",
    "agent_access_failed:",
    "    xor eax, eax",
    "    ret",
);

unsafe extern "C" {
    fn agent_copy(to: u64, from: u64, len: usize) -> bool;
    fn agent_clear(address: u64, len: usize) -> bool;
    fn agent_touch(address: u64) -> bool;
    fn agent_access_failed();
}

/// Where to go on after a fault at `rip`, if that is one of the accesses here.
pub fn recovery(rip: u64) -> Option<u64> {
    let failed = agent_access_failed as *const () as u64;
    (agent_copy as *const () as u64..failed).contains(&rip).then_some(failed)
}

/// A type for which all bytes are a valid value.
///
/// # Safety
/// It must be made of integers only.
pub unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: integers, or a `repr(C)` structure of them.
        unsafe impl Plain for $type {}
    )*};
}
plain!(u8, u32, i32, u64, stat, super::cpu::Fpu, super::cpu::SignalContext);

// SAFETY: an array has no bytes but those of its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// A value of all zeroes.
pub fn zeroed<T: Plain>() -> T {
    // SAFETY: `Plain` allows any bytes.
    unsafe { MaybeUninit::zeroed().assume_init() }
}

/// Copies between two addresses, neither of which is the agent's own data unless it was passed as a word.
pub fn copy(to: u64, from: u64, len: usize) -> Result<(), Fault> {
    // SAFETY: the signal handler turns a fault in here into `false`.
    if unsafe { agent_copy(to, from, len) } { Ok(()) } else { Err(Fault) }
}

/// Fills with zeroes.
pub fn clear(address: u64, len: usize) -> Result<(), Fault> {
    // SAFETY: as in `copy`.
    if unsafe { agent_clear(address, len) } { Ok(()) } else { Err(Fault) }
}

pub fn read<T: Plain>(address: u64) -> Result<T, Fault> {
    let mut value = zeroed::<T>();
    copy((&mut value).word(), address, size_of::<T>()).map(|()| value)
}

pub fn write<T: Plain>(address: u64, value: &T) -> Result<(), Fault> {
    copy(address, value.word(), size_of::<T>())
}

/// Writes unless the address is null.
pub fn write_optional<T: Plain>(address: u64, value: &T) -> Result<(), Fault> {
    if address == 0 { Ok(()) } else { write(address, value) }
}

/// Reads unless the address is null.
pub fn read_optional<T: Plain>(address: u64) -> Result<Option<T>, Fault> {
    (address != 0).then(|| read(address)).transpose()
}

/// Reads a `timespec`, or with `ticks_per_second` of a million a `timeval`. Null is `None`.
pub fn read_time(address: u64, ticks_per_second: u64) -> Result<Option<Duration>, Stop> {
    match read_optional::<[u64; 2]>(address)? {
        None => Ok(None),
        Some([seconds, ticks]) if seconds > i64::MAX as u64 || ticks >= ticks_per_second => error(EINVAL),
        Some([seconds, ticks]) => {
            Ok(Some(Duration::new(seconds, (ticks * (NANOS / ticks_per_second)) as u32)))
        }
    }
}

/// The fields of a `timespec` or a `timeval`.
pub fn time_fields(time: Duration, ticks_per_second: u64) -> [u64; 2] {
    [time.as_secs(), u64::from(time.subsec_nanos()) / (NANOS / ticks_per_second)]
}

/// Ticks per second in a `timespec`.
pub const NANOS: u64 = 1_000_000_000;
/// Ticks per second in a `timeval`.
pub const MICROS: u64 = 1_000_000;

/// A path that the target has passed, without its zero byte. It is valid until the target goes on.
pub fn path<'a>(address: u64) -> Result<&'a [u8], Stop> {
    let mut len = 0;
    while len < PAGE {
        let start = address.wrapping_add(len as u64);
        read::<u8>(start)?;
        // SAFETY: a byte of each of these pages has just been read, and nothing else runs in this process.
        let known =
            unsafe { core::slice::from_raw_parts(address as *const u8, len + PAGE - start as usize % PAGE) };
        match known[len..].iter().position(|&byte| byte == 0) {
            Some(end) => return Ok(&known[..len + end]),
            None => len = known.len(),
        }
    }
    error(ENAMETOOLONG)
}

/// Takes the write fault of each page now, since the kernel would fail on a page that is being watched.
pub fn touch(address: u64, len: u64) {
    let mut at = address;
    // SAFETY: no byte changes, and the signal handler turns a fault into `false`.
    while at.wrapping_sub(address) < len && unsafe { agent_touch(at) } {
        at = (at | (PAGE as u64 - 1)) + 1;
    }
}

/// The target's memory for the models that the native runner shares.
pub struct User;

impl Memory for User {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        let len = into.len();
        copy(into.word(), address, len)
    }

    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), Fault> {
        copy(address, from.word(), from.len())
    }
}
