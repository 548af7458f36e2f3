//! Discovery against fake `/proc` and `/sys` trees.

use std::assert_matches;
use std::{fs, io};

use super::*;
use crate::pt::error::Action;

const CPUINFO: &str = "proc/cpuinfo";
const STATUS: &str = "proc/self/status";
const LIMITS: &str = "proc/self/limits";
const RELEASE: &str = "proc/sys/kernel/osrelease";
const PARANOID: &str = "proc/sys/kernel/perf_event_paranoid";
const MLOCK: &str = "proc/sys/kernel/perf_event_mlock_kb";
const TYPE: &str = "sys/bus/event_source/devices/intel_pt/type";
const FILTERING: &str = "sys/bus/event_source/devices/intel_pt/caps/ip_filtering";
const RANGES: &str = "sys/bus/event_source/devices/intel_pt/caps/num_address_ranges";

const SMALL_LIMIT: &str = "Max locked memory         65536                65536                bytes";
const WORKING: [(&str, &str); 10] = [
    (CPUINFO, "processor\t: 0\nvendor_id\t: GenuineIntel\nflags\t\t: fpu intel_pt sse\n\nprocessor\t: 1"),
    (STATUS, "CapEff:\t0000000000000000\nSeccomp:\t0\nSeccomp_filters:\t0"),
    (LIMITS, "Max locked memory         8388608              8388608              bytes"),
    (RELEASE, "6.1.0-18-amd64"),
    (PARANOID, "2"),
    (MLOCK, "516"),
    (TYPE, "10"),
    (FILTERING, "1"),
    (RANGES, "2"),
    ("sys/devices/system/cpu/online", "0-3"),
];

/// A working Intel machine with some files changed. An empty text removes the file.
fn host(changes: &[(&str, &str)]) -> Host {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in WORKING.iter().chain(changes) {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if text.is_empty() { fs::remove_file(path) } else { fs::write(path, format!("{text}\n")) }.unwrap();
    }
    Host::read(root.path())
}

fn judge(changes: &[(&str, &str)]) -> Result<Support, Unavailable> {
    Support::judge(host(changes), |_| Ok(()))
}

fn failure(action: Action, errno: i32) -> Result<(), CaptureError> {
    Err(action.failed(io::Error::from_raw_os_error(errno)))
}

fn when_every_open_fails(errno: i32, changes: &[(&str, &str)]) -> Unavailable {
    Support::judge(host(changes), |_| failure(Action::Open, errno)).unwrap_err()
}

#[test]
fn working_machine_is_described() {
    let core_kinds = vec![CoreKind { name: "cpu", cpus: vec![0, 1, 2, 3] }];
    assert_eq!(judge(&[]), Ok(Support { pmu_type: 10, ring_size: 4 << 20, address_filters: 2, core_kinds }));
}

#[test]
fn filters_follow_the_capabilities() {
    for (change, filters) in
        [((FILTERING, "0"), 0), ((RANGES, ""), 0), ((RANGES, "4"), 4), ((RANGES, "a"), 4)]
    {
        assert_eq!(judge(&[change]).unwrap().address_filters, filters, "{change:?}");
    }
}

#[test]
fn hybrid_core_kinds_are_listed() {
    let support = judge(&[
        ("sys/bus/event_source/devices/cpu_core/cpus", "0-1,4"),
        ("sys/bus/event_source/devices/cpu_atom/cpus", "2-3"),
    ]);
    let kinds =
        [CoreKind { name: "cpu_core", cpus: vec![0, 1, 4] }, CoreKind { name: "cpu_atom", cpus: vec![2, 3] }];
    assert_eq!(support.unwrap().core_kinds, kinds);
}

#[test]
fn ring_starts_within_one_workers_share_of_locked_memory() {
    let ring_size = |change| judge(&[(LIMITS, SMALL_LIMIT), change]).unwrap().ring_size >> 10;
    assert_eq!(ring_size((MLOCK, "516")), 512);
    assert_eq!(ring_size((MLOCK, "100")), 256);
    assert_eq!(ring_size((PARANOID, "-1")), 4096);
    assert_eq!(ring_size((STATUS, "CapEff:\t0000000000004000")), 4096);
    assert_eq!(ring_size((LIMITS, "Max locked memory         unlimited   unlimited   bytes")), 4096);
}

#[test]
fn absent_pmu_is_traced_to_its_cause() {
    for (cpuinfo, cause) in [
        ("vendor_id\t: AuthenticAMD\nflags\t: fpu", Missing::Vendor("AMD".into())),
        ("vendor_id\t: \x1b[2J\nflags\t: fpu", Missing::Vendor("\\u{1b}[2J".into())),
        ("vendor_id\t: GenuineIntel\nflags\t: fpu hypervisor", Missing::Hypervisor),
        ("vendor_id\t: GenuineIntel\nflags\t: fpu", Missing::Capability),
        ("vendor_id\t: GenuineIntel\nflags\t: fpu intel_pt", Missing::Driver),
        ("", Missing::Driver),
    ] {
        assert_eq!(judge(&[(TYPE, ""), (CPUINFO, cpuinfo)]).unwrap_err().missing, [cause]);
    }
}

#[test]
fn what_works_in_practice_is_not_held_against_the_machine() {
    // Mainline kernels treat level 3 as 2, and a hypervisor can pass PT through.
    let guest = "vendor_id\t: GenuineIntel\nflags\t: hypervisor intel_pt";
    assert!(judge(&[(PARANOID, "3"), (STATUS, "Seccomp:\t2"), (CPUINFO, guest)]).is_ok());
}

#[test]
fn refusal_is_traced_to_its_cause() {
    let missing = |errno, changes: &[_]| when_every_open_fails(errno, changes).missing;
    assert_eq!(missing(libc::EACCES, &[(PARANOID, "4"), (STATUS, "Seccomp:\t2")]), [Missing::Paranoid(4)]);
    assert_eq!(missing(libc::EPERM, &[(STATUS, "Seccomp:\t2")]), [Missing::Seccomp]);
    assert_eq!(missing(libc::ENOSYS, &[(PARANOID, "")]), [Missing::PerfEvents]);
    assert_matches!(missing(libc::EACCES, &[])[..], [Missing::Refused(_)]);
}

#[test]
fn failed_pt_trial_is_traced_to_its_cause() {
    for (action, errno, cause) in
        [(Action::Open, libc::EBUSY, Missing::Busy), (Action::Map, libc::EPERM, Missing::LockedMemory)]
    {
        let try_out = |source| if source == Source::Software { Ok(()) } else { failure(action, errno) };
        assert_eq!(Support::judge(host(&[]), try_out).unwrap_err().missing, [cause]);
    }
}

#[test]
fn every_missing_condition_is_reported_at_once() {
    let unavailable = when_every_open_fails(
        libc::EPERM,
        &[
            (TYPE, ""),
            (CPUINFO, "vendor_id\t: AuthenticAMD\nflags\t: hypervisor"),
            (RELEASE, "5.4.0-generic"),
            (STATUS, "Seccomp:\t2"),
            (PARANOID, "3"),
            (MLOCK, "4"),
            (LIMITS, SMALL_LIMIT),
        ],
    );
    assert_eq!(
        unavailable.summary(),
        "the CPU is AMD, not Intel; this is a virtual machine without PT; Linux 5.4.0-generic is older than 5.13; \
         a seccomp filter blocks perf_event_open; kernel.perf_event_paranoid is 3; too little memory may be locked"
    );
    assert!(unavailable.to_string().contains("is 3: run `sudo sysctl kernel.perf_event_paranoid=2`"));
}

#[test]
fn real_host_is_readable() {
    let host = Host::read(Path::new("/"));
    assert!(host.vendor.is_some() && host.version().is_some());
    let cpu = nix::sched::sched_getcpu().unwrap();
    assert!(host.core_kinds.iter().any(|kind| kind.cpus.contains(&cpu)));
}
