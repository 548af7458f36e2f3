//! The facts in `/proc` and `/sys` that bear on PT.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

const PMUS: &str = "sys/bus/event_source/devices";
const CAP_IPC_LOCK: u32 = 14;
const CAP_SYS_ADMIN: u32 = 21;

/// Cores of one design. Kinds may emit different packets for the same run, so check PT on each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CoreKind {
    /// The kernel's name: `cpu_core`, `cpu_atom` or `cpu_lowpower` on a hybrid CPU, else `cpu`.
    pub name: &'static str,
    /// The numbers of its CPUs.
    pub cpus: Vec<usize>,
}

/// A fact that cannot be read is `None`, false or empty.
pub struct Host {
    pub vendor: Option<String>,
    pub is_guest: bool,
    pub cpu_has_pt: bool,
    pub release: Option<String>,
    pub pmu_type: Option<u32>,
    pub address_filters: usize,
    pub paranoid: Option<i32>,
    pub is_admin: bool,
    pub has_seccomp_filter: bool,
    /// `None` also where there is no limit.
    pub lockable: Option<Lockable>,
    pub core_kinds: Vec<CoreKind>,
}

/// The bytes of ring that may be mapped.
#[derive(Clone, Copy)]
pub struct Lockable {
    /// Each CPU adds this much to a pool that all of a user's processes share.
    pub per_cpu: usize,
    /// What a process may take beyond the pool.
    pub per_process: usize,
}

impl Host {
    pub fn read(root: &Path) -> Self {
        let text = |path: &str| Some(fs::read_to_string(root.join(path)).ok()?.trim().to_owned());
        let pt = |name: &str| text(&format!("{PMUS}/intel_pt/{name}"));
        let pt_cap = |name: &str| hex(&pt(&format!("caps/{name}"))?);

        let cpu = first_paragraph(&root.join("proc/cpuinfo"));
        let has_flag = |flag| field(&cpu, "flags").is_some_and(|flags| flags.split(' ').any(|it| it == flag));
        let status = text("proc/self/status").unwrap_or_default();
        let capable =
            |bit: u32| field(&status, "CapEff").and_then(hex).is_some_and(|set| set >> bit & 1 == 1);
        let paranoid = text("proc/sys/kernel/perf_event_paranoid").and_then(|level| level.parse().ok());
        let lockable = || {
            let kib: usize = text("proc/sys/kernel/perf_event_mlock_kb")?.parse().ok()?;
            let limits = text("proc/self/limits")?;
            let soft_limit = field(&limits, "Max locked memory")?.split(' ').next()?;
            Some(Lockable { per_cpu: kib.saturating_mul(1024), per_process: soft_limit.parse().ok()? })
        };

        let kind = |name, path: &str| Some(CoreKind { name, cpus: cpu_list(&text(path)?)? });
        let mut core_kinds: Vec<_> = ["cpu_core", "cpu_atom", "cpu_lowpower"]
            .into_iter()
            .filter_map(|name| kind(name, &format!("{PMUS}/{name}/cpus")))
            .collect();
        if core_kinds.is_empty() {
            core_kinds.extend(kind("cpu", "sys/devices/system/cpu/online"));
        }

        Self {
            vendor: field(&cpu, "vendor_id").map(str::to_owned),
            is_guest: has_flag("hypervisor"),
            cpu_has_pt: has_flag("intel_pt"),
            release: text("proc/sys/kernel/osrelease"),
            pmu_type: pt("type").and_then(|number| number.parse().ok()),
            address_filters: match pt_cap("ip_filtering") {
                // The driver knows four ranges, however many the CPU has.
                Some(1) => pt_cap("num_address_ranges").map_or(0, |ranges| ranges.min(4) as usize),
                _ => 0,
            },
            paranoid,
            is_admin: capable(CAP_SYS_ADMIN),
            has_seccomp_filter: field(&status, "Seccomp") == Some("2"),
            lockable: lockable().filter(|_| !capable(CAP_IPC_LOCK) && paranoid != Some(-1)),
            core_kinds,
        }
    }

    /// The kernel's major and minor version.
    pub fn version(&self) -> Option<(u32, u32)> {
        let mut numbers = self.release.as_ref()?.split(|c: char| !c.is_ascii_digit());
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    }
}

/// Of `cpuinfo`, that is the first CPU. The rest is long and the same.
fn first_paragraph(path: &Path) -> String {
    let lines =
        File::open(path).into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
}

/// The rest of the line that starts with `name` and then blanks or a colon.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    const SEPARATORS: [char; 3] = [' ', '\t', ':'];
    text.lines()
        .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(SEPARATORS)?.trim_matches(SEPARATORS)))
}

fn hex(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok()
}

/// Parses a list such as `0-3,8`.
fn cpu_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for item in text.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        cpus.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(usize::from));
    }
    Some(cpus)
}
