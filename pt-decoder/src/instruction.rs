//! One instruction's length and its effect on control flow.
//!
//! Full disassembly would be half the cost of meeting new code. So the instructions that compilers use most are
//! measured from a small table, and `iced_x86` gets the rest. The tests hold the table to `iced_x86`'s answers.

use iced_x86::{Decoder, DecoderError, DecoderOptions, FlowControl, Mnemonic};

use crate::packet;

/// No instruction is longer.
pub const MAX_LEN: usize = 15;

const OPERAND_SIZE_PREFIX: u8 = 0x66;
const REX: u8 = 0x40;
const REX_W: u8 = 0x08;
const ESCAPE: u8 = 0x0f;
const ENDBR64: u32 = 0xfa1e_0ff3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The next instruction runs next.
    Plain,
    Conditional,
    Jump,
    Call,
    IndirectJump,
    IndirectCall,
    Return,
    Far,
    /// It always faults.
    Invalid,
    /// The bytes end before it does.
    Cut,
}

impl Kind {
    fn is_direct_branch(self) -> bool {
        matches!(self, Self::Conditional | Self::Jump | Self::Call)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub kind: Kind,
    pub len: u8,
    /// For a direct branch, how far its target is from the next instruction. Else 0.
    pub displacement: i32,
}

impl Instruction {
    /// The instruction at the start of `bytes`.
    #[inline(always)]
    pub fn decode(bytes: &[u8]) -> Self {
        Self::from_table(bytes).unwrap_or_else(|| Self::from_iced(bytes))
    }

    #[inline(always)]
    fn from_table(bytes: &[u8]) -> Option<Self> {
        let bytes: &[u8; MAX_LEN] = bytes.first_chunk()?;
        // Shifting a register is quicker than loading at an offset that has only just been worked out.
        let (mut word, mut at) = (packet::little_endian(bytes), 0);
        let mut take_if = |mask: u8, value: u8| {
            let byte = word as u8;
            let matches = byte & mask == value;
            (word, at) = if matches { (word >> 8, at + 1) } else { (word, at) };
            matches.then_some(byte)
        };
        let is_16_bit = take_if(0xff, OPERAND_SIZE_PREFIX).is_some();
        let rex = take_if(0xf0, REX).unwrap_or(0);
        let is_escaped = take_if(0xff, ESCAPE).is_some();
        let [opcode, modrm, sib, ..] = word.to_le_bytes();
        let Form { mut kind, has_modrm, mut immediate, regs } =
            FORMS[usize::from(is_escaped)][usize::from(opcode)];
        let reg = modrm >> 3 & 7;
        if regs >> reg & 1 == 0 {
            // What a form cannot say: lea, mov of a constant, test, and indirect branches.
            (kind, immediate) = match (is_escaped, opcode, reg) {
                (false, 0x8d, _) if modrm < 0xc0 => (Kind::Plain, 0),
                (false, 0xb8..=0xbf, _) if rex & REX_W != 0 => (Kind::Plain, 8),
                (false, 0xb8..=0xbf, _) | (false, 0xf7, 0) => (Kind::Plain, 4),
                (false, 0xf6, 0) => (Kind::Plain, 1),
                (false, 0xff, 2) => (Kind::IndirectCall, 0),
                (false, 0xff, 4) => (Kind::IndirectJump, 0),
                _ if bytes.starts_with(&ENDBR64.to_le_bytes()) => {
                    return Some(Self { kind: Kind::Plain, len: 4, displacement: 0 });
                }
                _ => return None,
            };
        }
        // The prefix would change the size of the immediate, or the meaning of the branch.
        if is_16_bit && (immediate == 4 || kind != Kind::Plain) {
            return None;
        }
        let displacement = match (kind.is_direct_branch(), immediate) {
            (false, _) => 0,
            (true, 1) => (modrm as i8).into(),
            (true, _) => (word >> 8) as i32,
        };
        let operand = if has_modrm { operand_len(modrm, sib) } else { 0 };
        Some(Self { kind, len: at + 1 + operand + immediate, displacement })
    }

    #[inline(never)]
    fn from_iced(bytes: &[u8]) -> Self {
        // Borrowed where it was made, since it is large.
        let Ok(decoder) = &mut Decoder::try_new(64, bytes, DecoderOptions::NONE) else {
            return Self { kind: Kind::Cut, len: 0, displacement: 0 };
        };
        let instruction = decoder.decode();
        let kind = match instruction.flow_control() {
            FlowControl::Next | FlowControl::XbeginXabortXend => Kind::Plain,
            FlowControl::Exception if decoder.last_error() == DecoderError::NoMoreBytes => Kind::Cut,
            FlowControl::Exception => Kind::Invalid,
            FlowControl::ConditionalBranch => Kind::Conditional,
            _ if instruction.is_jmp_short_or_near() => Kind::Jump,
            _ if instruction.is_call_near() => Kind::Call,
            _ if instruction.is_jmp_near_indirect() => Kind::IndirectJump,
            _ if instruction.is_call_near_indirect() => Kind::IndirectCall,
            _ if instruction.mnemonic() == Mnemonic::Ret => Kind::Return,
            _ => Kind::Far,
        };
        let distance = instruction.near_branch_target().wrapping_sub(instruction.next_ip());
        let displacement = if kind.is_direct_branch() { distance as i32 } else { 0 };
        Self { kind, len: instruction.len() as u8, displacement }
    }
}

/// The length of a ModRM byte with the SIB byte and the displacement that it calls for.
#[inline(always)]
fn operand_len(modrm: u8, sib: u8) -> u8 {
    const LENGTHS: [u8; 256] = {
        let mut table = [0; 256];
        let mut modrm = 0;
        while modrm < table.len() {
            let (mode, rm) = (modrm >> 6, modrm & 7);
            let displacement = if mode == 0 && rm == 5 { 4 } else { [0, 1, 4, 0][mode] };
            table[modrm] = 1 + (mode != 3 && rm == 4) as u8 + displacement;
            modrm += 1;
        }
        table
    };
    let lacks_base = (modrm & 0xc7 == 4) & (sib & 7 == 5);
    LENGTHS[usize::from(modrm)] + 4 * u8::from(lacks_base)
}

/// What an opcode says about its instruction.
#[derive(Clone, Copy)]
struct Form {
    kind: Kind,
    has_modrm: bool,
    /// Bytes of immediate operand or branch displacement.
    immediate: u8,
    /// A bit for each value of the ModRM byte's middle field for which the rest holds.
    regs: u8,
}

impl Form {
    const UNKNOWN: Self = Self::with_modrm(0, 0);
    const ANY_REG: u8 = 0xff;

    const fn bare(kind: Kind, immediate: u8) -> Self {
        Self { kind, has_modrm: false, immediate, regs: Self::ANY_REG }
    }

    const fn with_modrm(immediate: u8, regs: u8) -> Self {
        Self { kind: Kind::Plain, has_modrm: true, immediate, regs }
    }

    const fn of(opcode: u8) -> Self {
        match opcode {
            // The eight arithmetic operations, in three forms.
            0x00..0x40 if opcode & 7 < 4 => Self::with_modrm(0, Self::ANY_REG),
            0x00..0x40 if opcode & 7 == 4 => Self::bare(Kind::Plain, 1),
            0x00..0x40 if opcode & 7 == 5 => Self::bare(Kind::Plain, 4),
            0x50..=0x5f | 0x90..=0x99 | 0xc9 => Self::bare(Kind::Plain, 0),
            0x6a | 0xa8 | 0xb0..=0xb7 => Self::bare(Kind::Plain, 1),
            0x68 | 0xa9 => Self::bare(Kind::Plain, 4),
            0x63 | 0x84..=0x8b | 0xd0..=0xd3 => Self::with_modrm(0, Self::ANY_REG),
            0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 => Self::with_modrm(1, Self::ANY_REG),
            0x69 | 0x81 => Self::with_modrm(4, Self::ANY_REG),
            0xc6 => Self::with_modrm(1, 0b1),
            0xc7 => Self::with_modrm(4, 0b1),
            0xf6 | 0xf7 => Self::with_modrm(0, 0b1111_1100),
            0xff => Self::with_modrm(0, 0b0100_0011),
            // A move whose immediate's size depends on REX.
            0xb8..=0xbf => Self { has_modrm: false, ..Self::UNKNOWN },
            0x70..=0x7f => Self::bare(Kind::Conditional, 1),
            0xc3 => Self::bare(Kind::Return, 0),
            0xe8 => Self::bare(Kind::Call, 4),
            0xe9 => Self::bare(Kind::Jump, 4),
            0xeb => Self::bare(Kind::Jump, 1),
            _ => Self::UNKNOWN,
        }
    }

    const fn of_escaped(opcode: u8) -> Self {
        match opcode {
            // Vector moves and xors; nop, cmov, setcc, bt, imul, movzx and movsx.
            0x10 | 0x11 | 0x28 | 0x29 | 0x57 | 0x6e | 0x6f | 0x7e | 0x7f | 0xef => {
                Self::with_modrm(0, Self::ANY_REG)
            }
            0x1f | 0x40..=0x4f | 0x90..=0x9f | 0xa3 | 0xaf | 0xb6 | 0xb7 | 0xbe | 0xbf => {
                Self::with_modrm(0, Self::ANY_REG)
            }
            0x80..=0x8f => Self::bare(Kind::Conditional, 4),
            _ => Self::UNKNOWN,
        }
    }
}

/// By whether [`ESCAPE`] comes first, and by opcode.
static FORMS: [[Form; 256]; 2] = {
    let mut table = [[Form::UNKNOWN; 256]; 2];
    let mut opcode = 0;
    while opcode < 256 {
        table[0][opcode] = Form::of(opcode as u8);
        table[1][opcode] = Form::of_escaped(opcode as u8);
        opcode += 1;
    }
    table
};

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_table_agrees_with_iced_on_every_prefix_opcode_and_modrm() {
        let mut random = SmallRng::seed_from_u64(1);
        let mut known = 0;
        for prefix in [&[][..], &[OPERAND_SIZE_PREFIX], &[0xf3]] {
            for rex in (REX..REX + 16).map(Some).chain([None]) {
                for escape in [&[][..], &[ESCAPE]] {
                    let start = [prefix, rex.as_slice(), escape].concat();
                    for opcode_and_modrm in 0..=u16::MAX {
                        let mut bytes: [u8; MAX_LEN] = random.random();
                        bytes[..start.len()].copy_from_slice(&start);
                        bytes[start.len()..][..2].copy_from_slice(&opcode_and_modrm.to_le_bytes());
                        if let Some(instruction) = Instruction::from_table(&bytes) {
                            assert_eq!(instruction, Instruction::from_iced(&bytes), "{bytes:02x?}");
                            known += 1;
                        }
                    }
                }
            }
        }
        assert!(known > 1_000_000, "the table knew only {known}");
    }

    #[test]
    fn only_fewer_bytes_than_the_longest_instruction_count_as_cut() {
        let prefixes = [OPERAND_SIZE_PREFIX; MAX_LEN];
        assert_eq!(Instruction::decode(&prefixes).kind, Kind::Invalid);
        assert_eq!(Instruction::decode(&prefixes[1..]).kind, Kind::Cut);
    }
}
