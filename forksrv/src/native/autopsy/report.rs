//! What is known of a crash once its process has gone.

use std::fmt;
use std::path::PathBuf;

/// The circumstances of a crash in a native run.
#[derive(Clone, Debug, Default)]
pub struct Crash {
    /// What kind of bug it is, where more is known than the signal.
    pub cause: Option<Cause>,
    /// The access that failed.
    pub access: Option<Access>,
    /// The instruction that made it, or that raised the signal, as text and bytes.
    pub instruction: Option<String>,
    /// Innermost first, and cut off at some depth.
    pub stack: Vec<StackFrame>,
    /// For a smashed stack, where the return address was overwritten.
    pub overwritten_at: Vec<StackFrame>,
    /// For a heap error, the block that it concerns.
    pub block: Option<HeapBlock>,
    /// Whether `malloc` or `free` was running, so that an earlier heap error is the likely reason.
    pub(crate) is_in_allocator: bool,
}

/// An instruction in a file: the one that was running, or a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StackFrame {
    /// The file's path as the target sees it.
    pub module: PathBuf,
    /// Distance from the module's lowest mapped page.
    pub offset: u32,
}

/// An attempt to reach memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Access {
    pub kind: AccessKind,
    pub address: u64,
}

/// What an access was for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum AccessKind {
    Read,
    Write,
    Execute,
}

/// A kind of bug.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The stack has run out, as it does in a runaway recursion.
    StackExhausted,
    /// A return address or a stack canary has been overwritten.
    StackSmashed,
    /// A call or a jump went to where no code is.
    WildJump,
    /// The guarded allocator has stopped the program.
    Heap(HeapError),
}

/// What the guarded allocator finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum HeapError {
    Overflow(AccessKind),
    Underflow(AccessKind),
    UseAfterFree(AccessKind),
    DoubleFree,
    InvalidFree,
}

/// The block of a heap error.
#[derive(Clone, Debug)]
pub struct HeapBlock {
    /// In bytes.
    pub size: u64,
    /// Where the bad address lies, from the block's start.
    pub offset: i64,
    /// The stack of the call that made it.
    pub allocated_at: Vec<StackFrame>,
    /// The stack of the call that freed it before the error, if one did.
    pub freed_at: Vec<StackFrame>,
}

impl fmt::Display for AccessKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Execute => "execute",
        })
    }
}

impl Cause {
    /// Its name without the kind of access.
    pub fn name(self) -> &'static str {
        match self {
            Self::StackExhausted => "stack exhaustion",
            Self::StackSmashed => "smashed stack",
            Self::WildJump => "wild jump",
            Self::Heap(HeapError::Overflow(_)) => "heap overflow",
            Self::Heap(HeapError::Underflow(_)) => "heap underflow",
            Self::Heap(HeapError::UseAfterFree(_)) => "use after free",
            Self::Heap(HeapError::DoubleFree) => "double free",
            Self::Heap(HeapError::InvalidFree) => "invalid free",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        use HeapError::{Overflow, Underflow, UseAfterFree};
        match self {
            Self::Heap(Overflow(access) | Underflow(access) | UseAfterFree(access)) => {
                write!(formatter, "{} ({access})", self.name())
            }
            _ => formatter.write_str(self.name()),
        }
    }
}
