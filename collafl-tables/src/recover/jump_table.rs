//! Recognises the table behind an indirect jump, and the check that bounds its index.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::code::Flow;
use super::trail::{Trail, copied_register};
use crate::elf::{Image, Pointers};

/// How many instructions may lie between the range check and the load from the table.
const MAX_CHECK_DISTANCE: usize = 48;

#[derive(Clone, Copy)]
enum EntryKind {
    /// 64-bit addresses: non-PIE switches, computed `goto` and tail calls through arrays.
    Absolute,
    /// 32-bit distances from this address: position-independent switches.
    RelativeTo(u64),
}

/// An array of jump destinations.
#[derive(Clone, Copy)]
pub struct JumpTable {
    pub start: u32,
    /// Unknown where the compiler needed no range check, as for a Rust `match` or a masked index.
    pub len: Option<u32>,
    kind: EntryKind,
}

impl JumpTable {
    /// The table that the jump at the head of `trail` goes through.
    pub fn behind(trail: &mut Trail, image: &Image) -> Option<Self> {
        let jump = trail.step(0)?;
        let (step, source) = match jump.op0_kind() {
            OpKind::Register => trail.source(jump.op0_register(), 0)?,
            _ => (0, jump),
        };
        let (access, kind) = match summands(&source) {
            Some((a, b)) => [(a, b), (b, a)].into_iter().find_map(|(entry, anchor)| {
                let (load_step, load) = trail.source(entry, step)?;
                let access = Access::of(trail, load_step, &load, 4)?;
                Some((access, EntryKind::RelativeTo(constant(trail, anchor, step)?)))
            })?,
            None => (Access::of(trail, step, &source, 8)?, EntryKind::Absolute),
        };
        Some(Self { start: image.offset_of(access.table)?, len: access.checked_len(trail), kind })
    }

    /// Each entry's place and destination, up to the table's length or the first that points outside the module.
    pub fn entries<'a>(
        self,
        image: &'a Image,
        pointers: &'a Pointers,
    ) -> impl Iterator<Item = (u32, u32)> + 'a {
        let destination = move |place| match self.kind {
            EntryKind::Absolute => pointers.at(place),
            EntryKind::RelativeTo(anchor) => {
                image.offset_of(anchor.wrapping_add_signed(i32::from_le_bytes(image.read(place)?).into()))
            }
        };
        let entry_size = if matches!(self.kind, EntryKind::Absolute) { 8 } else { 4 };
        let places = (self.start..u32::MAX).step_by(entry_size).take(self.len.unwrap_or(u32::MAX) as usize);
        places.map_while(move |place| Some((place, destination(place)?)))
    }
}

/// A load of `table[index]` at `step`.
struct Access {
    table: u64,
    index: Register,
    step: usize,
}

impl Access {
    fn of(trail: &mut Trail, step: usize, load: &Instruction, entry_size: u32) -> Option<Self> {
        let is_load = matches!(load.mnemonic(), Mnemonic::Mov | Mnemonic::Movsxd | Mnemonic::Jmp)
            && load.memory_size().size() == entry_size as usize;
        let (base, index) = (load.memory_base(), load.memory_index());
        if !is_load || index == Register::None {
            return None;
        }
        let at = |base: u64| base.wrapping_add(load.memory_displacement64());
        if load.memory_index_scale() == entry_size {
            let base = if base == Register::None { 0 } else { constant(trail, base, step)? };
            return Some(Self { table: at(base), index, step });
        }
        // Unoptimised code scales the index in an instruction of its own.
        [(base, index), (index, base)].into_iter().find_map(|(table, scaled)| {
            let (scale_step, scale) = trail.source(scaled, step)?;
            if scale.mnemonic() != Mnemonic::Lea || scale.memory_index_scale() != entry_size {
                return None;
            }
            Some(Self {
                table: at(constant(trail, table, step)?),
                index: scale.memory_index(),
                step: scale_step,
            })
        })
    }

    /// The number of entries that an unsigned comparison of the index lets through.
    fn checked_len(&self, trail: &mut Trail) -> Option<u32> {
        let mut index = Operand::Register(self.index.full_register());
        // The branch that uses the flags of the instruction at hand, and whether the trail took it.
        let mut branch = None;
        for step in self.step + 1..self.step + MAX_CHECK_DISTANCE {
            let instruction = trail.step(step)?;
            if Flow::of(&instruction) == Flow::Conditional {
                branch = Some((instruction.mnemonic(), trail.step(step - 1)?.ip() != instruction.next_ip()));
            } else if instruction.mnemonic() == Mnemonic::Cmp && Operand::of(&instruction, 0) == Some(index) {
                let limit = u32::try_from(instruction.try_immediate(1).ok()?).ok()?;
                return match branch? {
                    (Mnemonic::Ja, false) | (Mnemonic::Jbe, true) => limit.checked_add(1),
                    (Mnemonic::Jae, false) | (Mnemonic::Jb, true) => Some(limit),
                    _ => None,
                };
            } else if matches!(index, Operand::Register(register) if trail.writes(&instruction, register)) {
                index = match (copied_register(&instruction), instruction.mnemonic()) {
                    (Some(original), _) => Operand::Register(original),
                    (None, Mnemonic::Mov | Mnemonic::Movzx) => Operand::of(&instruction, 1)?,
                    _ => return None,
                };
            } else if instruction.rflags_modified() != 0 {
                branch = None;
            }
        }
        None
    }
}

/// Where an index is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Operand {
    Register(Register),
    Memory { base: Register, index: Register, displacement: u64 },
}

impl Operand {
    fn of(instruction: &Instruction, operand: u32) -> Option<Self> {
        match instruction.op_kind(operand) {
            OpKind::Register => Some(Self::Register(instruction.op_register(operand).full_register())),
            OpKind::Memory => Some(Self::Memory {
                base: instruction.memory_base(),
                index: instruction.memory_index(),
                displacement: instruction.memory_displacement64(),
            }),
            _ => None,
        }
    }
}

/// The two registers that an instruction adds.
fn summands(instruction: &Instruction) -> Option<(Register, Register)> {
    match instruction.mnemonic() {
        Mnemonic::Add if instruction.op1_kind() == OpKind::Register => {
            Some((instruction.op0_register(), instruction.op1_register()))
        }
        Mnemonic::Lea
            if instruction.memory_index() != Register::None && instruction.memory_index_scale() == 1 =>
        {
            Some((instruction.memory_base(), instruction.memory_index()))
        }
        _ => None,
    }
}

/// The address that `register` holds at `step`.
fn constant(trail: &mut Trail, register: Register, step: usize) -> Option<u64> {
    let (_, source) = trail.source(register, step)?;
    match source.mnemonic() {
        Mnemonic::Lea if source.is_ip_rel_memory_operand() => Some(source.ip_rel_memory_address()),
        Mnemonic::Mov => source.try_immediate(1).ok(),
        _ => None,
    }
}
