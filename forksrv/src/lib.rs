//! Runs one input in a sandboxed target and returns its outcome and coverage.
//!
//! This crate owns every process of the target, and knows nothing of corpora or mutation.
//!
//! | Module | Its job |
//! |---|---|
//! | `executor` | The [`Executor`]: holds a target at its snapshot point, and has the agent inside run inputs |
//! | `coverage` | Turns a run's counters or packets into [`Hit`]s |
//! | [`pt`], [`self_check`] | Captures Intel PT, and proves that a tracer works on this machine |
//! | `native` | [`Native`] runs of the untouched binary, which confirm and explain a crash |
//! | `sandbox` | Starts a target where it cannot hurt the host, for both kinds of run |
//! | `journal` | Undoes what a run did to files |
//!
//! All that comes from a target is hostile data. [`printable()`] makes it safe to show.

mod assembly;
mod comparison;
mod config;
mod coverage;
mod error;
mod executor;
mod journal;
mod listen;
mod native;
mod outcome;
mod output;
mod printable;
mod procfs;
mod program;
pub mod pt;
mod root;
mod sandbox;
pub mod self_check;

pub use assembly::assembly;
pub use comparison::{Comparison, Excerpt, Operands};
pub use config::{
    Config, LEAST_ADDRESS_SPACE, LEAST_DESCRIPTORS, MAX_INPUT_LEN, Output, Reset, Target, Tracer,
};
pub use coverage::TraceStats;
pub use error::Error;
pub use executor::{Comparer, Executor, Observing, Place, Restores};
pub use journal::Journal;
pub use listen::{Activation, Listen};
pub use native::{
    Access, AccessKind, Bug, Cause, Conditions, Confirmation, Crash, FaultPlace, HeapBlock, HeapError,
    Native, NativeRun, StackFrame,
};
pub use outcome::{Hit, Outcome};
pub use printable::{printable, printable_path, printable_tail};
pub use procfs::ProcessStatus;
pub use program::{Program, Unfit};
pub use ptfuzz_abi::buckets::BUCKETS;
pub use ptfuzz_abi::conversation;
pub use root::Root;
use sandbox::ProcessMemory;
pub use sandbox::guard::{GuardedEnd, Unguardable};
pub use sandbox::{Instance, Launch, Sandbox, SandboxKind};
pub use soft_tracer::Relation;
