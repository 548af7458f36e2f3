//! A target's memory, as the models that answer its system calls see it.

use linux_raw_sys::errno::EFAULT;

/// An address range is not mapped with the access that was needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// Access to addresses that the target chose, and which may therefore be bad.
pub trait Memory {
    /// Fills `into` from `address`.
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), Fault>;
    /// Stores `from` at `address`.
    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), Fault>;
}

/// Why a system call fails, as an `errno` value.
pub(crate) struct Errno(pub u32);

impl From<Fault> for Errno {
    fn from(_: Fault) -> Self {
        Self(EFAULT)
    }
}

/// The result of a modelled system call.
pub(crate) type Answer = Result<i64, Errno>;

/// What the kernel would leave in `rax`.
pub(crate) fn raw(answer: Answer) -> i64 {
    answer.unwrap_or_else(|Errno(errno)| -i64::from(errno))
}

/// Stores a structure that is `N` 64-bit fields.
pub(crate) fn write_words<const N: usize>(memory: &mut impl Memory, address: u64, words: [u64; N]) -> Answer {
    memory.write(address, words.map(u64::to_ne_bytes).as_flattened())?;
    Ok(0)
}
