//! Runs a program natively or in an executor, with results that can be compared.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use forksrv::{Config, Executor, Outcome, Output, Target};
use tempfile::TempDir;

use super::folder;
use super::mode::Mode;

/// A limit that only a real hang reaches, however busy the machine.
pub const AMPLE_TIME: Duration = Duration::from_secs(30);

/// The two ways to hand over an input: as a file and as stdin.
pub const DELIVERIES: [&[&str]; 2] = [&["@@"], &[]];

/// What a run shows to the outside.
#[derive(Debug, PartialEq)]
pub struct Run {
    pub outcome: Outcome,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Run {
    pub fn of(executor: &mut Executor, input: &[u8]) -> Self {
        let outcome = executor.run(input, AMPLE_TIME).unwrap();
        let (stdout, stderr) = executor.output();
        Self { outcome, stdout: stdout.to_vec(), stderr: stderr.to_vec() }
    }

    pub fn stderr_text(&self) -> String {
        String::from_utf8_lossy(&self.stderr).into_owned()
    }

    /// Where this run first departs from `native`.
    pub fn difference_from(&self, native: &Self) -> Option<String> {
        if self.outcome != native.outcome {
            return Some(format!(
                "{:?}, natively {:?}; {}",
                self.outcome,
                native.outcome,
                self.stderr_text()
            ));
        }
        let streams = [("stdout", &self.stdout, &native.stdout), ("stderr", &self.stderr, &native.stderr)];
        let (stream, ours, theirs) = streams.into_iter().find(|(_, ours, theirs)| ours != theirs)?;
        let at = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
        let near =
            |bytes: &[u8]| bytes[at.saturating_sub(30)..bytes.len().min(at + 50)].escape_ascii().to_string();
        Some(format!("{stream} differs at byte {at}: \"{}\", natively \"{}\"", near(ours), near(theirs)))
    }
}

/// An executor that captures output.
pub fn start(target: &Target, mode: Mode) -> Executor {
    let config = Config {
        target: target.clone(),
        tracer: Some(mode.tracer),
        reset: Some(mode.reset),
        output: Output::Capture,
        ..Config::default()
    };
    Executor::start(&config).unwrap_or_else(|error| panic!("{mode}: {error}"))
}

/// A command line whose native and fuzzed runs see their input at the same path.
pub struct Subject {
    pub target: Target,
    folder: TempDir,
}

impl Subject {
    pub fn new(program: impl AsRef<OsStr>, arguments: &[&str]) -> Self {
        let args = arguments.iter().map(Into::into).collect();
        let target = Target { program: program.as_ref().into(), args, ..Target::default() };
        let mut subject = Self { target, folder: folder() };
        subject.target.input_path = arguments.contains(&"@@").then(|| subject.input_path());
        subject
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.target.env.push((name.into(), value.as_ref().into()));
        self
    }

    pub fn input_path(&self) -> PathBuf {
        self.folder.path().join("input")
    }

    /// Removes what native runs have left beside the input.
    pub fn tidy(&self) {
        fs::remove_dir_all(&self.folder).and_then(|()| fs::create_dir(&self.folder)).unwrap();
    }

    pub fn start(&self, mode: Mode) -> Executor {
        start(&self.target, mode)
    }

    /// Puts `input` in place and returns the command that runs the untouched program on it.
    pub fn native_command(&self, input: &[u8]) -> Command {
        let path = self.input_path();
        fs::write(&path, input).unwrap();
        let mut command = Command::new(&self.target.program);
        command.args(self.target.args.iter().map(|arg| if arg == "@@" { path.as_os_str() } else { arg }));
        command.env("TMPDIR", self.folder.path()).envs(self.target.env.iter().cloned());
        let on_stdin = self.target.input_path.is_none();
        command.stdin(if on_stdin { File::open(path).unwrap().into() } else { Stdio::null() });
        command
    }

    pub fn native(&self, input: &[u8]) -> Run {
        let output = self.native_command(input).output().unwrap();
        let outcome = match output.status.signal() {
            Some(signal) => Outcome::from_signal(signal),
            None => Outcome::Exited(output.status.code().unwrap() as u8),
        };
        Run { outcome, stdout: output.stdout, stderr: output.stderr }
    }

    /// Checks that one executor gives each input its native result, the first time and again.
    #[track_caller]
    pub fn assert_runs_as_native(&self, mode: Mode, inputs: &[&[u8]]) {
        let expected: Vec<Run> = inputs.iter().map(|input| self.native(input)).collect();
        let mut executor = self.start(mode);
        for round in 1..=2 {
            for (input, native) in inputs.iter().zip(&expected) {
                if let Some(difference) = Run::of(&mut executor, input).difference_from(native) {
                    let shown = input[..input.len().min(40)].escape_ascii();
                    panic!("round {round}, input \"{shown}\": {difference}\n{:?}", self.target);
                }
            }
        }
    }
}
