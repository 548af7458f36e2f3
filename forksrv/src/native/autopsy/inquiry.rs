//! The second run of a crash, which stops at the earlier moments that the first has shown to matter.
//!
//! Under steady conditions addresses repeat, so the allocator need not record a stack for every block, and a
//! debug register can catch the write that later turned out to be the harm.

use std::mem::offset_of;

use libc::user_regs_struct;
use nix::sys::ptrace::{self, AddressType};
use nix::unistd::Pid;
use ptfuzz_abi::heap::{CANARY, notice};
use ptfuzz_abi::memory::Memory;

use super::space::AddressSpace;
use super::stack::{RIP, in_dwarf_order};
use super::{FaultPlace, StackFrame, instruction, owned, place};
use crate::ProcessMemory;

/// DR7's bits for a one-byte and an eight-byte watch on writes, at the address in DR0.
const WATCH_BYTE: i64 = 1 | 1 << 16;
const WATCH_WORD: i64 = WATCH_BYTE | 2 << 18;
/// A stack slot can be written with the same value again and again.
const MAX_WRITES: usize = 200;

/// What a second run should look out for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lead {
    /// The allocator's entry for a block.
    pub block: Option<u64>,
    pub damage: Option<Damage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    Canary { address: u64 },
    ReturnAddress { slot: u64, value: u64 },
}

/// A moment before the crash.
#[derive(Clone, Debug, Default)]
pub struct Sighting {
    pub stack: Vec<StackFrame>,
    pub place: Option<FaultPlace>,
    pub instruction: Option<String>,
}

/// What has been seen of one process: its first panic in any run, and the rest in the second.
#[derive(Clone, Debug, Default)]
pub struct Trail {
    pub(super) allocated: Option<Sighting>,
    pub(super) freed: Option<Sighting>,
    pub(super) written: Option<Sighting>,
    pub(super) panicked: Option<Sighting>,
    is_damaged: bool,
    writes: usize,
}

impl Lead {
    /// Sets a stopped thread's debug registers. Without them the write just stays unknown.
    pub fn arm(&self, pid: Pid) {
        let (address, control) = match self.damage {
            None => return,
            Some(Damage::Canary { address }) => (address, WATCH_BYTE),
            Some(Damage::ReturnAddress { slot, .. }) => (slot, WATCH_WORD),
        };
        let register = |number: usize| (offset_of!(libc::user, u_debugreg) + 8 * number) as AddressType;
        let _ = ptrace::write_user(pid, register(0), address as i64)
            .and_then(|()| ptrace::write_user(pid, register(7), control));
    }
}

impl Trail {
    /// Takes in a `SIGTRAP`, and tells whether it was the inquiry's own.
    pub fn on_trap(&mut self, pid: Pid, lead: &Lead, code: i32, registers: &user_regs_struct) -> bool {
        match (lead.damage, registers.rax) {
            (Some(damage), _) if code == libc::TRAP_HWBKPT => self.on_write(pid, damage, registers),
            (_, notice::ALLOCATED) if lead.block.is_some() => {
                self.allocated = Some(sight(pid, registers, None))
            }
            (_, notice::FREED) if lead.block.is_some() => self.freed = Some(sight(pid, registers, None)),
            _ => return false,
        }
        true
    }

    /// For a thread that writes a panic's message. By the time that the process exits, this stack is unwound.
    pub fn on_panic(&mut self, pid: Pid, registers: &user_regs_struct) {
        self.panicked.get_or_insert_with(|| {
            AddressSpace::with(pid, |space| {
                let frames = space.walk(in_dwarf_order(registers)).frames;
                let (frames, place) = place::behind_panic(&frames);
                Sighting { stack: owned(frames), place, instruction: None }
            })
        });
    }

    pub fn on_exec(&mut self) {
        self.panicked = None;
    }

    fn on_write(&mut self, pid: Pid, damage: Damage, registers: &user_regs_struct) {
        let (mut memory, mut byte) = (ProcessMemory(pid), [CANARY]);
        let (is_damaged, slot) = match damage {
            Damage::Canary { address } => (memory.read(address, &mut byte).is_ok() && byte != [CANARY], None),
            Damage::ReturnAddress { slot, value } => (memory.word(slot) == Ok(value), Some(slot)),
        };
        if is_damaged && !self.is_damaged {
            self.writes += 1;
            self.written = (self.writes <= MAX_WRITES).then(|| sight(pid, registers, slot));
        }
        self.is_damaged = is_damaged;
    }
}

/// Just after an instruction. The place is that of the function whose return address is at `slot`, if given.
fn sight(pid: Pid, registers: &user_regs_struct, slot: Option<u64>) -> Sighting {
    AddressSpace::with(pid, |space| {
        let mut start = in_dwarf_order(registers);
        // A repeated string instruction traps before it is done.
        let next = space.instruction_at(registers.rip);
        let repeats = next.is_some_and(|(next, _)| next.is_string_instruction() && next.has_rep_prefix());
        start[RIP] = start[RIP].wrapping_sub(u64::from(!repeats));
        let mut frames = space.walk(start).frames;
        frames.retain(|frame| slot.is_none_or(|slot| frame.stack <= slot));
        let instruction = frames.first().and_then(|frame| space.instruction_at(frame.aligned().address()));
        Sighting {
            stack: owned(&frames),
            place: match slot {
                Some(_) => frames.last().and_then(|owner| FaultPlace::of(&[owner.at_entry()])),
                None => FaultPlace::of(place::culprits(&frames, false)),
            },
            instruction: instruction.map(|(decoded, bytes)| instruction::spell(&decoded, &bytes)),
        }
    })
}
