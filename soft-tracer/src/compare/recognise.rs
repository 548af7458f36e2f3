//! Which instructions are comparisons, judged by what the next few do with the result.

use std::ops::Range;

use hashbrown::HashMap;
use iced_x86::{
    Code as Opcode, ConditionCode, EncodingKind, FlowControl, Instruction, InstructionInfoFactory, Mnemonic,
    OpAccess, OpKind, Register, RflagsBits,
};

use super::{Relation, SiteKind};
use crate::Code;
use crate::fetch::Fetched;

/// How many instructions to look ahead.
const HORIZON: usize = 10;

/// Where a logged value comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Constant(u64),
    /// A general register's value, or a pointer to a copy of a vector register.
    Register(Register),
    /// The integer in the instruction's memory operand.
    Memory,
    /// That operand's address.
    Address,
}

type Recognised = Option<(SiteKind, Vec<Source>)>;

pub struct Recogniser {
    info: InstructionInfoFactory,
    /// For a `cmp`, the constant that has just been taken from its register.
    subtracted: HashMap<u64, u64>,
}

impl Default for Recogniser {
    fn default() -> Self {
        Self { info: InstructionInfoFactory::new(), subtracted: HashMap::new() }
    }
}

impl Recogniser {
    pub fn forget(&mut self, range: &Range<u64>) {
        self.subtracted.retain(|address, _| !range.contains(address));
    }

    /// Expects instructions in the order in which they run.
    pub fn recognise(&mut self, code: &mut dyn Code, instruction: &Instruction) -> Recognised {
        let memory = |registers: &[Register]| {
            Some((SiteKind::Memory, registers.iter().copied().map(Source::Register).collect()))
        };
        let arguments = [Register::RDI, Register::RSI, Register::RDX, Register::RCX];
        match instruction.mnemonic() {
            Mnemonic::Cmp => self.compare(code, instruction),
            Mnemonic::Test => test(code, instruction),
            Mnemonic::Sub | Mnemonic::Add | Mnemonic::Xor | Mnemonic::Lea => {
                self.difference(code, instruction)
            }
            Mnemonic::Pcmpeqb | Mnemonic::Vpcmpeqb => vectors(instruction),
            Mnemonic::Pxor | Mnemonic::Vpxor => {
                vectors(instruction).filter(|_| self.is_tested(code, instruction))
            }
            Mnemonic::Cmpsb if instruction.has_repe_prefix() => {
                memory(&[Register::RSI, Register::RDI, Register::RCX])
            }
            Mnemonic::Call if self.reader(code, instruction, Register::RAX).is_some() => memory(&arguments),
            Mnemonic::Jmp if is_library_tail_call(code, instruction) => memory(&arguments),
            _ => None,
        }
    }

    fn compare(&mut self, code: &mut dyn Code, instruction: &Instruction) -> Recognised {
        let [left, right] = operands(instruction)?;
        if let Source::Constant(bound) = right
            && let Some((branch, last, inside)) = bounds_check(code, instruction, bound)
        {
            let is_switch = branch.is_jcc_short_or_near() && leads_to_jump_table(code, inside);
            let first = self.subtracted.get(&instruction.ip()).copied();
            if is_switch || first.is_some() {
                let kind =
                    SiteKind::Range { width: width(instruction), first: first.unwrap_or(0), is_switch };
                return Some((kind, vec![left, Source::Constant(last)]));
            }
        }
        integers(instruction, relation(code, instruction).unwrap_or(Relation::Order), [left, right])
    }

    /// Compilers also compare by subtracting, and by XOR where several results are joined.
    fn difference(&mut self, code: &mut dyn Code, instruction: &Instruction) -> Recognised {
        let [left, right] = operands(instruction)?;
        let right = match (instruction.mnemonic(), right) {
            (Mnemonic::Lea, _) if instruction.memory_index() == Register::None => {
                Source::Constant(instruction.memory_displacement64().wrapping_neg())
            }
            (Mnemonic::Add, Source::Constant(value)) => Source::Constant(value.wrapping_neg()),
            (Mnemonic::Lea | Mnemonic::Add, _) => return None,
            _ => right,
        };
        if left == right
            || left == Source::Register(Register::RSP)
            || instruction.is_ip_rel_memory_operand() && instruction.mnemonic() == Mnemonic::Lea
        {
            return None;
        }
        if let (Source::Register(register), Source::Constant(value)) = (left, right)
            && instruction.mnemonic() != Mnemonic::Xor
            && let Some(reader) = self.reader(code, instruction, register)
            && reader.mnemonic() == Mnemonic::Cmp
            // A step upwards is a loop's.
            && !(-16..=0).contains(&(value as i64))
        {
            self.subtracted.insert(reader.ip(), value);
        }
        let is_step = matches!(right, Source::Constant(value) if (value as i64).unsigned_abs() <= 1);
        if is_step || instruction.mnemonic() == Mnemonic::Lea {
            return None;
        }
        let relation = relation(code, instruction)
            .or_else(|| self.is_tested(code, instruction).then_some(Relation::Equal))?;
        integers(instruction, relation, [left, right])
    }

    /// Whether the result is tested for zero, joined with others or returned, perhaps after being widened.
    fn is_tested(&mut self, code: &mut dyn Code, instruction: &Instruction) -> bool {
        use Mnemonic::{Movsx, Movzx, Or, Por, Ptest, Ret, Test, Vpor, Vptest};
        let mut writer = *instruction;
        for _ in 0..2 {
            let Some(reader) = self.reader(code, &writer, writer.op0_register()) else { break };
            match reader.mnemonic() {
                Movzx | Movsx => writer = reader,
                other => return matches!(other, Test | Or | Ret | Ptest | Vptest | Por | Vpor),
            }
        }
        false
    }

    /// The next instruction that reads the value which `register` has after `instruction`.
    fn reader(
        &mut self,
        code: &mut dyn Code,
        instruction: &Instruction,
        register: Register,
    ) -> Option<Instruction> {
        let register = register.full_register();
        for next in following(code, instruction.next_ip()) {
            if next.mnemonic() == Mnemonic::Ret && register == Register::RAX {
                return Some(next);
            }
            let info = self.info.info(&next);
            let mut uses = info
                .used_registers()
                .iter()
                .filter(|used| used.register().full_register() == register)
                .peekable();
            if uses.peek().is_some() {
                return uses.any(|used| used.access() != OpAccess::Write).then_some(next);
            }
        }
        None
    }
}

/// The instructions from `address` on, past branches that are not taken and up to any other transfer.
fn following(code: &mut dyn Code, address: u64) -> impl Iterator<Item = Instruction> {
    let mut next = Some(address);
    let fetch = move || {
        let instruction = Fetched::at(code, next?)?.instruction;
        next = match instruction.flow_control() {
            FlowControl::Next | FlowControl::ConditionalBranch => Some(instruction.next_ip()),
            _ => instruction.is_jmp_short_or_near().then(|| instruction.near_branch_target()),
        };
        Some(instruction)
    };
    std::iter::from_fn(fetch).take(HORIZON)
}

/// The instructions that act on the flags which `instruction` sets.
fn conditions(code: &mut dyn Code, instruction: &Instruction) -> impl Iterator<Item = Instruction> {
    let mut are_intact = true;
    following(code, instruction.next_ip())
        .take_while(move |next| std::mem::replace(&mut are_intact, next.rflags_modified() == 0))
        .filter(|next| next.rflags_read() != 0)
}

/// `None` if nothing nearby reads the flags.
fn relation(code: &mut dyn Code, instruction: &Instruction) -> Option<Relation> {
    let read = conditions(code, instruction).map(|next| next.rflags_read()).reduce(|all, next| all | next)?;
    Some(if read == RflagsBits::ZF { Relation::Equal } else { Relation::Order })
}

/// For an unsigned comparison with `bound`: what acts on it, the last value inside, and where a branch takes those.
fn bounds_check(
    code: &mut dyn Code,
    instruction: &Instruction,
    bound: u64,
) -> Option<(Instruction, u64, u64)> {
    let branch = conditions(code, instruction).next()?;
    Some(match branch.condition_code() {
        ConditionCode::a => (branch, bound, branch.next_ip()),
        ConditionCode::ae => (branch, bound.checked_sub(1)?, branch.next_ip()),
        ConditionCode::be => (branch, bound, branch.near_branch_target()),
        ConditionCode::b => (branch, bound.checked_sub(1)?, branch.near_branch_target()),
        _ => return None,
    })
}

fn leads_to_jump_table(code: &mut dyn Code, address: u64) -> bool {
    following(code, address)
        .find(|next| next.flow_control() != FlowControl::Next)
        .is_some_and(|next| next.code() == Opcode::Jmp_rm64 && !next.is_ip_rel_memory_operand())
}

/// Whether this jumps to an entry of the procedure linkage table.
fn is_library_tail_call(code: &mut dyn Code, jump: &Instruction) -> bool {
    jump.is_jmp_near()
        && following(code, jump.near_branch_target())
            .find(|next| next.mnemonic() != Mnemonic::Endbr64)
            .is_some_and(|next| next.code() == Opcode::Jmp_rm64 && next.is_ip_rel_memory_operand())
}

fn test(code: &mut dyn Code, instruction: &Instruction) -> Recognised {
    match operands(instruction)? {
        [left, right @ Source::Constant(_)] => integers(instruction, Relation::Mask, [left, right]),
        // At full width it is nearly always a pointer.
        [left, right] if left == right && width(instruction) < 8 => {
            integers(instruction, relation(code, instruction)?, [left, Source::Constant(0)])
        }
        _ => None,
    }
}

fn vectors(instruction: &Instruction) -> Recognised {
    let source = |index| match instruction.op_kind(index) {
        OpKind::Register => Source::Register(instruction.op_register(index)),
        _ => Source::Address,
    };
    let (left, right) = (source(instruction.op_count() - 2), source(instruction.op_count() - 1));
    let len = instruction.op0_register().size();
    let is_plain = matches!(instruction.encoding(), EncodingKind::Legacy | EncodingKind::VEX) && len >= 16;
    (is_plain && left != right).then(|| (SiteKind::Memory, vec![left, right, Source::Constant(len as u64)]))
}

fn integers(instruction: &Instruction, relation: Relation, sources: [Source; 2]) -> Recognised {
    let constant = matches!(sources[1], Source::Constant(_));
    Some((SiteKind::Integers { width: width(instruction), relation, constant }, sources.to_vec()))
}

fn operands(instruction: &Instruction) -> Option<[Source; 2]> {
    let source = |index| match instruction.op_kind(index) {
        OpKind::Register => Some(Source::Register(instruction.op_register(index))),
        OpKind::Memory => Some(Source::Memory),
        _ => instruction.try_immediate(index).ok().map(Source::Constant),
    };
    Some([source(0)?, source(1)?])
}

fn width(instruction: &Instruction) -> u8 {
    match instruction.op0_kind() {
        OpKind::Register => instruction.op0_register().size() as u8,
        _ => instruction.memory_size().size() as u8,
    }
}
