//! The processes that one test has started, or has caused and knows by a variable that they all inherit.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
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

/// A process that does not outlive its test. Dropping it is `kill -9`.
pub struct Running(Child);

impl Running {
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let log = File::create(log).unwrap();
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn();
        Self(child.unwrap_or_else(|error| panic!("{command:?}: {error}; run scripts/test")))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// Waits for its end, and tells whether that was in good order.
    pub fn succeeds(mut self) -> bool {
        self.0.wait().unwrap().success()
    }

    /// Sends SIGTERM, and expects a clean end.
    #[track_caller]
    pub fn stop(self) {
        kill(self.pid(), Signal::SIGTERM).unwrap();
        assert!(self.succeeds());
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
