//! Code that nothing declares and no direct branch reaches: callbacks, landing pads and the cases of unusual switches.
//!
//! Hand-written assembly keeps constants among its code, so each guess must look like compiled code. A wrong guess
//! costs a few unused slots; a missed function gets its slots at run time.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic};

use super::code::{Code, DECODED, Flow};
use super::explorer::Explorer;

/// How many instructions of a guess are inspected.
const PROBE_LENGTH: usize = 32;

/// Explores from a place that something points to.
pub fn try_pointer(explorer: &mut Explorer, start: u32) {
    if is_unexplored(&explorer.code, start) && looks_like_code(&explorer.code, start) {
        explorer.add_function(start);
        explorer.explore();
    }
}

/// Explores each undecoded stretch of `range`, skipping padding, until it stops looking like code.
pub fn sweep(explorer: &mut Explorer, range: Range<u32>) {
    let Some((piece, _)) = explorer.code.locate(range.start) else { return };
    let piece_range = explorer.code.pieces[piece].range();
    let end = range.end.min(piece_range.end);
    let next_where = |code: &Code, from: u32, decoded: u8| {
        let marks =
            code.marks[piece].get((from - piece_range.start) as usize..(end - piece_range.start) as usize)?;
        marks.iter().position(|marks| marks & DECODED == decoded).map(|distance| from + distance as u32)
    };
    let mut at = range.start;
    while let Some(gap) = (at < end).then(|| next_where(&explorer.code, at, 0)).flatten() {
        at = explorer.code.after_padding(gap);
        if at == gap {
            try_pointer(explorer, gap);
            at = next_where(&explorer.code, gap, DECODED).unwrap_or(end);
        }
    }
}

fn is_unexplored(code: &Code, offset: u32) -> bool {
    code.marks_at(offset).is_some_and(|marks| marks & DECODED == 0)
}

fn looks_like_code(code: &Code, start: u32) -> bool {
    let Some(decoder) = code.decoder(start) else { return false };
    for instruction in decoder.into_iter().take(PROBE_LENGTH) {
        let flow = Flow::of(&instruction);
        let stays_in_code = || {
            code.image.offset_of(instruction.near_branch_target()).and_then(|to| code.marks_at(to)).is_some()
        };
        let is_direct = matches!(flow, Flow::Conditional | Flow::Jump | Flow::Call);
        if is_never_compiled(&instruction) || is_direct && !stays_in_code() {
            return false;
        }
        if !matches!(flow, Flow::Next | Flow::Conditional) {
            break;
        }
    }
    true
}

/// Instructions that data often decodes to and user programs do not hold.
fn is_never_compiled(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let is_two_zero_bytes = instruction.code() == iced_x86::Code::Add_rm8_r8
        && instruction.memory_base() == iced_x86::Register::RAX
        && instruction.op1_register() == iced_x86::Register::AL
        && instruction.len() == 2;
    instruction.is_invalid()
        || instruction.is_privileged()
        || is_two_zero_bytes
        || matches!(
            instruction.mnemonic(),
            Retf | Iretd | Int1 | Enter | Xlatb | Loope | Loopne | Sahf | Lahf
        )
}
