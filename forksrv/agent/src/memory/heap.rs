//! The part of the heap that runs add with `brk`.
//!
//! Nearly every run grows the heap, and a new page costs a fault, which is thirty times the cost of clearing
//! an old one. So the pages stay, cleared and out of reach, until a run asks for them again.

use core::ops::Range;

use linux_raw_sys::general::{
    __NR_mmap, __NR_munmap, MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE,
};

use super::tracker::protect;
use crate::machine::user;

/// A run that wants more is rare, and may not touch it all.
const MAX_LEN: u64 = 16 << 20;

/// Three addresses in rising order. All are zero while nothing is kept.
pub struct KeptHeap {
    start: u64,
    /// The end of what the current run has asked for.
    lent: u64,
    end: u64,
}

/// Maps new heap, as the kernel's `brk` would.
pub fn map(range: Range<u64>) -> bool {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    syscall!(__NR_mmap, range.start, range.end - range.start, PROT_READ | PROT_WRITE, flags, -1, 0).is_ok()
}

impl KeptHeap {
    pub const NONE: Self = Self { start: 0, lent: 0, end: 0 };

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        range.start < self.end && self.start < range.end
    }

    /// Moves the end of the heap from `old` to `new`, if that stays within what can be kept. `floor` is where
    /// the snapshot's heap ends.
    pub fn resize(&mut self, floor: u64, old: u64, new: u64) -> bool {
        if self.end == 0 && old == floor {
            *self = Self { start: floor, lent: floor, end: floor };
        }
        if old != self.lent || !(self.start..=self.start + MAX_LEN).contains(&new) {
            return false;
        }
        if new < old {
            return self.take_back(new);
        }
        if new > self.end {
            if !map(self.end..new) {
                return false;
            }
            self.end = new;
        }
        let is_open = protect(old..new, PROT_READ | PROT_WRITE);
        self.lent = if is_open { new } else { old };
        is_open
    }

    fn take_back(&mut self, from: u64) -> bool {
        let is_closed =
            user::clear(from, (self.lent - from) as usize).is_ok() && protect(from..self.lent, PROT_NONE);
        self.lent = if is_closed { from } else { self.lent };
        is_closed
    }

    /// After a run.
    pub fn restore(&mut self) -> bool {
        self.lent == self.start || self.take_back(self.start)
    }

    /// Keeps nothing any more, and gives the part that the run has, which is then a mapping like any other.
    pub fn give_up(&mut self) -> Range<u64> {
        let Self { start, lent, end } = core::mem::replace(self, Self::NONE);
        if lent < end {
            let _ = syscall!(__NR_munmap, lent, end - lent);
        }
        start..lent
    }
}
