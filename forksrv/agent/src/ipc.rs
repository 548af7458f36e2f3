//! System V's and POSIX's queues, semaphores and segments. They belong to the sandbox and outlive any worker, so
//! a run that changes one costs a new start.

use linux_raw_sys::general::*;

use crate::calls::Call;
use crate::machine::user;

const IPC_PRIVATE: u32 = 0;
const IPC_CREAT: u32 = 0o1000;
const IPC_STAT: u32 = 2;
const SHM_RDONLY: u32 = 0o10000;
const SEM_UNDO: u32 = 0x1000;
/// `semctl`'s commands from `GETPID` to `GETZCNT`.
const SEM_QUERIES: core::ops::RangeInclusive<u32> = 11..=15;
/// The kernel's default limit on the operations in one call.
const SEMOPM: u32 = 500;

pub fn is_changed_by(call: &Call) -> bool {
    let [a, b, c, ..] = call.args.map(|arg| arg as u32);
    match call.number {
        __NR_shmget | __NR_semget => a == IPC_PRIVATE || c & IPC_CREAT != 0,
        __NR_msgget => a == IPC_PRIVATE || b & IPC_CREAT != 0,
        __NR_shmctl | __NR_msgctl => b != IPC_STAT,
        __NR_semctl => c != IPC_STAT && !SEM_QUERIES.contains(&c),
        __NR_shmat => c & SHM_RDONLY == 0,
        __NR_semop | __NR_semtimedop => !is_undone_at_exit(call.args[1], c),
        __NR_mq_open => b & O_CREAT != 0,
        __NR_msgsnd | __NR_msgrcv | __NR_mq_unlink | __NR_mq_timedsend | __NR_mq_timedreceive => true,
        _ => false,
    }
}

/// Each `sembuf` is three 16-bit numbers, of which the flags are the last.
fn is_undone_at_exit(operations: u64, count: u32) -> bool {
    let flags = |index: u32| user::read::<u32>(operations.wrapping_add(6 * u64::from(index) + 2));
    (0..count.min(SEMOPM)).all(|index| flags(index).is_ok_and(|word| word >> 16 & SEM_UNDO != 0))
}
