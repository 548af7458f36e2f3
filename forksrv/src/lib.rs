//! Runs one input in a sandboxed target and returns its outcome and coverage.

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
pub use comparison::{Comparison, Operands};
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
