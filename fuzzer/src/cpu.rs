//! Finds a core of its own for the campaign.

use std::collections::HashMap;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{fs, io};

use anyhow::{Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu};
use nix::unistd::Pid;

/// A core that other ptfuzz processes avoid for as long as this value lives.
pub struct Core {
    pub number: usize,
    /// Another process is pinned to it as well.
    pub is_shared: bool,
    _claim: UnixDatagram,
}

/// Claims `wanted`, or else the least used of the allowed cores. `None` leaves the choice to the executor.
pub fn claim(wanted: Option<usize>) -> Result<Option<Core>> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    let mut cores: Vec<usize> =
        (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect();
    if let Some(wanted) = wanted {
        ensure!(cores.contains(&wanted), "-b {wanted} is not one of the cores that may be used: {cores:?}");
        cores = vec![wanted];
    }
    let pinned = if cores.len() > 1 { pinned_processes() } else { HashMap::new() };
    // Among equals, the kernel had its reasons for the core that this process is on.
    let current = sched_getcpu().ok();
    cores.sort_by_key(|core| (pinned.get(core).copied(), Some(*core) != current));
    let core = claim_first("ptfuzz-core", &cores);
    Ok(core.map(|core| Core { is_shared: core.is_shared || pinned.contains_key(&core.number), ..core }))
}

/// Fuzzers that start together see each other unpinned, so each also binds a name in the abstract socket
/// namespace: that is atomic, needs no file, and ends with the process. Second seats fill after all first ones.
fn claim_first(prefix: &str, cores: &[usize]) -> Option<Core> {
    for seat in 0..1024 {
        for &number in cores {
            let name = SocketAddr::from_abstract_name(format!("{prefix}-{number}-{seat}")).ok()?;
            match UnixDatagram::bind_addr(&name) {
                Ok(claim) => return Some(Core { number, is_shared: seat > 0, _claim: claim }),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(_) => return None,
            }
        }
    }
    None
}

/// How many processes are pinned to each core.
fn pinned_processes() -> HashMap<usize, usize> {
    let mut counts = HashMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Ok(status) = fs::read(entry.path().join("status")) else { continue };
        if let Some(core) = pinned_core(&String::from_utf8_lossy(&status)) {
            *counts.entry(core).or_default() += 1;
        }
    }
    counts
}

fn pinned_core(status: &str) -> Option<usize> {
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    // Every core has pinned kernel threads, and those have no memory of their own.
    field("VmSize:")?;
    field("Cpus_allowed_list:")?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_spread_evenly_and_end_with_their_holder() {
        let prefix = format!("ptfuzz-test-{}", rand::random::<u64>());
        let mut claims: Vec<Core> = (0..4).map(|_| claim_first(&prefix, &[5, 2]).unwrap()).collect();
        let taken: Vec<_> = claims.iter().map(|core| (core.number, core.is_shared)).collect();
        assert_eq!(taken, [(5, false), (2, false), (5, true), (2, true)]);
        claims.remove(1);
        assert_eq!(claim_first(&prefix, &[5, 2]).unwrap().number, 2);
    }

    #[test]
    fn only_user_processes_on_one_core_count_as_pinned() {
        assert_eq!(pinned_core("VmSize:\t 8 kB\nCpus_allowed_list:\t3\n"), Some(3));
        assert_eq!(pinned_core("VmSize:\t 8 kB\nCpus_allowed_list:\t0-3\n"), None);
        assert_eq!(pinned_core("Name:\tksoftirqd/3\nCpus_allowed_list:\t3\n"), None);
    }
}
