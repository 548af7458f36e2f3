//! Descriptors, paths, and the input and output that are served without the kernel.

mod calls;
mod channels;
mod descriptors;
mod inherited;
mod input;
mod locks;
mod lookups;
mod paths;
mod pipes;

use arrayvec::ArrayVec;
pub use calls::file_type;
pub use channels::each_watch;
pub use descriptors::{Descriptors, FdSet, HERITAGE_FD, is_hidden, move_out_of_sight};
pub use inherited::Inherited;
pub use input::Input;
use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::{
    __NR_close, __NR_fstat, __NR_newfstatat, __NR_open, __NR_poll, __NR_read, AT_EMPTY_PATH, O_RDONLY,
    POLLIN, UIO_MAXIOV, pollfd, stat,
};
pub use lookups::{Loans, Lookups};

use crate::calls::Call;
use crate::machine::kernel::{Reply, error};
use crate::machine::user;

/// Hands the start and length of each `iovec` to `transfer` until one falls short, and adds up the results.
pub fn each_vector(vectors: u64, count: u64, mut transfer: impl FnMut(u64, u64) -> Reply) -> Reply {
    if count > UIO_MAXIOV.into() {
        return error(EINVAL);
    }
    let mut total = 0_u64;
    for index in 0..count {
        let [base, len] = user::read::<[u64; 2]>(vectors.wrapping_add(16 * index))?;
        let done = transfer(base, len)?;
        total = total.saturating_add(done);
        if done < len {
            break;
        }
    }
    Ok(total)
}

/// Whether reading `fd` would give data, an end or an error at once.
pub fn is_readable(fd: i32) -> bool {
    syscall!(__NR_poll, &mut pollfd { fd, events: POLLIN as i16, revents: 0 }, 1, 0) == Ok(1)
}

fn file_status(fd: i32) -> Option<stat> {
    let mut status = user::zeroed::<stat>();
    syscall!(__NR_fstat, fd, &mut status).is_ok().then_some(status)
}

/// Where the answer goes, if `call` asks for the status of the descriptor in its first argument.
fn status_buffer(call: &Call) -> Option<u64> {
    let [_, b, c, d, ..] = call.args;
    match call.number {
        __NR_fstat => Some(b),
        __NR_newfstatat if d as u32 & AT_EMPTY_PATH != 0 && user::read::<u8>(b) == Ok(0) => Some(c),
        _ => None,
    }
}

/// Hands the start of each line of a file to `visit`. `path` ends in a zero byte.
pub fn each_line(path: &[u8], mut visit: impl FnMut(&[u8])) -> Option<()> {
    let file = syscall!(__NR_open, path, O_RDONLY).ok()?;
    let mut buffer = [0_u8; 4096];
    let mut line = ArrayVec::<u8, 128>::new();
    while let Ok(len @ 1..) = syscall!(__NR_read, file, &mut buffer, 4096) {
        for &byte in &buffer[..len as usize] {
            if byte == b'\n' {
                visit(&line.take());
            } else {
                let _ = line.try_push(byte);
            }
        }
    }
    syscall!(__NR_close, file).ok().map(drop)
}
