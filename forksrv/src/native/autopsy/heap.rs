//! Names the errors that the guarded allocator stops a program for.

use nix::unistd::Pid;
use ptfuzz_abi::heap::{Block, PAGED, Zone, notice};

use super::{AccessKind, HeapError};
use crate::ProcessMemory;
use crate::native::fault::Fault;

/// What the allocator's tables say about a stop.
pub struct Offence {
    pub address: u64,
    /// The block that `address` belongs to, and its entry.
    pub block: Option<(u64, Block)>,
    pub evidence: Evidence,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Evidence {
    /// An access to an unmapped page.
    Fault,
    /// A canary that was found changed some time after the write.
    Canary,
    BadFree,
    /// A system call's buffer.
    Call(AccessKind),
}

fn block_around(pid: Pid, address: u64) -> Option<(u64, Block)> {
    Zone::block_around(address, |address| ProcessMemory(pid).word(address).unwrap_or(0))
}

impl Offence {
    pub fn of_call(pid: Pid, address: u64, access: AccessKind) -> Self {
        Self { address, block: block_around(pid, address), evidence: Evidence::Call(access) }
    }

    /// `None` if the fault is not the allocator's doing.
    pub fn behind(pid: Pid, fault: &Fault) -> Option<Self> {
        let (evidence, address) = match (fault.signal, fault.registers.rax) {
            (libc::SIGILL, notice::OVERWRITTEN) => (Evidence::Canary, fault.registers.rdi),
            (libc::SIGILL, notice::BAD_FREE) => (Evidence::BadFree, fault.registers.rdi),
            (libc::SIGSEGV, _) => (Evidence::Fault, fault.address.filter(|&at| Zone::of(at) == Some(PAGED))?),
            _ => return None,
        };
        let block = block_around(pid, address);
        // A program may protect a block itself, or try to run it.
        let is_off_limits = |(_, block): (u64, Block)| {
            !block.pages().contains(&address)
                || ProcessMemory(pid).word(block.pages().start).is_err() && block.is_freed()
        };
        (evidence == Evidence::BadFree
            || block.is_some_and(|it| evidence == Evidence::Canary || is_off_limits(it)))
        .then_some(Self { address, block, evidence })
    }

    /// `access` is what the instruction at fault did.
    pub fn error(&self, access: AccessKind) -> HeapError {
        let Some((_, block)) = self.block else { return HeapError::InvalidFree };
        match self.evidence {
            Evidence::BadFree if self.address == block.start && block.is_freed() => HeapError::DoubleFree,
            Evidence::BadFree => HeapError::InvalidFree,
            Evidence::Fault if block.pages().contains(&self.address) => HeapError::UseAfterFree(access),
            Evidence::Call(_) if block.is_freed() => HeapError::UseAfterFree(access),
            _ if self.address < block.start => HeapError::Underflow(access),
            _ => HeapError::Overflow(access),
        }
    }
}
