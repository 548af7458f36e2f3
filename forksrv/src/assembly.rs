//! Instructions as text.

use iced_x86::{Instruction, OpKind, Register};

/// In Intel's syntax, without sizes and masks.
pub fn assembly(instruction: &Instruction) -> String {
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
    text.trim_end().to_lowercase()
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
