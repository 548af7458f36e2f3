//! Returns and indirect branches, which find their translated destination at run time.
//!
//! During such a *dispatch* RAX and RCX are spilled, RCX holds the original destination and AX the flags. A return
//! leaves RCX alone unless its guesses fail: a value that every call and return passed through memory would make one
//! chain of slow loads.
//! Each guess at the destination is checked where it lands, and a wrong one moves on:
//!
//! 1. A branch with few usual destinations compares with those in line. For such a return, the call has only
//!    pushed its address and gone on into the callee.
//! 2. Any other return looks its address up in the return table and executes a real `ret` to the landing after
//!    the call, which the processor predicts. That compares with the heaviest of the returns that lead there.
//! 3. The edge table, hashed by branch and destination, leads to a chain of landings.
//! 4. The chain ends in the agent, which asks the translator for one more landing.

use iced_x86::{Code as Opcode, Instruction, OpKind, Register};
use ptfuzz_abi::context::reg::{RAX, RCX, RSP};

use crate::asm::{Cell, NOT_EQUAL, Patch, Reg, Width};
use crate::graph::{ANYWHERE, EdgeId, Probe, ProbeKind};
use crate::liveness::Dead;
use crate::lookup::{EDGE_ENTRY, RETURN_ENTRY};
use crate::relocate::with_base;
use crate::translator::{Goal, Translator};
use crate::{Code, Recording};

/// How many of the returns to one address are told apart without the edge table.
const GUESSED_RETURNS: usize = 4;

pub const DISPATCH_SPILLS: &[Reg] = &[RAX, RCX];

const LOAD_AL_FROM_ADDRESS: u8 = 0xa0;

impl Translator {
    pub(crate) fn indirect_jump(&mut self, code: &mut dyn Code, instruction: &Instruction) -> Option<u64> {
        self.load_destination(instruction, instruction.ip());
        self.cache.code().spill(RAX);
        self.dispatch(code, instruction.ip())
    }

    /// `branch` names the destination. It is the `call` itself, or the jump of the stub that this calls.
    pub(crate) fn indirect_call(
        &mut self,
        code: &mut dyn Code,
        call: &Instruction,
        branch: &Instruction,
    ) -> Option<u64> {
        self.load_destination(branch, call.ip());
        self.cache.mark(call.ip(), 1 << RCX);
        if self.graph.is_guessed_return_address(call.next_ip()) {
            self.push_constant(call.next_ip());
            self.cache.code().spill(RAX);
            return self.dispatch(code, branch.ip());
        }
        let patch = self.cache.code().call(0);
        let goal = Goal::CallDispatch { from: branch.ip(), return_address: call.next_ip() };
        self.link_soon(patch, goal, self.weight);
        self.return_landing(code, call.next_ip())
    }

    /// The second half of an indirect call.
    pub(crate) fn call_dispatch(
        &mut self,
        code: &mut dyn Code,
        from: u64,
        return_address: u64,
    ) -> Option<u64> {
        let mut out = self.cache.code();
        out.spill(RAX);
        out.load_constant(RAX, return_address);
        out.store(RSP, 0, RAX);
        self.dispatch(code, from)
    }

    /// Spills RCX and loads the branch's operand into it. A fault in that is put down to `origin`.
    fn load_destination(&mut self, branch: &Instruction, origin: u64) {
        self.cache.code().spill(RCX);
        let mut load = *branch;
        load.set_code(Opcode::Mov_r64_rm64);
        load.set_has_repne_prefix(false);
        load.set_op1_kind(branch.op0_kind());
        load.set_op1_register(branch.op0_register());
        load.set_op0_kind(OpKind::Register);
        load.set_op0_register(Register::RCX);
        // The load may be a few bytes longer or shorter than the branch.
        let reaches = |len| self.displacement_to(branch.ip_rel_memory_address(), len).is_some();
        if branch.is_ip_rel_memory_operand() && !(reaches(0) && reaches(15)) {
            self.cache.code().load_constant(RCX, branch.ip_rel_memory_address());
            load = with_base(load, RCX);
        }
        self.cache.mark(origin, 1 << RCX);
        self.encode(&load);
    }

    /// Goes from the indirect branch at `from` to the destination in RCX, with RAX and RCX spilled.
    fn dispatch(&mut self, code: &mut dyn Code, from: u64) -> Option<u64> {
        self.cache.code().save_flags();
        self.land_soon(&self.graph.unguessed(from));
        self.guess_destination(code, from, ProbeKind::Indirect, 0)
    }

    /// Emits the check for the `rank`th guess of the branch at `from`, or after the last the way through a table.
    pub(crate) fn guess_destination(
        &mut self,
        code: &mut dyn Code,
        from: u64,
        kind: ProbeKind,
        rank: usize,
    ) -> Option<u64> {
        let is_return = kind == ProbeKind::Return;
        let Some(edge) = self.graph.guess(from, rank) else {
            if is_return {
                self.cache.code().restore_flags();
                self.predicted_return(code, from);
            } else {
                self.look_up_edge(from);
            }
            return None;
        };
        let to = self.graph.edges[edge].what.to;
        let otherwise = if is_return { self.pop_if_equal(to) } else { self.expect_destination(to, 0) };
        let weight = self.graph.weight_after(from, edge);
        self.link_soon(otherwise, Goal::Destination { from, kind, rank: rank + 1 }, weight);
        Some(self.arrive(code, edge, if is_return { &[RAX] } else { DISPATCH_SPILLS }))
    }

    fn look_up_edge(&mut self, from: u64) {
        let site = self.graph.site_number(from, ProbeKind::Indirect);
        let mut out = self.cache.code();
        out.set_cell(Cell::SITE, site);
        out.store_cell(Width::Qword, Cell::TARGET, RCX);
        out.advance(Width::Dword, RCX, site as i32);
        out.low_word(RCX, RCX);
        out.jump_through(EDGE_ENTRY);
    }

    pub(crate) fn ret(&mut self, code: &mut dyn Code, instruction: &Instruction) -> Option<u64> {
        let from = instruction.ip();
        self.cache.code().spill(RAX);
        if instruction.code() == Opcode::Retnq_imm16 {
            self.cache.code().spill(RCX);
            self.cache.mark(from, 0);
            let mut out = self.cache.code();
            out.load(RCX, RSP);
            out.advance(Width::Qword, RSP, instruction.stack_pointer_increment());
            return self.dispatch(code, from);
        }
        if self.graph.guess(from, 0).is_none() {
            self.predicted_return(code, from);
            return None;
        }
        self.cache.code().save_flags();
        self.cache.mark(from, 1 << RAX);
        self.guess_destination(code, from, ProbeKind::Return, 0)
    }

    /// Returns with a real `ret`. RAX is spilled.
    fn predicted_return(&mut self, code: &mut dyn Code, from: u64) {
        let covered = code.region(from).is_some_and(|region| region.covered);
        let site = self.graph.site_number(if covered { from } else { ANYWHERE }, ProbeKind::Return);
        self.cache.mark(from, 1 << RAX);
        let mut out = self.cache.code();
        out.load(RAX, RSP);
        out.store_cell(Width::Qword, Cell::TARGET, RAX);
        out.low_word(RAX, RAX);
        out.load_cell(Width::Qword, RAX, RETURN_ENTRY);
        out.store(RSP, 0, RAX);
        out.set_cell(Cell::SITE, site);
        out.save_flags();
        out.ret();
    }

    /// Emits the code after a call, where the return to `address` lands.
    pub(crate) fn return_landing(&mut self, code: &mut dyn Code, address: u64) -> Option<u64> {
        let stray = self.lookup.stray_return;
        let edges = self.graph.returns_to(address);
        if !self.lookup.claim_return(address, self.cache.here()) || edges.is_empty() {
            self.cache.code().jump(stray);
            self.land_soon(&edges);
            return None;
        }
        let mut out = self.cache.code();
        out.compare_cell(Cell::TARGET, address as u32);
        out.jump_if(NOT_EQUAL, stray);
        out.compare_cell(Cell::TARGET_HIGH, (address >> 32) as u32);
        let end = out.here();
        out.jump_if(NOT_EQUAL, stray);
        self.cache.note_expected(address, end);
        Some(self.guess_return(code, address, 0))
    }

    /// Emits the check for the `rank`th heaviest return to `address`, and its arrival.
    pub(crate) fn guess_return(&mut self, code: &mut dyn Code, address: u64, rank: usize) -> u64 {
        let edges = &self.graph.returns_to(address)[rank..];
        let Probe { from, kind, to_covered, .. } = self.graph.edges[edges[0]].what;
        if to_covered || self.recording == Recording::Log {
            let site = self.graph.site_number(from, kind);
            let otherwise = self.expect_site(site, self.lookup.stray_return);
            match edges.get(1).filter(|_| rank + 1 < GUESSED_RETURNS) {
                Some(&next) => {
                    self.graph.edges[next].placed = true;
                    self.link_soon(
                        otherwise,
                        Goal::Return { address, rank: rank + 1 },
                        self.graph.edges[next].weight,
                    );
                }
                None => self.land_soon(&edges[1..]),
            }
        } else {
            edges.iter().for_each(|&edge| self.graph.edges[edge].placed = true);
        }
        // Dead stack must hold what it would natively, or a read of uninitialised memory behaves otherwise.
        self.push_constant(address);
        self.cache.code().advance(Width::Qword, RSP, 8);
        self.arrive(code, edges[0], &[RAX])
    }

    /// Emits a landing in the edge table.
    pub(crate) fn edge_landing(&mut self, code: &mut dyn Code, edge: EdgeId) -> u64 {
        let Probe { from, to, kind, .. } = self.graph.edges[edge].what;
        let site = self.graph.site_number(from, kind);
        let next = self.lookup.push_edge(site, to, self.cache.here());
        self.cache.code().load_cell(Width::Qword, RCX, Cell::TARGET);
        self.expect_destination(to, next);
        if self.checks_sites {
            self.expect_site(site, next);
        }
        self.arrive(code, edge, DISPATCH_SPILLS)
    }

    pub(crate) fn push_constant(&mut self, value: u64) {
        let constant = self.cache.constant(value);
        self.cache.code().push_from(constant);
    }

    fn expect_destination(&mut self, to: u64, otherwise: u64) -> Patch {
        let constant = self.cache.constant(to);
        self.cache.note_expected(to, constant + 8);
        let mut out = self.cache.code();
        out.compare_at(RCX, constant);
        out.jump_if(NOT_EQUAL, otherwise)
    }

    /// Takes `address` off the stack, or else jumps.
    fn pop_if_equal(&mut self, address: u64) -> Patch {
        let (mut out, bytes) = (self.cache.code(), address.to_le_bytes());
        out.compare_memory(RSP, 0, &bytes[..4]);
        let (first_jump, patch) = (out.here(), out.jump_if(NOT_EQUAL, 0));
        out.compare_memory(RSP, 4, &bytes[4..]);
        let end = out.here();
        // By way of the first, so that there is one place to patch.
        out.jump_if(NOT_EQUAL, first_jump);
        out.advance(Width::Qword, RSP, 8);
        self.cache.note_expected(address, end);
        patch
    }

    fn expect_site(&mut self, site: u32, otherwise: u64) -> Patch {
        let mut out = self.cache.code();
        out.compare_cell(Cell::SITE, site);
        out.jump_if(NOT_EQUAL, otherwise)
    }

    /// Ends a dispatch that has found its edge, and returns the original destination.
    fn arrive(&mut self, code: &mut dyn Code, edge: EdgeId, spilled: &[Reg]) -> u64 {
        let to = self.graph.edges[edge].what.to;
        self.take_edge(edge, Dead::during_dispatch(spilled));
        let dead = self.liveness.dead_at(code, to);
        self.leave_dispatch(dead, spilled);
        if code.region(to).is_some_and(|region| region.removable) {
            // Faults as the branch would, if the code has gone.
            self.cache.code().spill(RAX);
            self.cache.mark(to, 1 << RAX);
            let mut out = self.cache.code();
            out.bytes(&[LOAD_AL_FROM_ADDRESS]);
            out.bytes(&to.to_le_bytes());
            out.reload(RAX);
        }
        to
    }

    /// Brings back as much of the flags and the `spilled` registers as matters.
    pub(crate) fn leave_dispatch(&mut self, dead: Dead, spilled: &[Reg]) {
        let mut out = self.cache.code();
        if !dead.flags() {
            out.restore_flags();
        }
        for &reg in spilled {
            if !dead.register(reg) {
                out.reload(reg);
            }
        }
    }
}
