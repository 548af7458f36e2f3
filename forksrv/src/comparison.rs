//! What a run has compared.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, Range};
use std::rc::Rc;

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
    Memory { left: Excerpt, right: Excerpt, length: u64 },
}

/// Some bytes of a run's log. A log has thousands, which share one copy of it.
#[derive(Clone)]
pub struct Excerpt {
    log: Rc<Vec<u8>>,
    range: Range<u32>,
}

impl Excerpt {
    pub(crate) fn new(log: &Rc<Vec<u8>>, range: Range<usize>) -> Self {
        Self { log: Rc::clone(log), range: range.start as u32..range.end as u32 }
    }
}

impl From<Vec<u8>> for Excerpt {
    fn from(bytes: Vec<u8>) -> Self {
        let whole = 0..bytes.len();
        Self::new(&Rc::new(bytes), whole)
    }
}

impl Deref for Excerpt {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.log[self.range.start as usize..self.range.end as usize]
    }
}

impl PartialEq for Excerpt {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Excerpt {}

impl Hash for Excerpt {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (**self).hash(hasher);
    }
}

impl fmt::Debug for Excerpt {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "b\"{}\"", self.escape_ascii())
    }
}
