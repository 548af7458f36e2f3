//! Threads, which the agent runs one at a time, and processes, which are the kernel's.

mod cloning;
mod exec;
mod futex;
mod ids;
mod leftovers;
mod processes;
mod threads;
mod transfers;
mod waiting;

pub use cloning::clone_process;
pub use exec::Heritage;
pub use ids::{Ids, WORKER_ID, has_ended};
pub use leftovers::end_leftovers;
pub use threads::{Threads, Wait};
