//! Recursive descent: decodes everything that execution can reach from a given place.

use std::collections::VecDeque;
use std::ops::Range;

use hashbrown::HashSet;
use iced_x86::{Instruction, Mnemonic, OpKind};

use super::code::{BLOCK, Code, DECODED, FUNCTION, Flow, INSTRUCTION, LAST, MEMORY};
use super::constants::Mention;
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
    /// (direct jump or call, destination).
    pub transfers: Vec<(u32, u32)>,
    /// (instruction, what it names).
    pub mentions: Vec<(u32, Mention)>,
    pointers: &'a Pointers<'a>,
    /// Sorted by start.
    frames: &'a [Range<u32>],
    /// Jumps whose table has no known length.
    open_tables: Vec<(Origin, JumpTable)>,
    table_starts: HashSet<u32>,
    functions: Vec<u32>,
    /// What is left of the current function. Code after a call waits: the callee may never return, and
    /// a trail through it would then be false.
    pending: VecDeque<Run>,
    /// Code after a call and padding, which is most often the sign of such a callee.
    doubtful: VecDeque<Run>,
    runs: Vec<Run>,
    trail_budget: usize,
    entry_budget: usize,
}

impl<'a> Explorer<'a> {
    pub fn new(code: Code<'a>, pointers: &'a Pointers<'a>, frames: &'a [Range<u32>]) -> Self {
        Self {
            edges: Vec::new(),
            references: Vec::new(),
            transfers: Vec::new(),
            mentions: Vec::new(),
            pointers,
            frames,
            open_tables: Vec::new(),
            table_starts: HashSet::new(),
            functions: Vec::new(),
            pending: VecDeque::new(),
            doubtful: VecDeque::new(),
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
            let mut entered = self.open_tables.len();
            self.pending.push_back(Run { start, reached_from: None });
            self.decode_pending();
            while let Some(&(jump, table)) = self.open_tables.get(entered) {
                self.enter_open_table(jump, table);
                entered += 1;
            }
        }
    }

    fn decode_pending(&mut self) {
        while let Some(run) = self.pending.pop_front().or_else(|| self.doubtful.pop_front()) {
            self.decode(run);
        }
    }

    /// Decodes the cases of a table of unknown length that lie in the jump's own function, which gives the switches
    /// within them a trail. Case by case, because one of those may own the table that ends this one.
    fn enter_open_table(&mut self, jump: Origin, table: JumpTable) {
        let frame = self.frames.partition_point(|frame| frame.start <= jump.instruction).checked_sub(1);
        let frame = frame.map_or(0..0, |frame| self.frames[frame].clone());
        for (place, case) in table.entries(self.code.image, self.pointers) {
            let is_next_table = place != table.start && self.table_starts.contains(&place);
            let splits_instruction =
                self.code.marks_at(case).unwrap_or(DECODED) & (DECODED | INSTRUCTION) == DECODED;
            if is_next_table || splits_instruction || !frame.contains(&case) || self.entry_budget == 0 {
                return;
            }
            self.entry_budget -= 1;
            self.pending.push_back(Run { start: case, reached_from: Some(jump) });
            self.code.mark(case, BLOCK);
            self.decode_pending();
        }
    }

    /// Makes the edges of tables of unknown length. By now their cases have been decoded and the start of whatever
    /// follows each table is among the references, which together show where a table ends.
    pub fn close_open_tables(&mut self) {
        self.references.sort_unstable();
        for (jump, table) in std::mem::take(&mut self.open_tables) {
            let next = self.references.partition_point(|&reference| reference <= table.start);
            let end = self.references.get(next).copied().unwrap_or(u32::MAX);
            for destination in self.read_table(table, end, INSTRUCTION) {
                self.code.mark(destination, BLOCK);
                self.edges.push((jump.instruction, destination));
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
            marks[0] |= marks_of(&instruction);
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
                self.note_constant(instruction, here.instruction);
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
            Flow::Jump => {
                if let Some(target) = target() {
                    self.transfers.push((here.instruction, target));
                    self.branch_to(target, here);
                }
            }
            Flow::IndirectJump => self.follow_table(here),
            flow @ (Flow::Call | Flow::IndirectCall) => {
                if let (Flow::Call, Some(callee)) = (flow, target()) {
                    self.transfers.push((here.instruction, callee));
                    self.add_function(callee);
                }
                if self.starts_new_block(next) {
                    let is_padded = self.code.after_padding(next) != next;
                    let queue = if is_padded { &mut self.doubtful } else { &mut self.pending };
                    queue.push_back(Run { start: next, reached_from: Some(here) });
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

    fn note_constant(&mut self, instruction: &Instruction, at: u32) {
        let image = self.code.image;
        let address = match (instruction.mnemonic(), instruction.op1_kind()) {
            (Mnemonic::Lea, _) if instruction.is_ip_rel_memory_operand() => {
                instruction.ip_rel_memory_address()
            }
            (Mnemonic::Mov, OpKind::Immediate32 | OpKind::Immediate32to64) if image.is_fixed() => {
                instruction.immediate(1)
            }
            _ => return self.mentions.extend(Mention::number_in(instruction).map(|number| (at, number))),
        };
        if let Some(place) = image.offset_of(address) {
            self.references.push(place);
            self.mentions.push((at, Mention::Place(place)));
        }
    }

    fn follow_table(&mut self, jump: Origin) {
        let mut trail = Trail::new(&self.code, &self.runs, jump, &mut self.trail_budget);
        let Some(table) = JumpTable::behind(&mut trail, self.code.image) else { return };
        self.references.push(table.start);
        self.table_starts.insert(table.start);
        if table.len.is_none() {
            self.open_tables.push((jump, table));
            return;
        }
        for destination in self.read_table(table, u32::MAX, 0) {
            self.edges.push((jump.instruction, destination));
            self.branch_to(destination, jump);
        }
    }

    /// The table's destinations, up to `end` or the first that is not code with the `required` marks.
    fn read_table(&mut self, table: JumpTable, end: u32, required: u8) -> Vec<u32> {
        let is_case = |to| self.code.marks_at(to).is_some_and(|marks| marks & required == required);
        let destinations: Vec<_> = (table.entries(self.code.image, self.pointers))
            .map_while(|(place, to)| (place < end && is_case(to)).then_some(to))
            .take(self.entry_budget)
            .collect();
        self.entry_budget -= destinations.len();
        destinations
    }
}

/// The flags for an instruction's first byte.
fn marks_of(instruction: &Instruction) -> u8 {
    let accesses_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop)
        || instruction.is_string_instruction();
    let goes_on = matches!(Flow::of(instruction), Flow::Next | Flow::Call | Flow::IndirectCall);
    INSTRUCTION | if accesses_memory { MEMORY } else { 0 } | if goes_on { 0 } else { LAST }
}
