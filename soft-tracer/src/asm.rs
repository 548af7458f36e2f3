//! The few instructions that the translator adds, encoded by hand because it emits millions of them.

use std::mem::offset_of;

use ptfuzz_abi::context::{Context, Scratch};
use ptfuzz_abi::layout::{Area, SCRATCH};

use crate::cache::Writer;

/// A general register's number in an instruction.
pub type Reg = usize;

/// A variable in the target.
#[derive(Clone, Copy)]
pub enum Cell {
    /// So many bytes into an area near the code cache.
    Near(Area, usize),
    /// At this offset from GS.
    Gs(usize),
    /// An element of the array at this offset from GS, by an index register and the logarithm of its size.
    Element(u32, Reg, u8),
}

impl Cell {
    pub const TARGET: Self = Self::Near(SCRATCH, offset_of!(Scratch, target));
    pub const TARGET_HIGH: Self = Self::Near(SCRATCH, offset_of!(Scratch, target) + 4);
    pub const SITE: Self = Self::Near(SCRATCH, offset_of!(Scratch, site));
    pub const EXIT: Self = Self::Near(SCRATCH, offset_of!(Scratch, exit));
    pub const LOGGED: Self = Self::Gs(offset_of!(Context, logged));
    pub const SYSCALL_ENTRY: Self = Self::Gs(offset_of!(Context, syscall_entry));
    pub const LINK_ENTRY: Self = Self::Gs(offset_of!(Context, link_entry));

    pub const fn operand(index: usize) -> Self {
        Self::Near(SCRATCH, offset_of!(Scratch, operands) + 8 * index)
    }

    const fn spill(reg: Reg) -> Self {
        Self::Near(SCRATCH, offset_of!(Scratch, spill) + 8 * reg)
    }
}

/// The condition code of `jne`. Flipping the lowest bit of a code inverts it.
pub const NOT_EQUAL: u8 = 5;

const GS_PREFIX: u8 = 0x65;

/// The operand size of an instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Dword,
    Qword,
}

/// The place of a branch's 32-bit displacement, to be filled in or changed later.
#[derive(Clone, Copy, Debug)]
pub struct Patch(pub u64);

impl Writer<'_> {
    fn rex(&mut self, width: Width, reg: Reg, base: Reg) {
        let bits = u8::from(width == Width::Qword) << 3 | ((reg >> 3) << 2 | base >> 3) as u8;
        if bits != 0 {
            self.bytes(&[0x40 | bits]);
        }
    }

    fn dword(&mut self, value: u32) {
        self.bytes(&value.to_le_bytes());
    }

    /// `opcode reg, cell`, and then `immediate`.
    fn cell_operand(&mut self, width: Width, opcode: u8, reg: Reg, cell: Cell, immediate: &[u8]) {
        let (sib, displacement) = match cell {
            Cell::Near(area, offset) => (None, area.near(self.base()) + offset as u64),
            Cell::Gs(offset) => (Some(0x25), offset as u64),
            Cell::Element(offset, index, scale) => (Some(scale << 6 | (index as u8) << 3 | 5), offset.into()),
        };
        if sib.is_some() {
            self.bytes(&[GS_PREFIX]);
        }
        self.rex(width, reg, 0);
        let reg = (reg as u8 & 7) << 3;
        if let Some(sib) = sib {
            self.bytes(&[opcode, reg | 4, sib]);
            self.dword(displacement as u32);
        } else {
            self.bytes(&[opcode, reg | 5]);
            self.displacement(displacement - immediate.len() as u64);
        }
        self.bytes(immediate);
    }

    pub fn load_cell(&mut self, width: Width, reg: Reg, cell: Cell) {
        self.cell_operand(width, 0x8b, reg, cell, &[]);
    }

    pub fn store_cell(&mut self, width: Width, cell: Cell, reg: Reg) {
        self.cell_operand(width, 0x89, reg, cell, &[]);
    }

    pub fn spill(&mut self, reg: Reg) {
        self.store_cell(Width::Qword, Cell::spill(reg), reg);
    }

    pub fn reload(&mut self, reg: Reg) {
        self.load_cell(Width::Qword, reg, Cell::spill(reg));
    }

    pub fn set_cell(&mut self, cell: Cell, value: u32) {
        self.cell_operand(Width::Dword, 0xc7, 0, cell, &value.to_le_bytes());
    }

    pub fn compare_cell(&mut self, cell: Cell, value: u32) {
        self.cell_operand(Width::Dword, 0x81, 7, cell, &value.to_le_bytes());
    }

    pub fn increment_cell(&mut self, cell: Cell) {
        self.cell_operand(Width::Dword, 0xff, 0, cell, &[]);
    }

    pub fn add_cell(&mut self, reg: Reg, cell: Cell) {
        self.cell_operand(Width::Dword, 0x03, reg, cell, &[]);
    }

    pub fn jump_through(&mut self, cell: Cell) {
        self.cell_operand(Width::Dword, 0xff, 4, cell, &[]);
    }

    /// Loads a constant and leaves the flags alone.
    pub fn load_constant(&mut self, reg: Reg, value: u64) {
        let (width, len) = if value >> 32 == 0 { (Width::Dword, 4) } else { (Width::Qword, 8) };
        self.rex(width, 0, reg);
        self.bytes(&[0xb8 | reg as u8 & 7]);
        self.bytes(&value.to_le_bytes()[..len]);
    }

    /// `opcode reg, [base + displacement]`
    fn based_operand(&mut self, width: Width, opcode: u8, reg: Reg, base: Reg, displacement: i32) {
        let short = i8::try_from(displacement);
        self.rex(width, reg, base);
        let mode = if short.is_ok() { 0x40 } else { 0x80 };
        self.bytes(&[opcode, mode | (reg as u8 & 7) << 3 | base as u8 & 7]);
        if base & 7 == 4 {
            self.bytes(&[0x24]);
        }
        match short {
            Ok(byte) => self.bytes(&[byte as u8]),
            Err(_) => self.dword(displacement as u32),
        }
    }

    pub fn load(&mut self, reg: Reg, base: Reg) {
        self.based_operand(Width::Qword, 0x8b, reg, base, 0);
    }

    pub fn store(&mut self, base: Reg, displacement: i32, reg: Reg) {
        self.based_operand(Width::Qword, 0x89, reg, base, displacement);
    }

    /// Adds a constant and leaves the flags alone.
    pub fn advance(&mut self, width: Width, reg: Reg, amount: i32) {
        self.based_operand(width, 0x8d, reg, reg, amount);
    }

    /// Compares one byte or four at `[base + displacement]` with `expected`.
    pub fn compare_memory(&mut self, base: Reg, displacement: i32, expected: &[u8]) {
        self.based_operand(
            Width::Dword,
            if expected.len() == 1 { 0x80 } else { 0x81 },
            7,
            base,
            displacement,
        );
        self.bytes(expected);
    }

    /// Compares `reg` with the qword at `address`, which lies in the cache.
    pub fn compare_at(&mut self, reg: Reg, address: u64) {
        self.rex(Width::Qword, reg, 0);
        self.bytes(&[0x3b, (reg as u8 & 7) << 3 | 5]);
        self.displacement(address);
    }

    /// Pushes the qword at `address`, which lies in the cache.
    pub fn push_from(&mut self, address: u64) {
        self.bytes(&[0xff, 0x35]);
        self.displacement(address);
    }

    /// Loads `address`, which lies in the cache.
    pub fn load_address(&mut self, reg: Reg, address: u64) -> Patch {
        self.rex(Width::Qword, reg, 0);
        self.bytes(&[0x8d, (reg as u8 & 7) << 3 | 5]);
        self.displacement(address)
    }

    /// `movzx reg, low 16 bits of source`, for the first eight registers.
    pub fn low_word(&mut self, reg: Reg, source: Reg) {
        self.bytes(&[0x0f, 0xb7, 0xc0 | (reg << 3 | source) as u8]);
    }

    /// `lahf; seto al`: the status flags go to AX.
    pub fn save_flags(&mut self) {
        self.bytes(&[0x9f, 0x0f, 0x90, 0xc0]);
    }

    /// `add al, 127; sahf`: the status flags come back from AX.
    pub fn restore_flags(&mut self) {
        self.bytes(&[0x04, 0x7f, 0x9e]);
    }

    fn displacement(&mut self, to: u64) -> Patch {
        let at = self.here();
        self.dword(to.wrapping_sub(at + 4) as u32);
        Patch(at)
    }

    pub fn jump(&mut self, to: u64) -> Patch {
        self.bytes(&[0xe9]);
        self.displacement(to)
    }

    pub fn jump_if(&mut self, condition: u8, to: u64) -> Patch {
        self.bytes(&[0x0f, 0x80 | condition]);
        self.displacement(to)
    }

    pub fn call(&mut self, to: u64) -> Patch {
        self.bytes(&[0xe8]);
        self.displacement(to)
    }

    pub fn ret(&mut self) {
        self.bytes(&[0xc3]);
    }
}
