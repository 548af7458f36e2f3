//! What the fuzzer, the in-target agent and translated code agree on.
#![no_std]

pub mod identity;
pub mod memory;
pub mod steady;
