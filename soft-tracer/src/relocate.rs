//! Copying instructions that do not branch, and the straight stretches that they make.

use iced_x86::{Code as Opcode, Encoder, FlowControl, Instruction, Mnemonic, Register};
use ptfuzz_abi::context::reg::{RAX, RBX, RCX, RDI, RDX, RSI};
use ptfuzz_abi::layout::PAGE;

use crate::asm::{NOT_EQUAL, Reg};
use crate::fetch::Fetched;
use crate::indirect::DISPATCH_SPILLS;
use crate::translator::{Goal, Translator};
use crate::{Code, Recording};

/// Registers that need no REX prefix, which an instruction that names AH cannot have.
const BASES: [Reg; 6] = [RAX, RCX, RDX, RSI, RDI, RBX];

/// The most bytes of volatile code that one check covers.
const CHECKED_LEN: usize = 256;

const UD2: [u8; 2] = [0x0f, 0x0b];

impl Translator {
    /// Emits the code from `address` on, through branches along the heaviest known edges, until it meets code
    /// that is already there or an edge that no run has taken.
    pub(crate) fn trace(&mut self, code: &mut dyn Code, mut address: u64) {
        loop {
            if let Some(&existing) = self.translated.get(&address) {
                self.cache.code().jump(existing);
                return;
            }
            match self.stretch(code, address, 0) {
                Some(next) => address = next,
                None => return,
            }
        }
    }

    /// Emits one instruction, or one checked block of volatile code in its `version`th form, and returns the
    /// original address that the code after it must stand for.
    pub(crate) fn stretch(&mut self, code: &mut dyn Code, address: u64, version: u8) -> Option<u64> {
        let first = Fetched::at(code, address).filter(|_| !self.cache.is_full());
        let (Some(first), Some(region)) = (first, code.region(address)) else {
            self.cache.mark(address, 0);
            self.jump_to_stub(Goal::Code(address));
            return None;
        };
        self.translated.entry(address).or_insert(self.cache.here());
        if !region.volatile {
            return self.instruction(code, &first);
        }
        let mut bytes = first.bytes().to_vec();
        let mut block = vec![first];
        while block[block.len() - 1].instruction.flow_control() == FlowControl::Next
            && bytes.len() < CHECKED_LEN
        {
            let Some(next) = Fetched::at(code, address + bytes.len() as u64) else { break };
            bytes.extend(next.bytes());
            block.push(next);
        }
        self.check_content(address, &bytes, version);
        block.iter().try_fold(address, |_, fetched| self.instruction(code, fetched))
    }

    /// Emits a check that `address` still holds `bytes`, which leads to the next version where it does not.
    fn check_content(&mut self, address: u64, bytes: &[u8], version: u8) {
        let mut stub = self.cache.stubs();
        let changed = stub.here();
        stub.restore_flags();
        stub.reload(RAX);
        stub.reload(RCX);
        let onward = stub.jump(0);
        self.link_later(onward, Goal::Version { address, version: version + 1 });

        let mut out = self.cache.code();
        out.spill(RAX);
        out.spill(RCX);
        out.save_flags();
        out.load_constant(RCX, address);
        let (dwords, rest) = bytes.split_at(bytes.len() & !3);
        let mut offset = 0;
        for expected in dwords.chunks(4).chain(rest.chunks(1)) {
            // The code may have been unmapped, and then this is where the target faults.
            if offset == 0 {
                self.cache.mark(address, 1 << RAX | 1 << RCX);
            }
            let mut out = self.cache.code();
            out.compare_memory(RCX, offset, expected);
            out.jump_if(NOT_EQUAL, changed);
            offset += expected.len() as i32;
        }
        self.leave_dispatch(Default::default(), DISPATCH_SPILLS);
    }

    fn instruction(&mut self, code: &mut dyn Code, fetched: &Fetched) -> Option<u64> {
        let instruction = &fetched.instruction;
        self.cache.mark(instruction.ip(), 0);
        if instruction.is_invalid() {
            self.cache.code().bytes(&UD2);
            return None;
        }
        self.has_linked_regions |= leaves_region(code, instruction);
        if self.recording == Recording::Comparisons {
            self.log_operands(code, instruction);
        }
        if instruction.flow_control() != FlowControl::Next {
            return self.branch(code, fetched);
        }
        if !matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Endbr64) {
            self.copy(code, fetched);
        }
        Some(instruction.next_ip())
    }

    /// Emits an instruction that has the same effect as the original, wherever the cache lies.
    pub(crate) fn copy(&mut self, code: &mut dyn Code, fetched: &Fetched) {
        let instruction = &fetched.instruction;
        if !instruction.is_ip_rel_memory_operand() {
            return self.cache.code().bytes(fetched.bytes());
        }
        let operand = instruction.ip_rel_memory_address();
        if let Some(displacement) = self.displacement_to(operand, instruction.len()) {
            let (before, after) = fetched.bytes().split_at(fetched.displacement_at);
            let mut out = self.cache.code();
            out.bytes(before);
            out.bytes(&displacement.to_le_bytes());
            return out.bytes(&after[4..]);
        }
        if instruction.code() == Opcode::Lea_r64_m {
            return self.cache.code().load_constant(instruction.op0_register().number(), operand);
        }

        let dead = self.liveness.dead_at(code, instruction.ip());
        let free = BASES.into_iter().find(|&reg| dead.register(reg));
        let base = free
            .or_else(|| BASES.into_iter().find(|&reg| !self.liveness.uses(instruction, reg)))
            .expect("no instruction uses six general registers");
        if free.is_none() {
            self.cache.code().spill(base);
        }
        self.cache.code().load_constant(base, operand);
        self.cache.mark(instruction.ip(), if free.is_none() { 1 << base } else { 0 });
        self.encode(&with_base(*instruction, base));
        if free.is_none() {
            self.cache.code().reload(base);
        }
    }

    /// The displacement by which an instruction of `len` bytes, emitted next, reaches `address`.
    pub(crate) fn displacement_to(&self, address: u64, len: usize) -> Option<i32> {
        i32::try_from(address.wrapping_sub(self.cache.here() + len as u64) as i64).ok()
    }

    pub(crate) fn encode(&mut self, instruction: &Instruction) {
        let mut encoder = Encoder::new(64);
        match encoder.encode(instruction, self.cache.here()) {
            Ok(_) => self.cache.code().bytes(&encoder.take_buffer()),
            Err(_) => self.cache.code().bytes(&UD2),
        }
    }
}

/// Whether the next instruction may be another region's without a dispatch.
fn leaves_region(code: &mut dyn Code, instruction: &Instruction) -> bool {
    let goes_on = matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch);
    let (from, page) = (instruction.ip(), |address: u64| address / PAGE as u64);
    let mut region = |address| code.region(address).map(|region| region.start);
    [goes_on.then_some(instruction.next_ip()), Some(instruction.near_branch_target()).filter(|&to| to != 0)]
        .into_iter()
        .flatten()
        .any(|to| page(to) != page(from) && region(to) != region(from))
}

/// The instruction with `[base]` as its memory operand.
pub fn with_base(mut instruction: Instruction, base: Reg) -> Instruction {
    instruction.set_memory_base(Register::RAX + base as u32);
    instruction.set_memory_displacement64(0);
    instruction.set_memory_displ_size(0);
    instruction
}
