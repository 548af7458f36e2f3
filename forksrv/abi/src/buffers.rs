//! System calls that are handed more of a guarded block than there is. The kernel never faults on one: it gives
//! a short count or `EFAULT`, so the agent and the native runner look for themselves.

use linux_raw_sys::general::*;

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

/// For each of the first four arguments, the calls that take a path there.
#[rustfmt::skip]
pub const WITH_PATH: [&[u32]; 4] = [
    &[
        __NR_open, __NR_creat, __NR_stat, __NR_lstat, __NR_statfs, __NR_access, __NR_readlink, __NR_execve,
        __NR_chdir, __NR_mkdir, __NR_rmdir, __NR_mknod, __NR_unlink, __NR_truncate, __NR_chmod, __NR_chown,
        __NR_lchown, __NR_utime, __NR_utimes, __NR_rename, __NR_link, __NR_symlink, __NR_symlinkat,
    ],
    &[
        __NR_openat, __NR_openat2, __NR_newfstatat, __NR_statx, __NR_faccessat, __NR_faccessat2, __NR_readlinkat,
        __NR_execveat, __NR_mkdirat, __NR_mknodat, __NR_unlinkat, __NR_fchmodat, __NR_fchownat, __NR_utimensat,
        __NR_rename, __NR_link, __NR_symlink, __NR_renameat, __NR_renameat2, __NR_linkat,
    ],
    &[__NR_symlinkat],
    &[__NR_renameat, __NR_renameat2, __NR_linkat],
];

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
    pub fn of(number: u32, args: &[u64; 6], memory: &mut impl Memory) -> Option<Self> {
        let [_, data, len, ..] = *args;
        let (vectors, count) = match number {
            __NR_sendmsg | __NR_recvmsg => {
                (word(memory, data.wrapping_add(16)), word(memory, data.wrapping_add(24)))
            }
            _ if VECTORED.contains(&number) => (data, len),
            _ if PLAIN.contains(&number) => {
                return Self::within(data, len, 0, memory);
            }
            _ => {
                let mut paths = WITH_PATH.iter().zip(args).filter(|(calls, _)| calls.contains(&number));
                return paths.find_map(|(_, &start)| Self::of_path(start, memory));
            }
        };
        let mut before = 0_u64;
        (0..count.min(UIO_MAXIOV.into())).find_map(|index| {
            let [start, len] = [0, 8].map(|field| word(memory, vectors.wrapping_add(16 * index + field)));
            let overrun = Self::within(start, len, before, memory);
            before = before.saturating_add(len);
            overrun
        })
    }

    /// A path must end within its block. The kernel stops reading a longer one at `PATH_MAX`.
    fn of_path(start: u64, memory: &mut impl Memory) -> Option<Self> {
        let overrun = Self::within(start, PATH_MAX.into(), 0, memory)?;
        let mut path = [0; PATH_MAX as usize];
        let path = &mut path[..overrun.fitting as usize];
        (path.is_empty() || memory.read(start, path).is_ok() && !path.contains(&0)).then_some(overrun)
    }

    fn within(start: u64, len: u64, before: u64, memory: &mut impl Memory) -> Option<Self> {
        // The kernel refuses a negative length outright.
        let room = room(memory, start).filter(|&room| room < len && len as i64 > 0)?;
        Some(Self { address: start + room, fitting: before.saturating_add(room) })
    }
}
