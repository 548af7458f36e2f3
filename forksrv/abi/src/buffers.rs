//! System calls that are handed more of a guarded block than there is. The kernel never faults on one: it gives
//! a short count or `EFAULT`, so the agent and the native runner look for themselves.

use linux_raw_sys::general::{
    __NR_pread64, __NR_preadv, __NR_pwrite64, __NR_pwritev, __NR_read, __NR_readv, __NR_recvfrom,
    __NR_recvmsg, __NR_sendmsg, __NR_sendto, __NR_write, __NR_writev, UIO_MAXIOV,
};

use crate::heap::Zone;
use crate::memory::Memory;

/// The calls whose second and third arguments are a buffer and its length.
pub const PLAIN: [u32; 6] = [__NR_write, __NR_pwrite64, __NR_sendto, __NR_read, __NR_pread64, __NR_recvfrom];
/// Those that take a list of buffers.
pub const VECTORED: [u32; 6] =
    [__NR_writev, __NR_pwritev, __NR_sendmsg, __NR_readv, __NR_preadv, __NR_recvmsg];
/// Those of either kind that fill their buffers.
pub const RECEIVING: [u32; 6] =
    [__NR_read, __NR_pread64, __NR_recvfrom, __NR_readv, __NR_preadv, __NR_recvmsg];

/// Where a call's buffers first leave their block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overrun {
    /// The first byte that is not the program's.
    pub address: u64,
    /// How many bytes the call transfers before it gets there.
    pub fitting: u64,
}

fn word(memory: &mut impl Memory, address: u64) -> u64 {
    let mut bytes = [0; 8];
    memory.read(address, &mut bytes).map_or(0, |()| u64::from_ne_bytes(bytes))
}

/// How many bytes from `start` on the program may use, if that address is the allocator's.
fn room(memory: &mut impl Memory, start: u64) -> Option<u64> {
    let (_, block) = Zone::block_around(start, |address| word(memory, address))?;
    Some(if block.is_freed() || start < block.start { 0 } else { block.end().saturating_sub(start) })
}

impl Overrun {
    /// For a call that is about to be made.
    #[expect(non_upper_case_globals, reason = "the kernel's names")]
    pub fn of(number: u32, &[_, data, len, ..]: &[u64; 6], memory: &mut impl Memory) -> Option<Self> {
        let (vectors, count) = match number {
            __NR_sendmsg | __NR_recvmsg => {
                (word(memory, data.wrapping_add(16)), word(memory, data.wrapping_add(24)))
            }
            _ if VECTORED.contains(&number) => (data, len),
            _ if PLAIN.contains(&number) => {
                return Self::within(data, len, 0, memory);
            }
            _ => return None,
        };
        let mut before = 0_u64;
        (0..count.min(UIO_MAXIOV.into())).find_map(|index| {
            let [start, len] = [0, 8].map(|field| word(memory, vectors.wrapping_add(16 * index + field)));
            let overrun = Self::within(start, len, before, memory);
            before = before.saturating_add(len);
            overrun
        })
    }

    fn within(start: u64, len: u64, before: u64, memory: &mut impl Memory) -> Option<Self> {
        // The kernel refuses a negative length outright.
        let room = room(memory, start).filter(|&room| room < len && len as i64 > 0)?;
        Some(Self { address: start + room, fitting: before.saturating_add(room) })
    }
}
