//! Descriptors, paths, and the input and output that are served without the kernel.

mod calls;
mod descriptors;
mod inherited;
mod input;

pub use descriptors::{Descriptors, FdSet, HERITAGE_FD, is_hidden};
pub use inherited::Inherited;
pub use input::Input;
use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::UIO_MAXIOV;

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
