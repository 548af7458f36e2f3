//! The guarded allocator: a `malloc` under which an overflow, a use after free or a bad `free` stops the program.
//!
//! It only detects. The native runner reads its tables from outside, and names the error and its sites.
//! It takes no lock, so threads, forks and signal handlers cannot leave one held.
#![no_std]
// A static program cannot lend it `memcpy` or `memset`.
#![no_builtins]

mod blocks;
#[cfg(feature = "image")]
mod exports;
mod machine;

pub use blocks::{allocate, check_all, reallocate, release, size_of_block};
