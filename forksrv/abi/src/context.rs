//! The state that translated code and the agent hand to each other.

/// General registers by their number in an instruction.
#[allow(missing_docs, reason = "the names are the processor's")]
pub mod reg {
    pub const RAX: usize = 0;
    pub const RCX: usize = 1;
    pub const RDX: usize = 2;
    pub const RBX: usize = 3;
    pub const RSP: usize = 4;
    pub const RBP: usize = 5;
    pub const RSI: usize = 6;
    pub const RDI: usize = 7;
    pub const R8: usize = 8;
    pub const R9: usize = 9;
    pub const R10: usize = 10;
    pub const R11: usize = 11;
}

/// The [`Scratch::site`] of a transfer that makes no edge: a resumption, or a return from uncovered code.
pub const NO_SITE: u32 = 0;

/// The [`Scratch::exit`] of an indirect branch whose destination has no translation yet.
pub const INDIRECT_EXIT: u32 = u32::MAX;

/// A thread's general registers.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Registers {
    /// Indexed by [`reg`].
    pub general: [u64; 16],
    /// The next instruction.
    pub rip: u64,
    /// The flags.
    pub rflags: u64,
}

/// The variables of translated code. One per process, because the agent runs one thread at a time.
#[repr(C)]
pub struct Scratch {
    /// Where an indirect branch goes, as an original address.
    pub target: u64,
    /// Which indirect branch it is.
    pub site: u32,
    /// Which unlinked branch left the cache.
    pub exit: u32,
    /// Where translated code keeps a register that it borrows.
    pub spill: [u64; 16],
    /// What a comparison is about to log: two integers, or the arguments of a call.
    pub operands: [u64; 4],
    /// Copies of the vector registers that it compares.
    pub vectors: [[u8; 32]; 2],
}

/// What GS points to.
#[repr(C, align(64))]
pub struct Context {
    /// Entries used in the probe log.
    pub logged: u64,
    /// The agent's entry for a system call, with the address after it in RCX.
    pub syscall_entry: u64,
    /// The agent's entry for an unlinked branch.
    pub link_entry: u64,
    /// Where the agent jumps to when it has finished.
    pub resume: u64,
    /// The running thread's registers while the agent works.
    pub registers: Registers,
    /// Its SSE registers. The agent's code touches no other vector or floating-point state.
    pub xmm: [u128; 16],
    /// The instruction in the cache that reads through what may be no pointer, to log a call's arguments.
    pub peek: u64,
    /// Where the agent sends it when it faults.
    pub peek_failed: u64,
    /// A smaller argument is taken for no pointer, which spares that fault.
    pub least_pointer: u64,
}
