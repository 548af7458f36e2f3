//! Direct branches, system calls, and the probes on edges.

use iced_x86::{Code as Opcode, FlowControl, Instruction};
use ptfuzz_abi::context::reg::{R11, RAX, RCX};
use ptfuzz_abi::layout::{COUNTERS, PROBE_LOG};

use crate::asm::{Cell, Width};
use crate::fetch::Fetched;
use crate::graph::{EdgeId, ProbeKind};
use crate::liveness::Dead;
use crate::translator::{Goal, Translator};
use crate::{Code, Recording};

/// One way out of a conditional branch.
#[derive(Clone, Copy)]
struct Way {
    to: u64,
    kind: ProbeKind,
    edge: Option<EdgeId>,
}

impl Translator {
    /// Emits any instruction that transfers control, and returns the original address that comes next.
    pub(crate) fn branch(&mut self, code: &mut dyn Code, fetched: &Fetched) -> Option<u64> {
        let instruction = &fetched.instruction;
        match instruction.code() {
            _ if instruction.is_jmp_short_or_near() => Some(instruction.near_branch_target()),
            _ if instruction.flow_control() == FlowControl::ConditionalBranch => {
                self.conditional(code, fetched)
            }
            Opcode::Call_rel32_64 => self.direct_call(code, instruction),
            Opcode::Call_rm64 => self.indirect_call(code, instruction, instruction),
            Opcode::Jmp_rm64 => self.indirect_jump(code, instruction),
            Opcode::Retnq | Opcode::Retnq_imm16 => self.ret(code, instruction),
            Opcode::Syscall => self.syscall(code, instruction),
            // A transaction may always abort, and the agent could not work inside one.
            Opcode::Xbegin_rel16 | Opcode::Xbegin_rel32 => {
                self.cache.code().load_constant(RAX, 0);
                Some(instruction.near_branch_target())
            }
            // Traps, and far transfers, which leave the cache until the next system call.
            _ => {
                self.copy(code, fetched);
                self.cache.mark(instruction.next_ip(), 0);
                self.jump_to_stub(Goal::Code(instruction.next_ip()));
                None
            }
        }
    }

    fn conditional(&mut self, code: &mut dyn Code, fetched: &Fetched) -> Option<u64> {
        let instruction = &fetched.instruction;
        let from = instruction.ip();
        let way = |to, kind| Way { to, kind, edge: self.graph.find(from, to) };
        let mut near = way(instruction.next_ip(), ProbeKind::NotTaken);
        let mut far = way(instruction.near_branch_target(), ProbeKind::Taken);

        let patch = if instruction.is_jcc_short_or_near() {
            let mut condition = instruction.condition_code() as u8 - 1;
            if self.should_fall_into(far, near) {
                (near, far) = (far, near);
                condition ^= 1;
            }
            self.cache.code().jump_if(condition, 0)
        } else {
            // `loop` and `jrcxz` reach only 127 bytes: hop to a long jump, which the other way skips.
            let mut out = self.cache.code();
            out.bytes(&fetched.bytes()[..instruction.len() - 1]);
            out.bytes(&[2, 0xeb, 5]);
            out.jump(0)
        };
        let goal = |way: Way| Goal::Edge { from, to: way.to, kind: way.kind };
        match far.edge {
            Some(edge) => self.link_soon(patch, goal(far), self.graph.edges[edge].weight),
            None => self.link_later(patch, goal(far)),
        }
        let Some(edge) = near.edge else {
            self.jump_to_stub(goal(near));
            return None;
        };
        let dead = self.dead_for_probe(code, edge);
        self.take_edge(edge, dead);
        Some(near.to)
    }

    /// Whether `way` rather than `other` should come straight after their branch.
    fn should_fall_into(&self, way: Way, other: Way) -> bool {
        // An edge with nothing left to emit is best taken by the conditional jump itself.
        let merit = |way: Way| match way.edge {
            Some(edge) if self.shortcut(edge).is_some() => -2.0,
            Some(edge) => self.graph.edges[edge].weight,
            None => -1.0,
        };
        merit(way) > merit(other)
    }

    /// Where an edge leads, if it has no probe and its destination is translated.
    pub(crate) fn shortcut(&self, edge: EdgeId) -> Option<u64> {
        let existing = self.translated.get(&self.graph.edges[edge].what.to).copied();
        existing.filter(|_| !self.graph.wants_probe(edge, self.recording))
    }

    /// What the probe on `edge` may overwrite.
    pub(crate) fn dead_for_probe(&mut self, code: &mut dyn Code, edge: EdgeId) -> Dead {
        if !self.graph.wants_probe(edge, self.recording) {
            return Dead::default();
        }
        self.liveness.dead_at(code, self.graph.edges[edge].what.to)
    }

    /// Emits the edge's probe, if it has one.
    pub(crate) fn take_edge(&mut self, edge: EdgeId, dead: Dead) {
        self.graph.edges[edge].placed = true;
        self.weight = self.graph.edges[edge].weight;
        if !self.graph.wants_probe(edge, self.recording) {
            return;
        }
        let probe = self.graph.probe(edge);
        let counter = Cell::Near(COUNTERS, 4 * probe as usize);
        let mut out = self.cache.code();
        if self.recording == Recording::Count && dead.flags_but_carry() {
            return out.increment_cell(counter);
        }
        // The agent finds the log's position in RCX when the log overflows.
        let free = dead.any_register().filter(|&reg| self.recording == Recording::Count || reg == RCX);
        let reg = free.unwrap_or(if self.recording == Recording::Count { R11 } else { RCX });
        if free.is_none() {
            out.spill(reg);
        }
        let cell = if self.recording == Recording::Count { counter } else { Cell::LOGGED };
        out.load_cell(Width::Dword, reg, cell);
        if self.recording == Recording::Log {
            out.set_cell(Cell::Element(PROBE_LOG.offset, reg, 2), probe);
        }
        out.advance(Width::Dword, reg, 1);
        out.store_cell(Width::Dword, cell, reg);
        if free.is_none() {
            out.reload(reg);
        }
    }

    /// A real `call` keeps the processor's return predictor paired; the callee's entry then puts the original
    /// return address in place of the one that it pushed. Returns that guess their destination need no pairing.
    fn direct_call(&mut self, code: &mut dyn Code, call: &Instruction) -> Option<u64> {
        let (address, return_address) = (call.near_branch_target(), call.next_ip());
        // The log of comparisons takes a stub's jump for a site of its own.
        if let Some(jump) = stub_at(code, address).filter(|_| self.recording != Recording::Comparisons) {
            return self.indirect_call(code, call, &jump);
        }
        if self.graph.is_guessed_return_address(return_address) {
            self.push_constant(return_address);
            return Some(address);
        }
        let goal = match self.liveness.dead_at(code, address).any_register() {
            Some(carrier) => {
                self.cache.code().load_constant(carrier, return_address);
                Goal::Callee { address, carrier }
            }
            None => Goal::SoleCallee { address, return_address },
        };
        self.cache.mark(call.ip(), 0);
        let patch = self.cache.code().call(0);
        self.link_soon(patch, goal, self.weight);
        self.return_landing(code, return_address)
    }

    fn syscall(&mut self, code: &mut dyn Code, instruction: &Instruction) -> Option<u64> {
        if self.recording == Recording::Log {
            let edge = self.graph.find_or_add(code, instruction.ip(), 0, ProbeKind::Syscall);
            self.take_edge(edge, Dead::default());
        }
        let mut out = self.cache.code();
        out.load_constant(RCX, instruction.next_ip());
        out.jump_through(Cell::SYSCALL_ENTRY);
        None
    }
}

/// The jump through a fixed pointer, if that is all that the function at `address` does, as in a PLT.
fn stub_at(code: &mut dyn Code, address: u64) -> Option<Instruction> {
    code.region(address).filter(|region| !region.volatile)?;
    let mut first = Fetched::at(code, address)?.instruction;
    if first.code() == Opcode::Endbr64 {
        first = Fetched::at(code, first.next_ip())?.instruction;
    }
    (first.code() == Opcode::Jmp_rm64 && first.is_ip_rel_memory_operand()).then_some(first)
}
