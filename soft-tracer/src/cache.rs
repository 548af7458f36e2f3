//! The memory that translated code lives in, and the way back from it to original addresses.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use memmap2::MmapMut;

use crate::asm::Patch;

/// No single step of translation emits more than this into any section.
const HEADROOM: usize = 1 << 16;

/// As the high half of an address, it makes one that no code can have.
const NO_ADDRESS: u32 = 0x8bad_c0de;

/// Appends to one section of the cache.
pub struct Writer<'a> {
    memory: &'a mut [u8],
    base: u64,
    cursor: &'a mut usize,
}

impl Writer<'_> {
    /// The target's address of the next byte.
    pub fn here(&self) -> u64 {
        self.base + *self.cursor as u64
    }

    /// Where the target has mapped the cache.
    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.memory[*self.cursor..][..bytes.len()].copy_from_slice(bytes);
        *self.cursor += bytes.len();
    }
}

/// The original state at a translated instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The original instruction that is about to run.
    pub address: u64,
    /// A bit for each register whose value is in its spill slot.
    pub spilled: u16,
}

/// An [`Origin`] and its offset in the cache. There is one for every instruction, so it is kept small.
#[derive(Clone, Copy)]
#[repr(C, packed(2))]
struct Mark {
    offset: u32,
    address: u64,
    spilled: u16,
}

/// Three sections, so that stubs that run once and constants do not dilute the code that runs always.
pub struct Cache {
    memory: MmapMut,
    base: u64,
    /// The unused part of each.
    code: Range<usize>,
    stubs: Range<usize>,
    constants: Range<usize>,
    /// By rising offset.
    marks: Vec<Mark>,
    /// Each original address that a dispatch compares with, and the offset of its high half.
    expected: Vec<(u64, usize)>,
}

impl Cache {
    /// `base` is where the target maps `memory`.
    pub fn new(memory: MmapMut, base: u64) -> Self {
        let mut cache = Self {
            memory,
            base,
            code: 0..0,
            stubs: 0..0,
            constants: 0..0,
            marks: Vec::new(),
            expected: Vec::new(),
        };
        cache.clear();
        cache
    }

    pub fn clear(&mut self) {
        let sixteenth = self.memory.len() / 16;
        self.code = 0..11 * sixteenth;
        self.stubs = 11 * sixteenth..15 * sixteenth;
        self.constants = 15 * sixteenth..16 * sixteenth;
        self.marks.clear();
        self.expected.clear();
    }

    pub fn is_full(&self) -> bool {
        [&self.code, &self.stubs, &self.constants].iter().any(|free| free.len() < HEADROOM)
    }

    pub fn is_half_full(&self) -> bool {
        self.code.start > self.code.len()
    }

    pub fn code(&mut self) -> Writer<'_> {
        Writer { memory: &mut self.memory, base: self.base, cursor: &mut self.code.start }
    }

    pub fn stubs(&mut self) -> Writer<'_> {
        Writer { memory: &mut self.memory, base: self.base, cursor: &mut self.stubs.start }
    }

    /// The address of the next byte of code.
    pub fn here(&self) -> u64 {
        self.base + self.code.start as u64
    }

    /// The address of a new qword that holds `value`.
    pub fn constant(&mut self, value: u64) -> u64 {
        let mut pool =
            Writer { memory: &mut self.memory, base: self.base, cursor: &mut self.constants.start };
        let address = pool.here();
        pool.bytes(&value.to_le_bytes());
        address
    }

    /// Points a branch at `to`. Instruction borders stay, so a process that is suspended nearby is safe. If one can
    /// reach the branch, the code at `to` must be whole.
    pub fn patch(&mut self, Patch(at): Patch, to: u64) {
        fence(Ordering::Release);
        let displacement = to.wrapping_sub(at + 4) as u32;
        self.memory[(at - self.base) as usize..][..4].copy_from_slice(&displacement.to_le_bytes());
    }

    /// Records that a dispatch compares with `address`, whose high half ends at `end` in the cache.
    pub fn note_expected(&mut self, address: u64, end: u64) {
        self.expected.push((address, (end - self.base) as usize - size_of_val(&NO_ADDRESS)));
    }

    /// Makes every such comparison with an address in `range` fail from now on.
    pub fn shut_out(&mut self, range: &Range<u64>) {
        for (_, offset) in self.expected.extract_if(.., |(address, _)| range.contains(address)) {
            self.memory[offset..][..4].copy_from_slice(&NO_ADDRESS.to_le_bytes());
        }
    }

    /// Records that the next byte of code stands for the original instruction at `address`.
    pub fn mark(&mut self, address: u64, spilled: u16) {
        self.marks.push(Mark { offset: self.code.start as u32, address, spilled });
    }

    pub fn origin(&self, address: u64) -> Option<Origin> {
        let wanted = u32::try_from(address.wrapping_sub(self.base)).ok()?;
        let after = self.marks.partition_point(|mark| mark.offset <= wanted);
        let &Mark { offset, address, spilled } = self.marks[..after].last()?;
        (offset == wanted).then_some(Origin { address, spilled })
    }
}
