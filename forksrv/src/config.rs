//! What to run, and how.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::{Activation, Listen, Place};

/// The longest input that a target can be given.
pub const MAX_INPUT_LEN: usize = ptfuzz_abi::layout::INPUT.len;

/// The least limit on open files under which a target starts.
pub const LEAST_DESCRIPTORS: u64 = ptfuzz_abi::layout::CONTROL_FD as u64 + 1;

/// The address space that ptfuzz takes in a target, in bytes.
pub const LEAST_ADDRESS_SPACE: u64 = ptfuzz_abi::layout::CODE_CACHE.end() as u64;

/// How much of each of its output streams is kept, by the executor and by a native run alike.
pub const MAX_OUTPUT_LEN: usize = 64 << 20;

/// The program under test and the world that it runs in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    /// The executable as the user typed it: a path, or a name to look up in `PATH`.
    pub program: OsString,
    /// Its arguments. `@@`, even inside one, stands for the input file.
    pub args: Vec<OsString>,
    /// Variables added to its environment.
    pub env: Vec<(OsString, OsString)>,
    /// A fixed path for the input file. With neither this nor `@@`, the input is stdin.
    pub input_path: Option<PathBuf>,
    /// The input file's extension, without the dot.
    pub extension: Option<OsString>,
    /// For a daemon, the socket on which it takes its input, which is then a [conversation](crate::conversation).
    pub listen: Option<Listen>,
    /// How it is given that socket, if it does not open it.
    pub activation: Option<Activation>,
    /// The limit on its address space, in bytes.
    pub memory_limit: Option<u64>,
    /// The limit on the memory that its processes really use, in bytes. `None` is a quarter of the machine's.
    pub resident_limit: Option<u64>,
    /// The folder that it sees as `/`, and in which `program` is looked up.
    pub rootfs: Option<PathBuf>,
    /// Lets it reach the host's files, processes and network.
    pub no_sandbox: bool,
    /// An exit of its main process with this status is a crash.
    pub crash_exit_code: Option<u8>,
    /// Keeps the guarded allocator out of it, even to explain a crash.
    pub no_heap_check: bool,
    /// Runs it under the guarded allocator, with this end of each block guarded.
    pub guarded_end: Option<crate::GuardedEnd>,
}

/// Where coverage comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracer {
    /// Intel PT hardware.
    Pt,
    /// The translator, counting edges.
    Soft,
    /// The translator, feeding PT packets to the ring and the decoder. A test instrument.
    PtEmulated,
    /// Original code as under PT, with no coverage.
    None,
}

/// How the target gets back to the snapshot point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reset {
    /// Restore in place.
    Snapshot,
    /// A new child for each run.
    Fork,
}

/// What becomes of the target's stdout and stderr.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Output {
    /// Both are `/dev/null`.
    #[default]
    Discard,
    /// Both are kept until the next run.
    Capture,
}

/// The settings of an [`Executor`](crate::Executor).
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The program under test.
    pub target: Target,
    /// `None` takes PT where it works, else the software tracer.
    pub tracer: Option<Tracer>,
    /// `None` restores in place for as long as that pays.
    pub reset: Option<Reset>,
    /// The snapshot point; `None` is the first touch of the input.
    pub snapshot_at: Option<Place>,
    /// A place at which a run ends, as if by exiting with status 0.
    pub exit_at: Option<Place>,
    /// File names of the modules to cover. Empty means all but the language runtime.
    pub cover: Vec<String>,
    /// Where the tables of those modules, and the slots of run-time edges, are kept.
    pub cache: collafl_tables::Cache,
    /// What becomes of the target's output.
    pub output: Output,
    /// The core that the calling thread and the target are pinned to; `None` is the current one.
    pub cpu: Option<usize>,
    /// How PT, real or emulated, is captured.
    pub pt: crate::pt::Setup,
    /// Leaves the eBPF observer out even where it is permitted.
    pub no_observer: bool,
}
