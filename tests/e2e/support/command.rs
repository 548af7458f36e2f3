//! The `ptfuzz` command and its output folder.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

use super::folder;
use super::processes::{MARK, Running, wait_until};

pub fn ptfuzz() -> Command {
    let mut command = Command::new(super::ptfuzz_path());
    command.stdin(Stdio::null());
    command
}

/// The files in `folder`, sorted.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let mut files: Vec<_> =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()).collect();
    files.sort();
    files
}

/// A folder of seeds and a place for the output.
pub struct Campaign(TempDir);

impl Campaign {
    pub fn new(seeds: &[&str]) -> Self {
        let campaign = Self(folder());
        fs::create_dir(campaign.seeds()).unwrap();
        for (index, seed) in seeds.iter().enumerate() {
            fs::write(campaign.seeds().join(index.to_string()), seed).unwrap();
        }
        campaign
    }

    pub fn seeds(&self) -> PathBuf {
        self.0.path().join("seeds")
    }

    pub fn out(&self) -> PathBuf {
        self.0.path().join("out")
    }

    /// Fuzzes with a fixed random seed. `-i` is left out if there are no seeds.
    pub fn command(&self, options: &[&str], program: &Path, arguments: &[&str]) -> Command {
        let mut command = ptfuzz();
        if !files_in(&self.seeds()).is_empty() {
            command.arg("-i").arg(self.seeds());
        }
        command.args(["-s", "1", "-o"]).arg(self.out()).args(options);
        command.arg("--").arg(program).args(arguments);
        command
    }

    pub fn run(&self, options: &[&str], program: &Path, arguments: &[&str]) -> Output {
        self.command(options, program, arguments).output().unwrap()
    }

    /// Fuzzes `program @@` in a process group of its own, as a shell would. Its processes are marked with the folder.
    pub fn start(&self, options: &[&str], program: &Path) -> Running {
        let mut command = self.command(options, program, &["@@"]);
        Running::start(command.env(MARK, self.out()).process_group(0), "/dev/null".as_ref())
    }

    #[track_caller]
    pub fn finish(&self, options: &[&str], program: &Path, arguments: &[&str]) {
        let output = self.run(options, program, arguments);
        assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    }

    #[track_caller]
    pub fn await_fuzzing(&self) {
        wait_until("the campaign has begun", || self.out().join("default/fuzzer_stats").exists());
    }

    pub fn stats(&self) -> BTreeMap<String, String> {
        let text = fs::read_to_string(self.out().join("default/fuzzer_stats")).unwrap();
        let pairs = text.lines().filter_map(|line| line.split_once(':'));
        pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect()
    }

    pub fn count(&self, key: &str) -> u64 {
        self.stats()[key].parse().unwrap()
    }

    /// The inputs saved in `queue`, `crashes` or `hangs`.
    pub fn finds(&self, kind: &str) -> Vec<Vec<u8>> {
        let files = files_in(&self.out().join("default").join(kind));
        let is_find = |path: &&PathBuf| path.file_name().unwrap().as_encoded_bytes().starts_with(b"id:");
        files.iter().filter(is_find).map(|path| fs::read(path).unwrap()).collect()
    }
}
