//! Threads, which the agent runs one at a time, and processes, which are the kernel's.

mod exec;
mod futex;
mod processes;
mod threads;
mod waiting;

pub use exec::Heritage;
pub use processes::Ids;
pub use threads::{Threads, Wait};
