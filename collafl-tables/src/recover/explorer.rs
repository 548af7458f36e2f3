//! Recursive descent: decodes everything that execution can reach from a given place.

use std::collections::VecDeque;

use iced_x86::{Instruction, Mnemonic, OpKind};

use super::code::{BLOCK, Code, DECODED, FUNCTION, Flow, INSTRUCTION};
use super::jump_table::JumpTable;
use super::trail::{Origin, Run, Trail};
use crate::elf::Pointers;

/// Work on jump tables is limited to this plus a share for each byte of code, so that a crafted file, with every
/// jump going through one huge table, cannot take quadratic time or memory.
const BASE_BUDGET: usize = 1 << 18;

/// The state of the search through one module.
pub struct Explorer<'a> {
    pub code: Code<'a>,
    /// (branch, destination), in no order and with repeats.
    pub edges: Vec<(u32, u32)>,
    /// Places whose address the code takes.
    pub references: Vec<u32>,
    pointers: &'a Pointers<'a>,
    /// Jumps whose table has no known length.
    open_tables: Vec<(u32, JumpTable)>,
    functions: Vec<u32>,
    /// What is left of the current function. Code after a call waits longest: the callee may never return, and
    /// a trail through it would then be false.
    pending: VecDeque<Run>,
    runs: Vec<Run>,
    trail_budget: usize,
    entry_budget: usize,
}

impl<'a> Explorer<'a> {
    pub fn new(code: Code<'a>, pointers: &'a Pointers<'a>) -> Self {
        Self {
            edges: Vec::new(),
            references: Vec::new(),
            pointers,
            open_tables: Vec::new(),
            functions: Vec::new(),
            pending: VecDeque::new(),
            runs: Vec::new(),
            trail_budget: BASE_BUDGET + code.size(),
            entry_budget: BASE_BUDGET + code.size() / 2,
            code,
        }
    }

    /// Notes a function for [`Self::explore`].
    pub fn add_function(&mut self, start: u32) {
        if self.code.mark(start, FUNCTION | BLOCK).is_some_and(|before| before & FUNCTION == 0) {
            self.functions.push(start);
        }
    }

    /// Decodes the noted functions and all that they call.
    pub fn explore(&mut self) {
        while let Some(start) = self.functions.pop() {
            self.runs.clear();
            self.pending.push_back(Run { start, reached_from: None });
            while let Some(run) = self.pending.pop_front() {
                self.decode(run);
            }
        }
    }

    /// Reads the tables that have no range check. By now their cases have been decoded as gaps and the start of
    /// whatever follows each table is among the references, which together show where a table ends.
    pub fn close_open_tables(&mut self) {
        self.references.sort_unstable();
        for (jump, table) in std::mem::take(&mut self.open_tables) {
            let next = self.references.partition_point(|&reference| reference <= table.start);
            let end = self.references.get(next).copied().unwrap_or(u32::MAX);
            for destination in self.read_table(table, end, INSTRUCTION) {
                self.code.mark(destination, BLOCK);
                self.edges.push((jump, destination));
            }
        }
    }

    /// Decodes straight on, through conditional branches, to a jump, a call or code that is known already.
    fn decode(&mut self, run: Run) -> Option<()> {
        let (piece, mut position) = self.code.locate(run.start)?;
        if self.code.marks[piece][position] & INSTRUCTION != 0 {
            return None;
        }
        let mut decoder = self.code.decoder(run.start)?;
        let mut here = Origin { run: self.runs.len() as u32, instruction: run.start };
        self.runs.push(run);
        let mut instruction = Instruction::default();
        loop {
            decoder.decode_out(&mut instruction);
            if instruction.is_invalid() {
                return None;
            }
            let marks = &mut self.code.marks[piece][position..][..instruction.len()];
            marks.iter_mut().for_each(|byte| *byte |= DECODED);
            marks[0] |= INSTRUCTION;
            position += instruction.len();
            let next = here.instruction + instruction.len() as u32;
            if !self.follow(&instruction, here, next) {
                return None;
            }
            let marks = self.code.marks[piece].get_mut(position)?;
            if *marks & (INSTRUCTION | FUNCTION) != 0 {
                *marks |= BLOCK;
                return None;
            }
            here.instruction = next;
        }
    }

    /// Records where an instruction leads, and tells whether the run goes on at `next`.
    fn follow(&mut self, instruction: &Instruction, here: Origin, next: u32) -> bool {
        let image = self.code.image;
        let target = || image.offset_of(instruction.near_branch_target());
        match Flow::of(instruction) {
            Flow::Next => {
                self.note_reference(instruction);
                return true;
            }
            Flow::Conditional => {
                if let Some(target) = target() {
                    self.edges.push((here.instruction, target));
                    self.branch_to(target, here);
                }
                self.edges.push((here.instruction, next));
                self.code.mark(next, BLOCK);
                return true;
            }
            Flow::Jump => target().into_iter().for_each(|target| self.branch_to(target, here)),
            Flow::IndirectJump => self.follow_table(here),
            flow @ (Flow::Call | Flow::IndirectCall) => {
                if let (Flow::Call, Some(callee)) = (flow, target()) {
                    self.add_function(callee);
                }
                if self.starts_new_block(next) {
                    self.pending.push_back(Run { start: next, reached_from: Some(here) });
                }
            }
            Flow::Stop => {}
        }
        false
    }

    fn branch_to(&mut self, start: u32, from: Origin) {
        if self.starts_new_block(start) {
            self.pending.push_front(Run { start, reached_from: Some(from) });
        }
    }

    /// Marks a block's start, and tells whether the current function has to decode it.
    fn starts_new_block(&mut self, start: u32) -> bool {
        self.code.mark(start, BLOCK).is_some_and(|before| before & (INSTRUCTION | FUNCTION) == 0)
    }

    fn note_reference(&mut self, instruction: &Instruction) {
        let image = self.code.image;
        let address = match (instruction.mnemonic(), instruction.op1_kind()) {
            (Mnemonic::Lea, _) if instruction.is_ip_rel_memory_operand() => {
                instruction.ip_rel_memory_address()
            }
            (Mnemonic::Mov, OpKind::Immediate32 | OpKind::Immediate32to64) if image.is_fixed() => {
                instruction.immediate(1)
            }
            _ => return,
        };
        self.references.extend(image.offset_of(address));
    }

    fn follow_table(&mut self, jump: Origin) {
        let mut trail = Trail::new(&self.code, &self.runs, jump, &mut self.trail_budget);
        let Some(table) = JumpTable::behind(&mut trail, self.code.image) else { return };
        self.references.push(table.start);
        if table.len.is_none() {
            self.open_tables.push((jump.instruction, table));
            return;
        }
        for destination in self.read_table(table, u32::MAX, 0) {
            self.edges.push((jump.instruction, destination));
            self.branch_to(destination, jump);
        }
    }

    /// The table's destinations, up to `end` or the first that is not code with the `required` marks.
    fn read_table(&mut self, table: JumpTable, end: u32, required: u8) -> Vec<u32> {
        let destinations: Vec<_> = (table.destinations(self.code.image, self.pointers, end))
            .take_while(|&to| self.code.marks_at(to).is_some_and(|marks| marks & required == required))
            .take(self.entry_budget)
            .collect();
        self.entry_budget -= destinations.len();
        destinations
    }
}
