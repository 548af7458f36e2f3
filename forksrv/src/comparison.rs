//! What a run has compared.

use bytes::Bytes;
use collafl_tables::Location;
use soft_tracer::Relation;

/// One execution of an instruction or a call that compares.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Comparison {
    /// The module and offset of the instruction. That of a branch is a little further on.
    pub location: Location,
    /// How many times the run has logged it before.
    pub nth: u32,
    /// What it compared.
    pub operands: Operands,
}

/// The two sides of a comparison. Integers are `width` bytes wide, and zero above.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Operands {
    /// `right` is `constant` if it is part of the instruction.
    Integers { left: u64, right: u64, width: u8, relation: Relation, constant: bool },
    /// Whether `value` lies in `first..=last`, which may wrap around. A switch has a jump table for those values.
    Range { value: u64, first: u64, last: u64, width: u8, is_switch: bool },
    /// Up to 64 bytes behind each of two pointers, whatever the callee does with them. `length` is the next
    /// argument, and so is arbitrary for a function such as `strcmp`.
    Memory { left: Bytes, right: Bytes, length: u64 },
}
