//! Finds the processes that one test has caused, by a variable that they all inherit.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::run::AMPLE_TIME;

/// Its value is a path that only the test uses.
pub const MARK: &str = "TEST_MARK";

/// The id and the environment of each living process with that mark.
pub fn marked(mark: &Path) -> Vec<(Pid, Vec<String>)> {
    let wanted = format!("{MARK}={}", mark.display());
    let processes = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let bytes = fs::read(entry.path().join("environ")).ok()?;
        Some((pid, String::from_utf8_lossy(&bytes).split('\0').map(String::from).collect::<Vec<_>>()))
    });
    processes.filter(|(_, variables)| variables.contains(&wanted)).collect()
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < AMPLE_TIME, "still waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
