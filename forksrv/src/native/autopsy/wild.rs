//! Finds the branch that took a thread to where no code is, or to the middle of some.

use iced_x86::Instruction;
use libc::user_regs_struct;

use super::instruction::destination;
use super::space::AddressSpace;
use super::stack::{RIP, RSP, Registers, in_dwarf_order};

/// A return to a partly overwritten address usually faults within so many bytes.
const STUMBLE: u64 = 64;

pub enum Arrival {
    /// By a call or a jump, before which the registers were these.
    Branch(Registers),
    /// By a return through the word at this address.
    Return {
        slot: u64,
    },
    Unknown,
}

/// For a thread whose instruction pointer is in no code.
pub fn arrival(space: &AddressSpace, registers: &user_regs_struct) -> Arrival {
    let user_regs_struct { rip, rsp, .. } = *registers;
    let at = |address: u64, stack: u64| {
        let mut before = in_dwarf_order(registers);
        (before[RIP], before[RSP]) = (address, stack);
        Arrival::Branch(before)
    };
    let leads_here = |branch: &Instruction, rsp: u64| {
        destination(branch, &user_regs_struct { rsp, ..*registers }, space) == Some(rip)
    };
    let (top, caller_stack) = (space.word(rsp).unwrap_or(0), rsp.wrapping_add(8));
    if space.calls_before(top).any(|call| leads_here(&call, caller_stack)) {
        return at(top - 1, caller_stack);
    }
    // A tail call leaves only its caller's return address, which differs from path to path.
    let jump = space.calls_before(top).filter(Instruction::is_call_near).find_map(|call| {
        let (module, offset) = space.locate(call.near_branch_target())?;
        let jumps = module.instructions_around(offset).filter(Instruction::is_jmp_near_indirect);
        let mut loaded = jumps.filter_map(|jump| space.instruction_at(module.addresses.start + jump.ip()));
        loaded.find(|(jump, _)| leads_here(jump, rsp))
    });
    if let Some((jump, _)) = jump {
        return at(jump.ip(), rsp);
    }
    let slot = rsp.wrapping_sub(8);
    // Any dead word may be zero, but only a return leaves the stack aligned.
    if space.word(slot) == Some(rip) && (rip != 0 || rsp.is_multiple_of(16)) {
        return Arrival::Return { slot };
    }
    if space.follows_call(top) { at(top - 1, caller_stack) } else { Arrival::Unknown }
}

/// For a thread in real code whose stack makes no sense: the word through which it may just have returned there.
pub fn recent_bad_return(space: &AddressSpace, registers: &user_regs_struct) -> Option<u64> {
    let slot = registers.rsp.wrapping_sub(8);
    let address = space.word(slot)?;
    (registers.rip.wrapping_sub(address) < STUMBLE && !space.may_return_to(address)).then_some(slot)
}
