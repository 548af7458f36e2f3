//! What the fuzzer, the in-target agent and translated code agree on.
#![no_std]

pub mod buckets;
pub mod buffers;
pub mod comparisons;
pub mod context;
pub mod conversation;
pub mod crash;
pub mod daemon;
pub mod heap;
pub mod identity;
pub mod layout;
pub mod mailbox;
pub mod memory;
pub mod obstacle;
pub mod steady;
