//! Everything that needs `unsafe`: the doors to the kernel, the processor and the target's memory.

#[macro_use]
pub mod kernel;

pub mod cpu;
pub mod entry;
pub mod fixed;
pub mod user;
