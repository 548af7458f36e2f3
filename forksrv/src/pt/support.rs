//! Decides whether PT can be used, from what the host says and from trying.

use std::path::Path;

use super::event::{Event, Source};
use super::hardware::Hardware;
use super::host::Host;
use super::ring::{DEFAULT_RING_SIZE, Layout, MIN_RING_SIZE};
use super::{CaptureError, CoreKind, Missing, Unavailable};

/// The first with `remove_on_exec`.
const OLDEST_KERNEL: (u32, u32) = (5, 13);
/// The strictest level of `perf_event_paranoid` that lets users trace their own programs.
const MAX_PARANOID: i32 = 2;

/// Proof that this process could open a PT event and map its ring.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Support {
    pub(super) pmu_type: u32,
    /// The ring to start with, small enough that a worker on every CPU can have one.
    pub ring_size: usize,
    /// How many address ranges the CPU can filter by.
    pub address_filters: usize,
    /// More than one on a hybrid CPU.
    pub core_kinds: Vec<CoreKind>,
}

impl Support {
    /// Checks every condition. Call it before this thread makes a [`Capture`](super::Capture), which
    /// would itself count as another user of PT.
    pub fn probe() -> Result<Self, Unavailable> {
        let cpu = nix::sched::sched_getcpu().unwrap_or(0);
        Self::judge(Host::read(Path::new("/")), |source| match source {
            Source::Software => Event::idle(source, cpu).map(drop),
            Source::Pt { .. } => Hardware::new(source, cpu, MIN_RING_SIZE).map(drop),
        })
    }

    fn judge(host: Host, try_out: impl Fn(Source) -> Result<(), CaptureError>) -> Result<Self, Unavailable> {
        let mut missing = missing_hardware(&host);
        if host.version().is_some_and(|version| version < OLDEST_KERNEL) {
            missing.extend(host.release.clone().map(Missing::OldKernel));
        }
        // A software event meets the same permission checks, so they show even where PT is absent.
        if let Err(error) = try_out(Source::Software) {
            missing.extend(missing_permissions(&host, &error));
        } else if let Some(Err(error)) = host.pmu_type.map(|pmu_type| try_out(Source::Pt { pmu_type })) {
            missing.push(error.missing().unwrap_or_else(|| Missing::Refused(error.cause().to_string())));
        }
        if !fits(&host, MIN_RING_SIZE, host.core_kinds.iter().map(|kind| kind.cpus.len()).sum())
            && !missing.contains(&Missing::LockedMemory)
        {
            missing.push(Missing::LockedMemory);
        }

        let Some(pmu_type) = host.pmu_type.filter(|_| missing.is_empty()) else {
            return Err(Unavailable { missing });
        };
        let mut ring_size = DEFAULT_RING_SIZE;
        while ring_size > MIN_RING_SIZE && !fits(&host, ring_size, 1) {
            ring_size /= 2;
        }
        Ok(Self { pmu_type, ring_size, address_filters: host.address_filters, core_kinds: host.core_kinds })
    }
}

/// Empty only if the PMU exists.
fn missing_hardware(host: &Host) -> Vec<Missing> {
    if host.pmu_type.is_some() {
        return Vec::new();
    }
    if host.cpu_has_pt || host.vendor.is_none() {
        return vec![Missing::Driver];
    }
    let vendor =
        host.vendor.as_deref().filter(|&vendor| vendor != "GenuineIntel").map(|vendor| match vendor {
            "AuthenticAMD" => Missing::Vendor("AMD".into()),
            // A hypervisor chooses this string, and it ends up on a terminal.
            other => Missing::Vendor(other.escape_default().to_string()),
        });
    let missing: Vec<_> = vendor.into_iter().chain(host.is_guest.then_some(Missing::Hypervisor)).collect();
    if missing.is_empty() { vec![Missing::Capability] } else { missing }
}

/// Why not even a software event opens. Never empty.
fn missing_permissions(host: &Host, error: &CaptureError) -> Vec<Missing> {
    let errno = error.cause().raw_os_error();
    let too_paranoid = host.paranoid.filter(|&level| level > MAX_PARANOID);
    let first = match (errno, too_paranoid) {
        (Some(libc::EACCES), Some(level)) => return vec![Missing::Paranoid(level)],
        (Some(libc::ENOSYS), _) if host.paranoid.is_none() => Missing::PerfEvents,
        (Some(libc::EPERM | libc::ENOSYS), _) if host.has_seccomp_filter => Missing::Seccomp,
        _ => Missing::Refused(error.cause().to_string()),
    };
    // The call never got as far as the sysctl, which would stop it next.
    [first].into_iter().chain(too_paranoid.filter(|_| !host.is_admin).map(Missing::Paranoid)).collect()
}

/// Whether a ring fits in this process's own limit plus the share of the pool that `cpus` CPUs bring.
fn fits(host: &Host, aux_size: usize, cpus: usize) -> bool {
    host.lockable.is_none_or(|limit| {
        Layout { aux_size }.total()
            <= limit.per_cpu.saturating_mul(cpus.max(1)).saturating_add(limit.per_process)
    })
}

#[cfg(test)]
mod tests;
