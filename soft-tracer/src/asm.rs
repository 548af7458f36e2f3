//! The few instructions that the translator adds, encoded by hand because it emits millions of them.

use std::mem::offset_of;

use ptfuzz_abi::context::Context;

use crate::cache::Writer;

/// A general register's number in an instruction.
pub type Reg = usize;

/// Offsets from GS.
pub mod gs {
    use super::{Context, Reg, offset_of};

    pub const TARGET: u32 = offset_of!(Context, target) as u32;
    pub const SITE: u32 = offset_of!(Context, site) as u32;
    pub const EXIT: u32 = offset_of!(Context, exit) as u32;
    pub const LOGGED: u32 = offset_of!(Context, logged) as u32;
    pub const SYSCALL_ENTRY: u32 = offset_of!(Context, syscall_entry) as u32;
    pub const LINK_ENTRY: u32 = offset_of!(Context, link_entry) as u32;

    pub const fn spill(reg: Reg) -> u32 {
        (offset_of!(Context, spill) + 8 * reg) as u32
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

    /// `opcode reg, gs:[offset]`, or with an index, `gs:[offset + index << scale]`.
    fn gs_operand(&mut self, width: Width, opcode: u8, reg: Reg, offset: u32, index: Option<(Reg, u8)>) {
        self.bytes(&[GS_PREFIX]);
        self.rex(width, reg, 0);
        let sib = index.map_or(0x25, |(index, scale)| scale << 6 | (index as u8) << 3 | 5);
        self.bytes(&[opcode, (reg as u8 & 7) << 3 | 4, sib]);
        self.dword(offset);
    }

    pub fn load_gs(&mut self, width: Width, reg: Reg, offset: u32) {
        self.gs_operand(width, 0x8b, reg, offset, None);
    }

    pub fn store_gs(&mut self, width: Width, offset: u32, reg: Reg) {
        self.gs_operand(width, 0x89, reg, offset, None);
    }

    pub fn spill(&mut self, reg: Reg) {
        self.store_gs(Width::Qword, gs::spill(reg), reg);
    }

    pub fn reload(&mut self, reg: Reg) {
        self.load_gs(Width::Qword, reg, gs::spill(reg));
    }

    pub fn set_gs(&mut self, offset: u32, value: u32) {
        self.gs_operand(Width::Dword, 0xc7, 0, offset, None);
        self.dword(value);
    }

    /// Stores `value` in element `index` of the array of dwords at `offset`.
    pub fn set_gs_element(&mut self, offset: u32, index: Reg, value: u32) {
        self.gs_operand(Width::Dword, 0xc7, 0, offset, Some((index, 2)));
        self.dword(value);
    }

    /// Loads element `index` of the array of qwords at `offset`.
    pub fn load_gs_element(&mut self, reg: Reg, offset: u32, index: Reg) {
        self.gs_operand(Width::Qword, 0x8b, reg, offset, Some((index, 3)));
    }

    pub fn compare_gs(&mut self, offset: u32, value: u32) {
        self.gs_operand(Width::Dword, 0x81, 7, offset, None);
        self.dword(value);
    }

    pub fn increment_gs(&mut self, offset: u32) {
        self.gs_operand(Width::Dword, 0xff, 0, offset, None);
    }

    pub fn add_gs(&mut self, reg: Reg, offset: u32) {
        self.gs_operand(Width::Dword, 0x03, reg, offset, None);
    }

    pub fn jump_gs(&mut self, offset: u32) {
        self.gs_operand(Width::Dword, 0xff, 4, offset, None);
    }

    /// Jumps through element `index` of the array of qwords at `offset`.
    pub fn jump_gs_element(&mut self, offset: u32, index: Reg) {
        self.gs_operand(Width::Dword, 0xff, 4, offset, Some((index, 3)));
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
