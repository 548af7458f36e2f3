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

/// As text, and then as bytes.
pub fn spell(instruction: &Instruction, bytes: &[u8]) -> String {
    let bytes: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{} ({})", crate::assembly(instruction), bytes.join(" "))
}
