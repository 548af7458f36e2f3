//! The part of ptfuzz that runs inside the target, between the program and the kernel.
//!
//! Every system call comes here: from translated code by a jump, from original code through syscall user
//! dispatch. The agent answers some itself, passes the others on, and remembers enough to undo them. It uses
//! neither libc nor the target's stack or FS, so it works in any program.
//!
//! The process that was started runs up to the first touch of the input and then becomes the *server*, which
//! only forks *workers*. A worker runs inputs and restores itself after each. When a run does something that
//! cannot be undone, the worker finishes that run and exits, and the server forks the next.
#![no_std]
#![allow(non_upper_case_globals, reason = "system calls are matched by the kernel's names")]

#[macro_use]
mod machine;

mod batch;
mod calls;
mod cycles;
mod daemon;
mod files;
mod fuzzer;
mod ipc;
mod memory;
mod passthrough;
mod proceed;
mod server;
mod signals;
mod start;
mod tasks;

use ptfuzz_abi::crash::LastWords;
use ptfuzz_abi::identity::Identity;
use ptfuzz_abi::mailbox::Settings;
use ptfuzz_abi::steady::Steady;

pub use fuzzer::fail;

/// What this process is to the campaign.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// The target before the snapshot point.
    Starting,
    /// A process that it has forked before then. In a daemon, one of these may become the snapshot.
    Helper,
    /// The main process of a run.
    Worker,
    /// A process that a run has forked.
    Child,
}

impl Role {
    fn is_before_snapshot(self) -> bool {
        matches!(self, Self::Starting | Self::Helper)
    }

    fn is_forked(self) -> bool {
        matches!(self, Self::Helper | Self::Child)
    }
}

/// The kernel state that the agent keeps in the kernel's place. Restoring it is a copy.
#[derive(Clone)]
struct Process {
    identity: Identity,
    steady: Steady,
    signals: signals::Signals,
    timers: signals::Timers,
    descriptors: files::Descriptors,
    input: files::Input,
    loans: files::Loans,
    conversation: daemon::Conversation,
    brk: memory::Break,
    name: [u8; 16],
    last_thread_id: u32,
    last_words: LastWords,
}

/// All of the agent's state but for page tracking, which the fault handler reaches by itself.
struct Agent {
    settings: Settings,
    role: Role,
    ids: tasks::Ids,
    process: Process,
    threads: tasks::Threads,
    snapshot: Option<server::Snapshot>,
    /// Where the code cache is, or zero. Its first instruction resumes a thread.
    code_cache: u64,
    /// Whether threads resume in the code cache.
    translating: bool,
    /// Where in the cache the running thread stands, if it is not at an original instruction.
    in_cache: Option<u64>,
    batch: batch::Batch,
    daemon: daemon::Daemon,
    lookups: files::Lookups,
    /// Code mappings that the fuzzer knows, and need not hear of in each run.
    announced: arrayvec::ArrayVec<ptfuzz_abi::mailbox::Event, 32>,
}
