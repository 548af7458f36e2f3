//! Which registers and flags the code at an address overwrites before it reads them.
//!
//! Nothing is assumed from the calling convention, which hand-written assembly does not follow.

use std::ops::Range;

use hashbrown::HashMap;
use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess, Register,
    RflagsBits,
};
use ptfuzz_abi::context::reg::{RAX, RSP};

use crate::Code;
use crate::asm::Reg;
use crate::fetch::Fetched;

/// How many instructions to look ahead, over all paths.
const HORIZON: u32 = 32;

const REGISTERS: u32 = 0xffff & !(1 << RSP);
/// In a set, the flags lie above the registers.
const FLAGS_SHIFT: u32 = 16;
const CARRY: u32 = RflagsBits::CF << FLAGS_SHIFT;
const FLAGS: u32 = (RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::PF)
    << FLAGS_SHIFT
    | CARRY;

/// The registers and flags whose values do not matter.
#[derive(Clone, Copy, Default)]
pub struct Dead(u32);

impl Dead {
    /// Once an indirect branch has found its destination. RAX still holds the flags.
    pub fn during_dispatch(spilled: &[Reg]) -> Self {
        Self(spilled.iter().fold(FLAGS, |dead, reg| dead | 1 << reg) & !(1 << RAX))
    }

    pub fn flags(self) -> bool {
        self.0 & FLAGS == FLAGS
    }

    /// Whether `inc`, which keeps the carry, does no harm.
    pub fn flags_but_carry(self) -> bool {
        (self.0 | CARRY) & FLAGS == FLAGS
    }

    pub fn register(self, reg: Reg) -> bool {
        self.0 & 1 << reg != 0
    }

    /// The lowest dead register.
    pub fn any_register(self) -> Option<Reg> {
        (0..16).find(|&reg| self.register(reg))
    }
}

/// The analysis and its results so far.
pub struct Liveness {
    known: HashMap<u64, Dead>,
    info: InstructionInfoFactory,
}

impl Liveness {
    pub fn new() -> Self {
        Self { known: HashMap::new(), info: InstructionInfoFactory::new() }
    }

    pub fn forget(&mut self, range: &Range<u64>) {
        self.known.retain(|address, _| !range.contains(address));
    }

    pub fn dead_at(&mut self, code: &mut dyn Code, address: u64) -> Dead {
        if let Some(&dead) = self.known.get(&address) {
            return dead;
        }
        let dead = Dead(self.overwritten(code, address, REGISTERS | FLAGS, HORIZON));
        self.known.insert(address, dead);
        dead
    }

    /// Whether `instruction` reads or writes `reg`.
    pub fn uses(&mut self, instruction: &Instruction, reg: Reg) -> bool {
        let info = self.info.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE);
        info.used_registers().iter().any(|used| bit(used.register()) == 1 << reg)
    }

    /// The members of `open` that every path from `address` overwrites unread.
    fn overwritten(&mut self, code: &mut dyn Code, mut address: u64, mut open: u32, mut budget: u32) -> u32 {
        let mut dead = 0;
        while open != 0 && budget > 0 && code.region(address).is_some_and(|region| !region.volatile) {
            let Some(Fetched { instruction, .. }) = Fetched::at(code, address) else { break };
            budget -= 1;
            let (read, written) = self.effects(&instruction);
            open &= !read;
            address = match instruction.flow_control() {
                FlowControl::Next => instruction.next_ip(),
                _ if instruction.is_jmp_short_or_near() || instruction.is_call_near() => {
                    instruction.near_branch_target()
                }
                FlowControl::ConditionalBranch => {
                    let taken = self.overwritten(code, instruction.near_branch_target(), open, budget / 2);
                    return dead | self.overwritten(code, instruction.next_ip(), taken, budget / 2);
                }
                _ => break,
            };
            dead |= open & written;
            open &= !written;
        }
        dead
    }

    /// What an instruction reads, and what it is sure to overwrite in full.
    fn effects(&mut self, instruction: &Instruction) -> (u32, u32) {
        let mut read = instruction.rflags_read() << FLAGS_SHIFT;
        let mut written = overwritten_flags(instruction) << FLAGS_SHIFT;
        // These leave their destination as it was when the source is zero, or there is no shadow stack.
        let may_keep_register = matches!(
            instruction.mnemonic(),
            Mnemonic::Bsf | Mnemonic::Bsr | Mnemonic::Rdsspd | Mnemonic::Rdsspq
        );
        let info = self.info.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE);
        for used in info.used_registers() {
            if used.access() == OpAccess::Write && used.register().size() >= 4 && !may_keep_register {
                written |= bit(used.register());
            } else {
                read |= bit(used.register());
            }
        }
        (read, written)
    }
}

fn bit(register: Register) -> u32 {
    if register.is_gpr() { 1 << register.full_register().number() } else { 0 }
}

/// The flags that an instruction replaces on every processor. Some keep those that the manuals call undefined.
fn overwritten_flags(instruction: &Instruction) -> u32 {
    use Mnemonic::{And, Or, Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd, Test, Xor};
    match instruction.mnemonic() {
        // A shift by a count of zero and a repetition of zero turns change no flag.
        Rcl | Rcr | Rol | Ror | Sal | Sar | Shl | Shld | Shr | Shrd
            if instruction.op_register(instruction.op_count() - 1) == Register::CL =>
        {
            0
        }
        _ if instruction.is_string_instruction() => 0,
        // These leave only AF undefined, which no branch can test, and are too common to pay for it.
        And | Or | Xor | Test => instruction.rflags_modified(),
        _ => instruction.rflags_modified() & !instruction.rflags_undefined(),
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::*;

    /// Native runs show this only on a processor that does keep the flags.
    #[test]
    fn undefined_flags_do_not_count_as_overwritten() {
        const ALL: u32 = FLAGS >> FLAGS_SHIFT;
        for (name, bytes, expected) in [
            ("cmp eax, ebx", &[0x39, 0xd8][..], ALL),
            ("test eax, ebx", &[0x85, 0xd8], ALL),
            ("bsf eax, ebx", &[0x0f, 0xbc, 0xc3], RflagsBits::ZF),
            ("mul ebx", &[0xf7, 0xe3], RflagsBits::CF | RflagsBits::OF),
            ("div ebx", &[0xf7, 0xf3], 0),
            ("rol eax, 5", &[0xc1, 0xc0, 5], RflagsBits::CF),
            ("shl eax, cl", &[0xd3, 0xe0], 0),
        ] {
            let instruction = Decoder::new(64, bytes, DecoderOptions::NONE).decode();
            assert_eq!(overwritten_flags(&instruction), expected, "{name}");
        }
    }
}
