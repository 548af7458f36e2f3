//! The instructions on one path that leads to a jump, read backwards.
//!
//! Compilers keep a jump table's address in the same register on every path to the jump, so the path by which the
//! jump was discovered is as good as any, and no data-flow analysis of the whole function is needed.

use iced_x86::{Instruction, InstructionInfoFactory, OpAccess, Register};

use super::code::{Code, Flow};

/// How far back a trail goes, in instructions. A table's address is often loaded before a long loop.
const MAX_LENGTH: usize = 4096;

/// Instructions that were decoded in a row, and how execution reached the first.
#[derive(Clone, Copy)]
pub struct Run {
    pub start: u32,
    pub reached_from: Option<Origin>,
}

/// An instruction within a run.
#[derive(Clone, Copy)]
pub struct Origin {
    pub run: u32,
    pub instruction: u32,
}

/// Step 0 is the jump, step 1 the instruction before it, and so on. Steps are decoded when first asked for.
pub struct Trail<'a> {
    code: &'a Code<'a>,
    runs: &'a [Run],
    unread: Option<Origin>,
    steps: Vec<Instruction>,
    info: InstructionInfoFactory,
    /// Instructions that may still be decoded, shared by all trails of a module.
    budget: &'a mut usize,
}

impl<'a> Trail<'a> {
    pub fn new(code: &'a Code<'a>, runs: &'a [Run], jump: Origin, budget: &'a mut usize) -> Self {
        Self {
            code,
            runs,
            unread: Some(jump),
            steps: Vec::new(),
            info: InstructionInfoFactory::new(),
            budget,
        }
    }

    pub fn step(&mut self, step: usize) -> Option<Instruction> {
        while step >= self.steps.len() && self.steps.len() < MAX_LENGTH {
            let origin = self.unread.take()?;
            let run = self.runs[origin.run as usize];
            let last = self.code.image.address_of(origin.instruction);
            let known = self.steps.len();
            let decoder = self.code.decoder(run.start)?;
            self.steps.extend(decoder.into_iter().take_while(|next| next.ip() <= last).take(*self.budget));
            *self.budget -= self.steps.len() - known;
            if *self.budget == 0 {
                self.steps.truncate(known);
                return None;
            }
            self.steps[known..].reverse();
            self.unread = run.reached_from;
        }
        self.steps.get(step).copied().filter(|_| step < MAX_LENGTH)
    }

    pub fn writes(&mut self, instruction: &Instruction, register: Register) -> bool {
        let register = register.full_register();
        // Only the result is taken as lost in a call: GCC keeps values in any register that the callee spares.
        if matches!(Flow::of(instruction), Flow::Call | Flow::IndirectCall) {
            return register == Register::RAX;
        }
        self.info.info(instruction).used_registers().iter().any(|used| {
            used.register().full_register() == register
                && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
        })
    }

    /// The instruction, with its step, that computed what `register` holds at `step`. Copies are seen through.
    pub fn source(&mut self, mut register: Register, mut step: usize) -> Option<(usize, Instruction)> {
        loop {
            step += 1;
            let instruction = self.step(step)?;
            if self.writes(&instruction, register) {
                match copied_register(&instruction) {
                    Some(original) => register = original,
                    None => return Some((step, instruction)),
                }
            }
        }
    }
}

/// The register that an instruction copies or widens.
pub fn copied_register(instruction: &Instruction) -> Option<Register> {
    use iced_x86::{Mnemonic::*, OpKind};
    match instruction.mnemonic() {
        Cdqe => Some(Register::RAX),
        Mov | Movzx | Movsx | Movsxd if instruction.op1_kind() == OpKind::Register => {
            Some(instruction.op1_register().full_register())
        }
        _ => None,
    }
}
