//! Raw system calls.

use linux_raw_sys::errno::{EFAULT, EINTR};
use ptfuzz_abi::memory::Fault;

/// Why a system call has no value to return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It failed with this `errno`.
    Errno(u32),
    /// It cannot finish yet, and will be tried again.
    Block,
    /// The running thread's registers are no longer those of the call.
    Replaced,
}

impl From<Fault> for Stop {
    fn from(_: Fault) -> Self {
        Self::Errno(EFAULT)
    }
}

/// The result of a system call, real or emulated.
pub type Reply = Result<u64, Stop>;

/// Fails with `errno`.
pub fn error<T>(errno: u32) -> Result<T, Stop> {
    Err(Stop::Errno(errno))
}

/// From what the kernel leaves in RAX. Any signal interrupts a real call, even one that the target ignores or
/// blocks, so whether the target sees `EINTR` is decided later.
pub fn reply(raw: i64) -> Reply {
    match raw {
        _ if raw == -i64::from(EINTR) => Err(Stop::Block),
        -4095..0 => error(-raw as u32),
        _ => Ok(raw as u64),
    }
}

/// Something that fits a system call's register.
pub trait Argument {
    fn word(self) -> u64;
}

macro_rules! integer_arguments {
    ($($integer:ty),*) => {$(
        impl Argument for $integer {
            fn word(self) -> u64 {
                self as u64
            }
        }
    )*};
}
integer_arguments!(i32, u32, i64, u64, usize);

impl<T: ?Sized> Argument for &T {
    fn word(self) -> u64 {
        core::ptr::from_ref(self).expose_provenance() as u64
    }
}

impl<T: ?Sized> Argument for &mut T {
    fn word(self) -> u64 {
        core::ptr::from_mut(self).expose_provenance() as u64
    }
}

/// Makes a system call. The agent's own buffers are passed as references, with their own lengths.
#[inline]
pub fn call(number: u32, args: &[u64; 6]) -> Reply {
    let raw: i64;
    // SAFETY: the instruction itself changes only the registers named here. What the call does to the address
    // space is the target's doing or its undoing; a target that wrecks the agent loses that one process.
    unsafe {
        core::arch::asm!(
            "syscall",
            inlateout("rax") i64::from(number) => raw,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    reply(raw)
}

#[inline]
pub fn padded<const N: usize>(given: [u64; N]) -> [u64; 6] {
    core::array::from_fn(|index| given.get(index).copied().unwrap_or(0))
}

/// `syscall!(__NR_close, fd)`. It is one expression, so that a temporary behind an argument lasts for the call.
macro_rules! syscall {
    ($number:expr $(, $argument:expr)* $(,)?) => {
        $crate::machine::kernel::call(
            $number,
            &$crate::machine::kernel::padded([$($crate::machine::kernel::Argument::word($argument)),*]),
        )
    };
}

/// Ends this process.
pub fn exit(status: u8) -> ! {
    loop {
        let _ = syscall!(linux_raw_sys::general::__NR_exit_group, u32::from(status));
    }
}
