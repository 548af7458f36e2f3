//! Translates x86-64 code into x86-64 code that records its edges.
//!
//! The [`Translator`] lives in the fuzzer and writes into a code cache that the target maps read-only.
//! Instructions are copied unchanged apart from branches and RIP-relative operands; the target's code, data and
//! return addresses stay as they are. A branch is translated when it is first taken, so only edges that some
//! run has executed have a probe. From time to time [`Translator::lay_out`] emits everything again, hot paths
//! straight.
//!
//! This crate starts no process and reads no file: code comes through [`Code`].

mod asm;
mod branch;
mod cache;
mod compare;
mod fetch;
mod graph;
mod indirect;
mod liveness;
mod lookup;
mod relocate;
mod translator;

pub use cache::Origin;
pub use compare::{Relation, Site, SiteKind};
pub use graph::{Probe, ProbeKind};
pub use translator::Translator;

/// The target's executable memory.
pub trait Code {
    /// What lies at `address`, or `None` if it is not executable.
    fn region(&mut self, address: u64) -> Option<Region>;

    /// Copies code from `address` on, and returns how many bytes there were.
    fn read(&mut self, address: u64, into: &mut [u8]) -> usize;
}

/// What the translator needs to know about a stretch of code.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// Its first address.
    pub start: u64,
    /// Whether its edges are wanted.
    pub covered: bool,
    /// Whether its bytes can change without notice, as generated code's can.
    pub volatile: bool,
    /// Whether it may have been unmapped by the time that an indirect branch or a return leads to it.
    pub removable: bool,
}

/// What a probe does when its edge is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recording {
    /// Adds one to its counter. Every edge within covered code has a probe.
    Count,
    /// Appends its id to the probe log. Edges into and out of covered code, and its system calls, have one too.
    Log,
    /// No edge has a probe. Comparisons in covered code log their operands, as [`ptfuzz_abi::comparisons`] says.
    Comparisons,
}

/// Why a branch cannot be linked.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The target asked for a branch that the translator never emitted.
    #[error("the target named an unknown branch")]
    UnknownBranch,
    /// One run reached more code than fits.
    #[error("the code cache is full")]
    CacheFull,
}
