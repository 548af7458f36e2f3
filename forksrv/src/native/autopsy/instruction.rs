//! What the faulting instruction was, and what it tried to reach.

use iced_x86::{Instruction, InstructionInfoFactory, OpAccess, OpKind, Register};
use libc::user_regs_struct;

use super::space::AddressSpace;
use super::{Access, AccessKind};

fn value_of(register: Register, registers: &user_regs_struct) -> Option<u64> {
    let user_regs_struct { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, .. } = *registers;
    let user_regs_struct { r8, r9, r10, r11, r12, r13, r14, r15, .. } = *registers;
    let general = [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
    match register {
        Register::FS => Some(registers.fs_base),
        Register::GS => Some(registers.gs_base),
        _ if register.is_segment_register() => Some(0),
        _ if register.is_gpr() => Some(general[register.full_register().number()]),
        _ => None,
    }
}

/// Where an indirect jump or call goes with these registers.
pub fn destination(branch: &Instruction, registers: &user_regs_struct, space: &AddressSpace) -> Option<u64> {
    if !branch.is_call_near_indirect() && !branch.is_jmp_near_indirect() {
        return None;
    }
    let value = branch.virtual_address(0, 0, |register, _, _| value_of(register, registers));
    match branch.op0_kind() {
        OpKind::Register => value_of(branch.op0_register(), registers),
        _ => space.word(value?),
    }
}

pub fn is_canonical(address: u64) -> bool {
    (address as i64) << 16 >> 16 == address as i64
}

/// The access that failed. The kernel gives no `address` for one that is misaligned or outside the address space.
pub fn failed_access(
    instruction: &Instruction,
    registers: &user_regs_struct,
    address: Option<u64>,
) -> Option<Access> {
    let mut factory = InstructionInfoFactory::new();
    let accesses = factory.info(instruction).used_memory().iter().filter_map(|used| {
        let kind = match used.access() {
            OpAccess::Read | OpAccess::CondRead => AccessKind::Read,
            OpAccess::None | OpAccess::NoMemAccess => return None,
            _ => AccessKind::Write,
        };
        // The index of a gather is in a vector register, and its base is near enough.
        let value = |register, _, _| Some(value_of(register, registers).unwrap_or(0));
        Some(Access { kind, address: used.virtual_address(0, value)? })
    });
    let nearest = accesses.min_by_key(|access| match address {
        Some(address) => address.abs_diff(access.address),
        None => is_canonical(access.address).into(),
    })?;
    Some(Access { address: address.unwrap_or(nearest.address), ..nearest })
}

/// In Intel's syntax, without sizes and masks, and then as bytes.
pub fn spell(instruction: &Instruction, bytes: &[u8]) -> String {
    let operands = (0..instruction.op_count()).map(|index| match instruction.op_kind(index) {
        OpKind::Register => format!("{:?}", instruction.op_register(index)),
        OpKind::Memory => format!("[{}]", spell_address(instruction)),
        OpKind::MemorySegRSI => "[rsi]".into(),
        OpKind::MemorySegRDI | OpKind::MemoryESRDI => "[rdi]".into(),
        OpKind::NearBranch64 => format!("{:#x}", instruction.near_branch_target()),
        _ => instruction.try_immediate(index).map_or("?".into(), |value| format!("{value:#x}")),
    });
    let is_repeated = instruction.is_string_instruction() && instruction.has_rep_prefix();
    let prefix = if is_repeated { "rep " } else { "" };
    let text = format!("{prefix}{:?} {}", instruction.mnemonic(), Vec::from_iter(operands).join(", "));
    let bytes: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{} ({})", text.trim_end().to_lowercase(), bytes.join(" "))
}

fn spell_address(instruction: &Instruction) -> String {
    let named = |register| (register != Register::None).then(|| format!("{register:?}"));
    let base = named(instruction.memory_base());
    let index =
        named(instruction.memory_index()).map(|it| format!("{it}*{}", instruction.memory_index_scale()));
    let registers = Vec::from_iter(base.into_iter().chain(index)).join("+");
    let from = if instruction.is_ip_rel_memory_operand() { instruction.next_ip() } else { 0 };
    let displacement = match instruction.memory_displacement64().wrapping_sub(from) as i64 {
        value if registers.is_empty() => format!("{value:#x}"),
        0 => String::new(),
        value => format!("{}{:#x}", if value < 0 { '-' } else { '+' }, value.unsigned_abs()),
    };
    let segment = named(instruction.segment_prefix()).map(|name| name + ":").unwrap_or_default();
    format!("{segment}{registers}{displacement}")
}
