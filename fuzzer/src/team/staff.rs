//! How many workers there are, and on which cores.

use anyhow::{Result, ensure};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use tracing::{info, warn};

use crate::cpu::{self, Core};
use crate::text;

pub const MAX_WORKERS: u64 = 1024;

pub struct Staff {
    pub workers: usize,
    pub(super) cores: Vec<Core>,
    /// As it was before an executor pinned this thread.
    affinity: CpuSet,
}

impl Staff {
    /// `workers` and `core` are the user's `-j` and `-b`.
    pub fn plan(workers: usize, core: Option<usize>) -> Result<Self> {
        let cores = cpu::claim(core, workers)?;
        let workers = if workers == 0 { cores.len().max(1) } else { workers };
        ensure!(workers == 1 || !cores.is_empty(), "cannot claim cores for the workers; leave out -j");
        Ok(Self { workers, cores, affinity: cpu::allowed() })
    }

    pub fn first_core(&self) -> Option<usize> {
        self.cores.first().map(|core| core.number)
    }

    /// The core of the worker in `seat`, and how many others have it too.
    pub(super) fn core_of(&self, seat: usize) -> (usize, u64) {
        let first_seat = seat % self.cores.len();
        (self.cores[first_seat].number, ((self.workers - 1 - first_seat) / self.cores.len()) as u64)
    }

    pub(super) fn unpin(&self) -> Result<()> {
        Ok(sched_setaffinity(Pid::from_raw(0), &self.affinity)?)
    }

    pub fn announce(&self) {
        let (workers, cores) = (self.workers, text::counted(self.cores.len(), "core", "cores"));
        if workers > self.cores.len().max(1) {
            warn!(
                "workers: {workers}, which take turns on {cores} and so add no speed; -j 0 gives each its own"
            );
        } else if workers > 1 {
            info!("workers: {workers}, on {cores}");
        }
        match self.cores.iter().filter(|core| core.is_shared).count() {
            0 => {}
            _ if workers == 1 => warn!("no core is free, so this campaign shares one and will be slower"),
            shared => warn!("too few cores are free, so this campaign shares {shared} and will be slower"),
        }
    }
}
