//! How often restoring in place has worked, what stood in its way, and whether to go on trying.

use std::collections::BTreeMap;

use ptfuzz_abi::obstacle::{CallName, Obstacle};
use syscalls::Sysno;

/// Preparing a worker to restore itself is wasted if it never can. After so many such workers in a row, runs
/// are forked, and so many runs later, or once the call at fault stops coming, restoring gets another chance.
const FUTILE_WORKERS: u32 = 16;
const FORKED_RUNS: u32 = 1024;

/// The target chooses its calls, so it could make up obstacles without end.
const MAX_OBSTACLES: usize = 256;

/// The tally of an executor's runs.
#[derive(Default)]
pub struct Restores {
    runs: u64,
    restored: u64,
    /// Runs since one was last restored in place.
    unrestored: u32,
    obstacles: BTreeMap<Obstacle, u64>,
    latest: Option<Obstacle>,
}

impl Restores {
    pub(super) fn record(&mut self, obstacle: Option<Obstacle>) {
        self.runs += 1;
        let Some(obstacle) = obstacle else {
            self.restored += 1;
            self.unrestored = 0;
            return;
        };
        self.unrestored = self.unrestored.wrapping_add(1);
        if obstacle == Obstacle::Declined && matches!(self.latest, Some(Obstacle::Call(_))) {
            self.unrestored = self.unrestored.min(FUTILE_WORKERS - 1);
        }
        // A run that did not try is put down to what made trying futile.
        let cause = self.latest.filter(|_| obstacle == Obstacle::Declined).unwrap_or(obstacle);
        self.latest = Some(cause);
        if self.obstacles.len() < MAX_OBSTACLES || self.obstacles.contains_key(&cause) {
            *self.obstacles.entry(cause).or_default() += 1;
        }
    }

    pub(super) fn is_futile(&self) -> bool {
        self.unrestored >= FUTILE_WORKERS
    }

    pub(super) fn is_worth_trying(&self) -> bool {
        !self.is_futile() || self.unrestored.is_multiple_of(FORKED_RUNS)
    }

    /// The percentage of runs that were restored in place.
    pub fn percentage(&self) -> f64 {
        100.0 * self.restored as f64 / self.runs.max(1) as f64
    }

    /// The commonest reason why a run was not. No part of it is text from the target.
    pub fn main_obstacle(&self) -> Option<String> {
        let (&obstacle, _) = self.obstacles.iter().max_by_key(|&(_, count)| count)?;
        Some(match obstacle {
            Obstacle::Declined => "--reset fork".into(),
            Obstacle::Call(call) => match Sysno::new(call.number.into()) {
                Some(Sysno::clone | Sysno::fork | Sysno::vfork) => "the target forks".into(),
                Some(Sysno::execve | Sysno::execveat) => "the target executes a program".into(),
                _ => format!("{} cannot be undone", name(call)),
            },
            Obstacle::Memory => "changes to memory cannot be undone".into(),
            Obstacle::WorkerDied => "the target was killed".into(),
            Obstacle::SharedObject(call) => {
                format!("restart: {} changes a pipe, socket or the like that outlives a run", name(call))
            }
            Obstacle::Files => "restart: changes to files cannot be undone".into(),
            Obstacle::ServerLost => "restart: the fork server was lost".into(),
        })
    }
}

fn name(CallName { number, operation }: CallName) -> String {
    let call =
        Sysno::new(number.into()).map_or_else(|| format!("system call {number}"), |call| call.to_string());
    if operation == 0 { call } else { format!("{call} {operation:#x}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forked_runs_are_put_down_to_what_made_restoring_futile() {
        let ioctl = Obstacle::Call(CallName { number: 16, operation: 0x5412 });
        let mut restores = Restores::default();
        [None, Some(Obstacle::Memory), Some(Obstacle::Memory)]
            .into_iter()
            .for_each(|run| restores.record(run));
        [ioctl, Obstacle::Declined, Obstacle::Declined, Obstacle::Declined, Obstacle::Declined]
            .into_iter()
            .for_each(|obstacle| restores.record(Obstacle::decode(obstacle.encode())));
        assert_eq!(restores.percentage(), 12.5);
        assert_eq!(restores.main_obstacle().unwrap(), "ioctl 0x5412 cannot be undone");
    }

    #[test]
    fn restoring_is_tried_again_once_the_call_at_fault_stops_coming() {
        let mut restores = Restores::default();
        (0..50).for_each(|_| restores.record(Some(Obstacle::Call(CallName { number: 57, operation: 0 }))));
        assert!(!restores.is_worth_trying());
        restores.record(Some(Obstacle::Declined));
        assert!(restores.is_worth_trying());
    }
}
