//! What the executor makes of the eBPF observer's events: the crashes that no agent reports.

use std::os::fd::BorrowedFd;

use ebpf::{Faults, Kind, Observer, Unavailable};
use hashbrown::HashMap;
use ptfuzz_abi::layout::IMAGE;
use ptfuzz_abi::mailbox::is_crash;

/// Whether the eBPF observer runs.
#[derive(Clone, Copy, Debug)]
pub enum Observing<'a> {
    /// It does.
    Yes {
        /// How many events it has lost.
        dropped: u64,
    },
    /// [`Config::no_observer`](crate::Config) has turned it off.
    Declined,
    /// It cannot.
    Unavailable(&'a Unavailable),
}

/// The observer, and what it has told of the current start of the target.
pub struct Watch {
    observer: Observer,
    /// Numbers the starts, since the last one's processes may still be dying.
    tree: u32,
    /// For each thread, the last fault that a handler other than the agent's has taken.
    caught: HashMap<i32, i32>,
    crash: Option<i32>,
}

impl Watch {
    pub fn load() -> Result<Self, Unavailable> {
        let faults = Faults {
            signals: (1..=64).filter(|&signal| is_crash(signal)).map(|signal| 1 << (signal - 1)).sum(),
            // Most of these are the agent's own doing, and it reports the others itself.
            ignored_handlers: IMAGE.address()..IMAGE.address() + IMAGE.len as u64,
        };
        Ok(Self { observer: Observer::load(&faults)?, tree: 0, caught: HashMap::new(), crash: None })
    }

    /// Turns to a newly started target, which has not run yet.
    pub fn follow(&mut self, pidfd: BorrowedFd) -> std::io::Result<()> {
        self.tree = self.tree.wrapping_add(1);
        self.catch_up();
        self.crash = None;
        self.caught.clear();
        self.observer.follow(pidfd, self.tree)
    }

    /// Call when a process executes a program, which may get no agent to see its faults.
    pub fn report_faults(&mut self) -> std::io::Result<()> {
        self.observer.report_faults()
    }

    pub fn dropped(&self) -> u64 {
        self.observer.dropped()
    }

    /// Takes the events out of the ring, with no system call.
    pub fn catch_up(&mut self) {
        while let Some(event) = self.observer.next_event() {
            match event.kind {
                _ if event.tree != self.tree => {}
                Kind::Exec => drop(self.caught.remove(&event.thread)),
                Kind::Fork | Kind::Fault { caught: false, .. } => {}
                Kind::Fault { signal, .. } => drop(self.caught.insert(event.thread, signal)),
                Kind::Exit { status, blocked, .. } => {
                    let (caught, fatal) = (self.caught.remove(&event.thread), libc::WTERMSIG(status));
                    // A signal stays blocked while its handler runs. The fuzzer's own kill is no crash.
                    let in_hand =
                        caught.filter(|signal| blocked >> (signal - 1) & 1 != 0 && fatal != libc::SIGKILL);
                    self.crash = self.crash.or(in_hand).or(is_crash(fatal as u32).then_some(fatal));
                }
            }
        }
    }

    /// The signal of the first crash since the last call.
    pub fn take_crash(&mut self) -> Option<i32> {
        self.catch_up();
        self.crash.take()
    }
}
