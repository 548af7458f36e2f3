//! System calls for code that runs beside the fuzzer in its memory, and so must not touch `errno`.

use std::ffi::CStr;
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd, RawFd};

use rustix::fs::RawDir;
use rustix::io::{Errno, Result, read};
use rustix::process::Pid;

/// Makes system call `number`. Missing arguments are zero.
///
/// # Safety
/// The arguments must be valid for that call.
pub(super) unsafe fn syscall<const N: usize>(number: i64, given: [usize; N]) -> Result<usize> {
    let mut args = [0; 6];
    args[..N].copy_from_slice(&given);
    let result: i64;
    // SAFETY: this is the kernel's calling convention, and the caller vouches for the call.
    unsafe {
        std::arch::asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    if (-4095..0).contains(&result) {
        Err(Errno::from_raw_os_error(-result as i32))
    } else {
        Ok(result as usize)
    }
}

/// The address of a value, as a system call's argument.
pub(super) fn address<T: ?Sized>(value: *const T) -> usize {
    value.cast::<u8>().expose_provenance()
}

/// `None` if the session has no leader that the caller can see, as under a bare init or in a container.
/// `rustix` takes that for impossible.
pub(super) fn session_of(pid: i32) -> Result<Option<Pid>> {
    // SAFETY: the call takes no pointer.
    unsafe { syscall(libc::SYS_getsid, [pid as usize]) }.map(|session| Pid::from_raw(session as i32))
}

/// The nanoseconds for which a process's threads have run. `None` once it has been reaped.
pub(super) fn processor_time(pid: u32) -> Option<u64> {
    /// The kernel's `CPUCLOCK_SCHED`. With a process id it makes the clock that `clock_getcpuclockid` gives.
    const SCHEDULER_CLOCK: u32 = 2;
    let (clock, mut time) = (!pid << 3 | SCHEDULER_CLOCK, [0u64; 2]);
    // SAFETY: two words are a `struct timespec`.
    unsafe { syscall(libc::SYS_clock_gettime, [clock as usize, address(&raw mut time)]) }.ok()?;
    Some(time[0].wrapping_mul(1_000_000_000).wrapping_add(time[1]))
}

/// Sets the calling thread's blocked signals and returns the old set.
pub(super) fn set_signal_mask(mask: u64) -> u64 {
    let mut old = 0;
    let args = [libc::SIG_SETMASK as usize, address(&mask), address(&raw mut old), size_of::<u64>()];
    // SAFETY: both sets have the size given. With these arguments the call cannot fail.
    let _ = unsafe { syscall(libc::SYS_rt_sigprocmask, args) };
    old
}

/// Gives every signal its default action.
pub(super) fn reset_signal_actions() {
    let default = [0u64; 4];
    for signal in 1..=64 {
        // SAFETY: four zero words are the kernel's `sigaction` for `SIG_DFL`. Only KILL and STOP refuse.
        let _ = unsafe { syscall(libc::SYS_rt_sigaction, [signal, address(&default), 0, size_of::<u64>()]) };
    }
}

/// Closes every descriptor except those in the sorted list `keep`.
///
/// # Safety
/// Nothing may use the closed descriptors afterwards.
pub(super) unsafe fn close_all_but(keep: &[RawFd]) -> Result<()> {
    let mut first = 0;
    for end in keep.iter().map(|&fd| fd as usize).chain([u32::MAX as usize]) {
        if first < end {
            // SAFETY: the caller gives these descriptors up.
            unsafe { syscall(libc::SYS_close_range, [first, end - 1]) }?;
        }
        first = end + 1;
    }
    Ok(())
}

/// Leaves `file` open under each of `numbers`, and under no other.
///
/// # Safety
/// Nothing may use what was open under those numbers.
pub(super) unsafe fn move_descriptor(file: OwnedFd, numbers: &[RawFd]) -> Result<()> {
    for &number in numbers {
        // SAFETY: the caller gives this descriptor up.
        unsafe { syscall(libc::SYS_dup2, [file.as_raw_fd() as usize, number as usize]) }?;
    }
    if numbers.contains(&file.as_raw_fd()) {
        let _ = file.into_raw_fd();
    }
    Ok(())
}

/// Goes through the names in a directory, without `.` and `..`.
pub(super) fn each_entry(directory: &OwnedFd, mut visit: impl FnMut(&CStr)) {
    let mut buffer = [MaybeUninit::uninit(); 512];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if ![c".", c".."].contains(&entry.file_name()) {
            visit(entry.file_name());
        }
    }
}

/// Goes through a file of numbers, each of which has a separator after it.
pub(super) fn each_number(file: Option<OwnedFd>, mut visit: impl FnMut(u64)) {
    let (mut buffer, mut number) = ([0; 512], None);
    while let Some(Ok(len @ 1..)) = file.as_ref().map(|file| read(file, &mut buffer)) {
        for &byte in &buffer[..len] {
            if byte.is_ascii_digit() {
                number = Some(number.unwrap_or(0u64).saturating_mul(10).saturating_add((byte - b'0').into()));
            } else if let Some(whole) = number.take() {
                visit(whole);
            }
        }
    }
}

/// A path that is put together on the stack.
pub(crate) struct ShortPath([u8; 48]);

impl ShortPath {
    pub(super) fn new(text: std::fmt::Arguments) -> Self {
        let mut path = [0; 48];
        // Callers' longest numbers leave room for the closing zero.
        let _ = (&mut path[..]).write_fmt(text);
        Self(path)
    }

    /// Leads to the very file behind a descriptor, whatever has become of its name.
    pub(crate) fn of_descriptor(fd: impl AsFd) -> Self {
        Self::new(format_args!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()))
    }

    pub(crate) fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).unwrap_or_default()
    }
}
