//! Logging what instructions and calls compare, under [`Recording::Comparisons`](crate::Recording).
//!
//! In front of each such *site* stands code that, while the site's allowance lasts, puts its operands into the
//! scratch area and jumps to one of the shared [`routines`]. No register or flag changes.

mod recognise;
mod routines;

use std::ops::Range;

use hashbrown::HashMap;
use iced_x86::{Code as Opcode, EncodingKind, Instruction, MemoryOperand, Register};
use ptfuzz_abi::comparisons::{ALLOWANCES, MAX_SITES};
use ptfuzz_abi::context::reg::RCX;
use ptfuzz_abi::layout::COUNTERS;

use self::recognise::{Recogniser, Source};
pub use self::routines::Routines;
use crate::Code;
use crate::asm::{Cell, Width};
use crate::relocate::with_base;
use crate::translator::Translator;

/// What the program asks about two integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Relation {
    /// Whether they are equal.
    Equal,
    /// Which is greater.
    Order,
    /// Whether they have a bit in common.
    Mask,
}

/// What a site compares. A `width` is in bytes, and logged integers have arbitrary bits above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum SiteKind {
    /// Two integers. The second is `constant` if it is part of the instruction.
    Integers { width: u8, relation: Relation, constant: bool },
    /// A value less `first` with the greatest that this may be. That of a switch indexes a jump table.
    Range { width: u8, first: u64, is_switch: bool },
    /// The bytes behind two pointers, or in two vectors.
    Memory,
}

/// An instruction whose operands are logged.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    /// Its original address.
    pub address: u64,
    /// What it compares.
    pub kind: SiteKind,
}

#[derive(Default)]
pub struct Sites {
    pub all: Vec<Site>,
    numbers: HashMap<u64, u32>,
    recogniser: Recogniser,
    pub routines: Routines,
}

impl Sites {
    /// Code in `range` gets new sites from now on.
    pub fn forget(&mut self, range: &Range<u64>) {
        self.numbers.retain(|address, _| !range.contains(address));
        self.recogniser.forget(range);
    }

    fn number(&mut self, site: Site) -> Option<u32> {
        if !self.numbers.contains_key(&site.address) && self.all.len() < MAX_SITES {
            self.numbers.insert(site.address, self.all.len() as u32);
            self.all.push(site);
        }
        self.numbers.get(&site.address).copied()
    }
}

/// `jrcxz` over a short jump, which itself skips the long jump that follows.
const LONG_JUMP_IF_RCX_IS_ZERO: [u8; 4] = [0xe3, 2, 0xeb, 5];

impl Translator {
    /// Emits the logging for `instruction`, if it compares anything in covered code.
    pub(crate) fn log_operands(&mut self, code: &mut dyn Code, instruction: &Instruction) {
        let address = instruction.ip();
        if !code.region(address).is_some_and(|region| region.covered) {
            return;
        }
        let Some((kind, sources)) = self.sites.recogniser.recognise(code, instruction) else { return };
        let Some(number) = self.sites.number(Site { address, kind }) else { return };

        let mut out = self.cache.code();
        out.spill(RCX);
        out.load_cell(Width::Dword, RCX, Cell::Near(COUNTERS, ALLOWANCES + 4 * number as usize));
        out.bytes(&LONG_JUMP_IF_RCX_IS_ZERO);
        let skip = out.jump(0);
        for (index, &source) in sources.iter().enumerate() {
            self.cache.code().reload(RCX);
            self.load_source(instruction, source, index);
            self.cache.code().store_cell(Width::Qword, Cell::operand(index), RCX);
        }
        let Routines { integers, memory } = self.sites.routines;
        let mut out = self.cache.code();
        out.set_cell(Cell::SITE, number);
        let back = out.load_address(RCX, 0);
        out.jump(if kind == SiteKind::Memory { memory } else { integers });
        let end = out.here();
        out.reload(RCX);
        self.cache.patch(skip, end);
        self.cache.patch(back, end);
        self.cache.mark(address, 0);
    }

    /// Loads the `index`th thing to log into RCX, which is spilled.
    fn load_source(&mut self, instruction: &Instruction, source: Source, index: usize) {
        let encodable = "the operands suit the opcode";
        match source {
            Source::Constant(value) => self.cache.code().load_constant(RCX, value),
            Source::Register(register) if register.is_gpr() => {
                let load = if (Register::AH..=Register::BH).contains(&register) {
                    Instruction::with2(Opcode::Movzx_r32_rm8, Register::ECX, register)
                } else {
                    Instruction::with2(Opcode::Mov_r64_rm64, Register::RCX, register.full_register())
                };
                self.encode(&load.expect(encodable));
            }
            Source::Register(vector) => {
                let opcode = match instruction.encoding() {
                    EncodingKind::Legacy => Opcode::Movdqu_xmmm128_xmm,
                    _ if vector.is_xmm() => Opcode::VEX_Vmovdqu_xmmm128_xmm,
                    _ => Opcode::VEX_Vmovdqu_ymmm256_ymm,
                };
                let mut out = self.cache.code();
                out.load_constant(RCX, routines::vector_address(out.base(), index));
                let store = Instruction::with2(opcode, MemoryOperand::with_base(Register::RCX), vector);
                self.encode(&store.expect(encodable));
            }
            Source::Address => self.load_memory_operand(instruction, Opcode::Lea_r64_m, Register::RCX),
            Source::Memory => {
                let (opcode, register) = match instruction.memory_size().size() {
                    1 => (Opcode::Movzx_r32_rm8, Register::ECX),
                    2 => (Opcode::Movzx_r32_rm16, Register::ECX),
                    4 => (Opcode::Mov_r32_rm32, Register::ECX),
                    _ => (Opcode::Mov_r64_rm64, Register::RCX),
                };
                self.load_memory_operand(instruction, opcode, register);
            }
        }
    }

    /// Emits `opcode register, [the memory operand of instruction]`, which faults where that would.
    fn load_memory_operand(&mut self, instruction: &Instruction, opcode: Opcode, register: Register) {
        let operand = MemoryOperand::new(
            instruction.memory_base(),
            instruction.memory_index(),
            instruction.memory_index_scale(),
            instruction.memory_displacement64() as i64,
            instruction.memory_displ_size(),
            false,
            instruction.segment_prefix(),
        );
        let mut load = Instruction::with2(opcode, register, operand).expect("the operands suit the opcode");
        if instruction.is_ip_rel_memory_operand() {
            self.cache.code().load_constant(RCX, instruction.ip_rel_memory_address());
            load = with_base(load, RCX);
        }
        self.cache.mark(instruction.ip(), 1 << RCX);
        self.encode(&load);
    }
}
