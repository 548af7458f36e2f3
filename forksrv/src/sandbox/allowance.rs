//! How much memory a target may use unless the user says otherwise.

use std::path::Path;
use std::sync::LazyLock;

/// A quarter of the machine's memory, or of what the fuzzer's container or job may use.
pub(super) fn default_resident_limit() -> u64 {
    static LIMIT: LazyLock<u64> = LazyLock::new(|| {
        let (machine, groups) = (rustix::system::sysinfo(), std::fs::read_to_string("/proc/self/cgroup"));
        let of_groups = least_limit(Path::new("/sys/fs/cgroup"), &groups.unwrap_or_default());
        (machine.totalram * u64::from(machine.mem_unit)).min(of_groups.unwrap_or(u64::MAX)) / 4
    });
    *LIMIT
}

/// Over the listed `groups` and all above them. A container may see its own as the top of `mount`.
fn least_limit(mount: &Path, groups: &str) -> Option<u64> {
    let files = groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => Some((mount.to_owned(), group, "memory.max")),
        [_, "memory", group] => Some((mount.join("memory"), group, "memory.limit_in_bytes")),
        _ => None,
    });
    let files = files.flat_map(|(top, group, name)| {
        Path::new(group.trim_start_matches('/')).ancestors().map(move |group| top.join(group).join(name))
    });
    files.filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[test]
fn the_tightest_group_counts_in_either_version() {
    let mount = tempfile::tempdir().unwrap();
    for (file, limit) in [
        ("job/memory.max", "500\n"),
        ("job/step/memory.max", "max\n"),
        ("memory/memory.limit_in_bytes", "70\n"),
    ] {
        let file = mount.path().join(file);
        std::fs::create_dir_all(file.parent().unwrap()).and_then(|()| std::fs::write(file, limit)).unwrap();
    }
    assert_eq!(least_limit(mount.path(), "0::/job/step\n"), Some(500));
    assert_eq!(least_limit(mount.path(), "3:cpu:/job\n4:memory:/docker/abc\n0::/\n"), Some(70));
    assert_eq!(least_limit(mount.path(), "0::/other\n"), None);
}
