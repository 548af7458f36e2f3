//! The conversation between the agent and the fuzzer: the agent posts an event and waits for the answer.
//!
//! The target can write to this memory, so every field is a plain word that the fuzzer checks.

use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::daemon::{Daemon, Roster};
use crate::identity::Identity;
use crate::obstacle::Obstacle;

/// [`Mailbox::turn`] while the target runs.
pub const AGENT_TURN: u32 = 0;
/// [`Mailbox::turn`] while an event waits for its answer.
pub const FUZZER_TURN: u32 = 1;

/// Makes the agent look at [`Mailbox::stop`]. The target's own signals are virtual, so it loses nothing.
pub const STOP_SIGNAL: i32 = 64;
/// [`Mailbox::stop`]: end the run as timed out.
pub const STOP_RUN: u32 = 1;
/// [`Mailbox::stop`]: the worker does not answer, so kill it.
pub const STOP_WORKER: u32 = 2;

/// The most inputs that one [`Order`] is for.
pub const MAX_BATCH: usize = 256;

/// The answer to [`Event::Locate`] between two original instructions.
pub const NOWHERE: u64 = u64::MAX;

/// Whether a process that `signal` ends has crashed.
pub fn is_crash(signal: u32) -> bool {
    use linux_raw_sys::general::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    matches!(signal, SIGABRT | SIGBUS | SIGFPE | SIGILL | SIGSEGV | SIGSYS | SIGTRAP)
}

/// In the place of a signal: the crash was an exit, as [`crate::crash`] describes.
pub const NO_SIGNAL: u32 = 0;
/// Tells [`NO_SIGNAL`] from no crash in [`Mailbox::child_crash`].
pub const CRASHED: u32 = 0x100;

/// The shared page.
#[repr(C)]
pub struct Mailbox {
    /// Whose turn it is; a futex.
    pub turn: AtomicU32,
    /// The id of the process that is posting, or zero.
    pub lock: AtomicU32,
    /// Non-zero once the time limit has passed.
    pub stop: AtomicU32,
    /// Zero, or [`CRASHED`] and the signal of a crash in a child process.
    pub child_crash: AtomicU32,
    /// Non-zero if each process of the run is to post [`Event::Ending`].
    pub wants_endings: AtomicU32,
    /// How many processes the run has made.
    pub forks: AtomicU32,
    /// Non-zero while the run goes on without its main process.
    pub main_has_ended: AtomicU32,
    /// The encoded [`Event`]. Its process owns the memory file in the sense of `F_SETOWN`, which tells the fuzzer
    /// its id outside the sandbox.
    pub event: [AtomicU64; 5],
    /// The image of its program.
    pub image: AtomicU32,
    /// Its answer.
    pub answer: [AtomicU64; 2],
    /// Where each input of the batch ends.
    pub input_ends: [AtomicU32; MAX_BATCH],
    /// How many of them to run. The fuzzer lowers it when it needs to act after the current one.
    pub batch_len: AtomicU32,
    /// Which of them is running.
    pub position: AtomicU32,
    /// The processes of a daemon.
    pub roster: Roster,
    /// Fixed before the agent starts, which copies them.
    pub settings: Settings,
}

/// What the agent needs to know about the campaign.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Settings {
    /// The limit on the target's address space, or zero.
    pub memory_limit: u64,
    /// The credentials that the target believes it starts with.
    pub identity: Identity,
    /// The exit status with which the main process counts as crashed.
    pub crash_exit_code: Option<u8>,
    /// Whether the target has its own network, and process ids that the agent may choose. Among the host's, an
    /// id that is used again at once would draw signals meant for the process before.
    pub has_namespaces: bool,
    /// Whether descriptor 0 is the input file.
    pub input_is_stdin: bool,
    /// Whether descriptors 1 and 2 are `/dev/null`.
    pub output_is_null: bool,
    /// Whether the target has the guarded allocator.
    pub is_guarded: bool,
    /// Present if the input is a conversation, and no file.
    pub daemon: Option<Daemon>,
    /// The input file's absolute path, ending in a zero byte.
    pub input_path: [u8; 4096],
}

/// The answer to [`Event::Ready`] and [`Event::Done`]: run the batch, until a run does anything but exit
/// and leave counters that are no news.
#[derive(Clone, Copy)]
pub struct Order {
    /// How many counters are in use.
    pub counters: usize,
    /// Whether a new worker should prepare to restore itself.
    pub restore_in_place: bool,
}

impl Order {
    /// As an answer.
    pub fn encode(self) -> [u64; 2] {
        [self.counters as u64, self.restore_in_place.into()]
    }

    /// From an answer.
    pub fn decode([counters, restore]: [u64; 2]) -> Self {
        Self { counters: counters as usize, restore_in_place: restore != 0 }
    }
}

/// How the main process of a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// With this exit status.
    Exited(u8),
    /// By this signal, or from its handler for this fault; or [`NO_SIGNAL`].
    Signalled(u8),
    /// At the fuzzer's request.
    Stopped,
}

impl End {
    /// From a status that `wait` gave.
    pub fn from_wait_status(status: i32) -> Self {
        match status as u8 & 0x7f {
            0 => Self::Exited((status >> 8) as u8),
            signal => Self::Signalled(signal),
        }
    }

    fn encode(self) -> u64 {
        match self {
            Self::Exited(status) => u64::from(status),
            Self::Signalled(signal) => 0x100 | u64::from(signal),
            Self::Stopped => 0x200,
        }
    }

    fn decode(word: u64) -> Option<Self> {
        match word >> 8 {
            0 => Some(Self::Exited(word as u8)),
            1 => Some(Self::Signalled(word as u8)),
            2 => Some(Self::Stopped),
            _ => None,
        }
    }
}

/// What the agent tells the fuzzer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Event {
    /// The starting target is about to touch its input or, with `trap`, has hit a breakpoint there. Answer:
    /// whether this is the snapshot point, and the address of the breakpoint that ends a run, or zero.
    /// `alone`: the target has no other process. `code_cache`: where this one has mapped that.
    SnapshotPoint { trap: u64, alone: bool, code_cache: u64 },
    /// The starting target is about to fork. Answer: whether the snapshot point may still come later.
    WantHelper,
    /// A new worker stands at the snapshot point; `last_worker` is how the one before it ended.
    Ready { last_worker: End },
    /// The run has ended. With no `obstacle`, this worker takes the next one too; otherwise it exits and a new one
    /// will be ready.
    Done { end: End, obstacle: Option<Obstacle> },
    /// The run changes something that it shares with the snapshot, so start the target again afterwards.
    Tainted(Obstacle),
    /// A branch has no translation; the fields are the scratch area's. Answer: where to go on.
    Link { exit: u32, site: u32, target: u64 },
    /// Answer: the original address of this translated instruction, or [`NOWHERE`], and the spilled registers.
    Locate { address: u64 },
    /// Memory has become executable. `file` identifies what is mapped from `offset`; zero is none.
    /// Answer: whether other code was here or will be, so that it must be announced again.
    CodeMapped { start: u64, len: u64, file: u64, offset: u64 },
    /// This process's code is about to go. Its PT trace is decoded later, so generated code must be copied now.
    Ending,
    /// What looks like a library is about to be unmapped.
    Unloading { start: u64, len: u64 },
    /// Write the input to its file, which the target may not do itself.
    WantInputFile,
    /// The path in the payload, relative to `directory`, is about to change.
    AboutToChange { directory: i32, len: u64 },
    /// The payload holds so many entries of the probe log.
    ProbesFired { count: u64 },
    /// This process is about to call `execve`, and needs a new agent if that succeeds.
    Exec,
    /// It did not.
    ExecFailed,
    /// The agent cannot go on; the payload says why.
    Failed { len: u64 },
    /// The payload holds what a daemon has sent to the client.
    Replied { len: u64 },
}

impl Event {
    /// As words for [`Mailbox::event`].
    pub fn encode(self) -> [u64; 5] {
        match self {
            Self::SnapshotPoint { trap, alone, code_cache } => [1, trap, alone.into(), code_cache, 0],
            Self::WantHelper => [2, 0, 0, 0, 0],
            Self::Ready { last_worker } => [3, last_worker.encode(), 0, 0, 0],
            Self::Done { end, obstacle } => [4, end.encode(), obstacle.map_or(0, Obstacle::encode), 0, 0],
            Self::Tainted(why) => [5, why.encode(), 0, 0, 0],
            Self::Link { exit, site, target } => [6, exit.into(), site.into(), target, 0],
            Self::Locate { address } => [7, address, 0, 0, 0],
            Self::CodeMapped { start, len, file, offset } => [8, start, len, file, offset],
            Self::Ending => [9, 0, 0, 0, 0],
            Self::Unloading { start, len } => [10, start, len, 0, 0],
            Self::WantInputFile => [11, 0, 0, 0, 0],
            Self::AboutToChange { directory, len } => [12, directory as u64, len, 0, 0],
            Self::ProbesFired { count } => [13, count, 0, 0, 0],
            Self::Exec => [14, 0, 0, 0, 0],
            Self::ExecFailed => [15, 0, 0, 0, 0],
            Self::Failed { len } => [16, len, 0, 0, 0],
            Self::Replied { len } => [17, len, 0, 0, 0],
        }
    }

    /// `None` if the words are no event.
    pub fn decode([kind, a, b, c, d]: [u64; 5]) -> Option<Self> {
        Some(match kind {
            1 => Self::SnapshotPoint { trap: a, alone: b != 0, code_cache: c },
            2 => Self::WantHelper,
            3 => Self::Ready { last_worker: End::decode(a)? },
            4 => Self::Done { end: End::decode(a)?, obstacle: Obstacle::decode(b) },
            5 => Self::Tainted(Obstacle::decode(a)?),
            6 => Self::Link { exit: a as u32, site: b as u32, target: c },
            7 => Self::Locate { address: a },
            8 => Self::CodeMapped { start: a, len: b, file: c, offset: d },
            9 => Self::Ending,
            10 => Self::Unloading { start: a, len: b },
            11 => Self::WantInputFile,
            12 => Self::AboutToChange { directory: a as i32, len: b },
            13 => Self::ProbesFired { count: a },
            14 => Self::Exec,
            15 => Self::ExecFailed,
            16 => Self::Failed { len: a },
            17 => Self::Replied { len: a },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_event_survives_its_encoding() {
        let events = (0..64).filter_map(|kind| Event::decode([kind, 1, 1, 1, 1]));
        assert_eq!(
            events.inspect(|&event| assert_eq!(Event::decode(event.encode()), Some(event))).count(),
            17
        );
    }
}
