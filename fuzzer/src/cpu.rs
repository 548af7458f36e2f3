//! Finds cores of its own for the campaign.

use std::collections::HashMap;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{fs, io};

use anyhow::{Result, ensure};
use forksrv::ProcessStatus;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu};
use nix::unistd::Pid;

/// A core that other ptfuzz processes avoid for as long as this value lives.
pub struct Core {
    pub number: usize,
    /// Another process is pinned to it as well.
    pub is_shared: bool,
    _claim: UnixDatagram,
}

/// The cores that this thread may run on.
pub fn allowed() -> CpuSet {
    sched_getaffinity(Pid::from_raw(0)).unwrap_or_default()
}

/// Claims the least used cores, or `wanted`, for so many workers. Zero workers get all the free ones, or else one.
/// There are never more than the cgroup's quota pays for, since a throttled run would time out. None at all leaves
/// the choice to the executor.
pub fn claim(wanted: Option<usize>, workers: usize) -> Result<Vec<Core>> {
    let allowed = allowed();
    let mut cores: Vec<usize> =
        (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect();
    if let Some(wanted) = wanted {
        ensure!(cores.contains(&wanted), "-b {wanted} is not one of the cores that may be used: {cores:?}");
        cores = vec![wanted];
    }
    let pinned = if cores.len() > 1 { pinned_processes() } else { HashMap::new() };
    // Among equals, the kernel had its reasons for the core that this process is on.
    let current = sched_getcpu().ok();
    cores.sort_by_cached_key(|&core| {
        (pinned.get(&core).copied(), is_second_thread(core), Some(core) != current)
    });
    let quota = std::thread::available_parallelism().map_or(1, usize::from);
    Ok(claim_several("ptfuzz-core", cores, &pinned, workers, quota))
}

fn claim_several(
    prefix: &str,
    mut cores: Vec<usize>,
    pinned: &HashMap<usize, usize>,
    workers: usize,
    quota: usize,
) -> Vec<Core> {
    let most = if workers == 0 { quota } else { workers.min(quota) };
    let mut claimed = Vec::new();
    while claimed.len() < most
        && let Some(mut core) = claim_first(prefix, &cores)
    {
        cores.retain(|&other| other != core.number);
        core.is_shared |= pinned.contains_key(&core.number);
        if workers == 0 && core.is_shared && !claimed.is_empty() {
            break;
        }
        claimed.push(core);
    }
    claimed
}

/// Whether it is the lesser half of a physical core, which adds little while the other half is busy.
fn is_second_thread(core: usize) -> bool {
    let siblings =
        fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"));
    let first = siblings.ok().and_then(|list| list.trim().split([',', '-']).next()?.parse::<usize>().ok());
    first.is_some_and(|first| first != core)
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
        if let Some(core) = pinned_core(&ProcessStatus::read(entry.path())) {
            *counts.entry(core).or_default() += 1;
        }
    }
    counts
}

fn pinned_core(status: &ProcessStatus) -> Option<usize> {
    // Every core has pinned kernel threads, and those have no memory of their own.
    status.word("VmSize")?;
    status.word("Cpus_allowed_list")?.parse().ok()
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
    fn workers_get_free_cores_first_and_no_more_than_the_quota() {
        let (prefix, pinned) = (format!("ptfuzz-test-{}", rand::random::<u64>()), HashMap::from([(7, 1)]));
        let _other_campaign = claim_first(&prefix, &[1]);
        let numbers = |workers, quota| {
            let cores = claim_several(&prefix, vec![0, 1, 2, 3, 7], &pinned, workers, quota);
            Vec::from_iter(cores.iter().map(|core| core.number))
        };
        assert_eq!([numbers(0, 5), numbers(0, 2), numbers(2, 5)], [&[0, 2, 3][..], &[0, 2], &[0, 2]]);
        assert_eq!([numbers(64, 5), numbers(64, 1)], [&[0, 2, 3, 7, 1][..], &[0]]);
    }

    #[test]
    fn only_user_processes_on_one_core_count_as_pinned() {
        let pinned_core = |status: &str| pinned_core(&ProcessStatus(status.into()));
        assert_eq!(pinned_core("VmSize:\t 8 kB\nCpus_allowed_list:\t3\n"), Some(3));
        assert_eq!(pinned_core("VmSize:\t 8 kB\nCpus_allowed_list:\t0-3\n"), None);
        assert_eq!(pinned_core("Name:\tksoftirqd/3\nCpus_allowed_list:\t3\n"), None);
    }
}
