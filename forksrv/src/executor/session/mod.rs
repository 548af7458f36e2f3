//! One started target, with an agent in each of its programs.

mod conversation;
mod patience;
mod run;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use ptfuzz_abi::daemon::{Daemon, PATH_LEN, Socket};
use ptfuzz_abi::layout::{CONTROL_FD, MAIN_IMAGE, NO_IMAGE};
use ptfuzz_abi::mailbox::{End, Event, Settings};
use ptfuzz_abi::obstacle::Obstacle;
use rustix::process::{PidfdFlags, pidfd_open};

pub use self::patience::Patience;
pub use self::run::Report;
use super::inject;
use super::output::OutputPipes;
use super::places::Breakpoints;
use super::shared::Shared;
use super::watch::Watch;
use crate::coverage::{Attachment, Coverage};
use crate::sandbox::ends_within;
use crate::{Activation, Config, Error, Instance, Launch, Listen, Output, Sandbox, SandboxKind, Target};

const BACKGROUND_GRACE: Duration = Duration::from_millis(300);

/// Why a session cannot go on.
#[derive(Debug)]
pub enum Lost {
    /// The process that was started has gone.
    Died,
    /// It answers no more, or one run needs more code than the cache holds.
    Stuck,
    /// The agent has failed, or something has written over it.
    Broken(String),
    /// The fuzzer's own side has failed.
    Fatal(Error),
}

impl From<Error> for Lost {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// What becomes of a target that forks before it touches its input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EarlyForks {
    /// It goes on, in the hope that the child ends before the snapshot point and leaves the input alone.
    Allowed,
    /// The same, and it has happened.
    Made,
    /// Its first fork is the snapshot point.
    Refused,
}

pub struct Session {
    instance: Instance,
    /// The process that holds the snapshot, or until then the first.
    server: (Pid, OwnedFd),
    shared: Shared,
    settings: Settings,
    sandbox_kind: SandboxKind,
    translates: bool,
    /// Where the server has mapped the code cache, or zero.
    code_cache: u64,
    pub output: Option<OutputPipes>,
    /// What a daemon has sent to the client in this run, if output is captured.
    pub replies: Vec<u8>,
    pub breakpoints: Breakpoints,
    pub early_forks: EarlyForks,
    /// The process that takes the next run.
    pub worker: Pid,
    /// What has changed that only a new start undoes.
    pub taint: Option<Obstacle>,
    /// Which input of the batch is running, or was last.
    pub position: usize,
    /// The time that the target has had for it, as far as the fuzzer has seen.
    spent: Duration,
    /// Set for a run whose wait for its core does not count.
    pub patience: Option<Patience>,
    /// The observer, which passes from one session to the next.
    pub watch: Option<Watch>,
}

impl Session {
    /// Starts the target and its agent. [`Self::await_snapshot_point`] comes next.
    pub fn launch(
        sandbox: &Sandbox,
        config: &Config,
        translate: bool,
        cpu: usize,
        early_forks: EarlyForks,
        mut watch: Option<Watch>,
    ) -> Result<Self, Error> {
        let mut shared = Shared::new().map_err(Error::setup("create shared memory"))?;
        inject::store_agent(&shared).map_err(Error::setup("store the agent"))?;
        let pipes = (config.output == Output::Capture).then(OutputPipes::new).transpose();
        let (pipes, writers) = pipes.map_err(Error::setup("create a pipe"))?.unzip();
        let [stdout, stderr] = [0, 1].map(|stream| writers.as_ref().map(|writers| writers[stream].as_fd()));
        let extra_fds = &[(shared.fd(), CONTROL_FD)];
        let instance = sandbox.spawn(&Launch { stdout, stderr, extra_fds, cpu: Some(cpu), steady: true })?;
        if let Some(watch) = &mut watch {
            watch.follow(instance.pidfd()).map_err(Error::setup("show the target to the eBPF observer"))?;
        }

        let mut settings = Settings {
            memory_limit: sandbox.memory_limit().unwrap_or(0),
            identity: sandbox.identity(),
            crash_exit_code: sandbox.crash_exit_code(),
            has_namespaces: sandbox.kind() == SandboxKind::Namespaces,
            input_is_stdin: sandbox.input_is_stdin(),
            output_is_null: config.output == Output::Discard,
            is_guarded: sandbox.guarded_end().is_some(),
            daemon: describe_daemon(&config.target).map_err(Error::setup("find the socket's folder"))?,
            input_path: [0; _],
        };
        // The file exists, so its path is shorter than the kernel's limit.
        settings
            .input_path
            .iter_mut()
            .zip(instance.input_path().as_os_str().as_bytes())
            .for_each(|(to, from)| *to = *from);
        shared.set_settings(settings);
        let worker = instance.pid();
        let mut session = Self {
            server: hold(worker)?,
            instance,
            shared,
            settings,
            sandbox_kind: sandbox.kind(),
            translates: translate,
            code_cache: 0,
            output: pipes,
            replies: Vec::new(),
            breakpoints: Breakpoints::new(config.snapshot_at.clone(), config.exit_at.clone()),
            early_forks,
            worker,
            taint: None,
            position: 0,
            spent: Duration::ZERO,
            patience: None,
            watch,
        };
        session.start_first_agent(worker).map_err(Error::setup("put the agent into the target"))?;
        Ok(session)
    }

    /// Starts an agent that may come to the snapshot point.
    fn start_first_agent(&mut self, pid: Pid) -> std::io::Result<()> {
        let code_cache = if self.translates { inject::place_code_cache(pid)? } else { 0 };
        self.breakpoints.on_exec(pid).map_err(std::io::Error::other)?;
        inject::start_agent(pid, MAIN_IMAGE, code_cache)
    }

    /// Ends the target, so that the next run starts it again.
    pub fn end(&mut self) {
        self.instance.end();
        self.taint.get_or_insert(Obstacle::ServerLost);
    }

    /// The process that holds the snapshot.
    pub fn server(&self) -> Pid {
        self.server.0
    }

    /// Whether it has gone. A daemon may get to its snapshot point in any of its processes.
    fn server_has_ended(&self, has_snapshot: bool) -> bool {
        (has_snapshot || self.settings.daemon.is_none()) && ends_within(self.server.1.as_fd(), Duration::ZERO)
    }

    /// Answers the offer of a snapshot point.
    fn on_snapshot_point(&mut self, sender: Pid, trap: u64, code_cache: u64) -> Result<[u64; 2], Error> {
        let answer = self.breakpoints.on_snapshot_point(sender, trap)?;
        if answer[0] != 0 {
            (self.server, self.code_cache) = (hold(sender)?, code_cache);
            // The agent is the client from here on, and needs its port.
            self.instance.client = Default::default();
        }
        Ok(answer)
    }

    /// The sockets on which the target takes input. One that goes into the background gets a moment to open them.
    pub fn sockets(&self) -> Vec<Listen> {
        let Ok(census) = self.instance.census() else { return Vec::new() };
        let started = Instant::now();
        loop {
            let sockets = census.socket_names();
            let is_in_background = self.early_forks == EarlyForks::Made && census.threads().len() > 1;
            if !sockets.is_empty() || !is_in_background || started.elapsed() > BACKGROUND_GRACE {
                return sockets;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// What coverage needs to know of a target at its snapshot point.
    pub fn attachment(&self) -> Attachment<'_> {
        Attachment {
            process: self.server(),
            image: MAIN_IMAGE,
            shared: &self.shared,
            code_cache: self.code_cache,
        }
    }

    /// Lets the target run up to its first touch of the input. Gives its end instead if it never gets there.
    pub fn await_snapshot_point(&mut self, limit: Duration) -> Result<Option<End>, Lost> {
        Ok(match self.converse(None, &[&[]], limit)? {
            Event::Done { end, .. } => Some(end),
            _ => {
                self.output.iter_mut().for_each(OutputPipes::note_snapshot_point);
                // No input is to blame for what has crashed so far.
                self.watch.as_mut().and_then(Watch::take_crash);
                None
            }
        })
    }

    /// `coverage` is `None` before the snapshot point.
    fn follow_exec(&mut self, process: Pid, coverage: Option<&mut Coverage>) -> Result<(), Lost> {
        let lost = |cause| Lost::Broken(format!("cannot follow it through execve: {cause}"));
        // Any earlier run may have written over them.
        self.shared.set_settings(self.settings);
        if !inject::follow_exec(&self.shared, process, self.sandbox_kind).map_err(lost)? {
            return Ok(());
        }
        if coverage.is_none() && (process == self.server() || self.settings.daemon.is_some()) {
            return self.start_first_agent(process).map_err(lost);
        }
        self.watch.iter_mut().try_for_each(Watch::report_faults).map_err(lost)?;
        let code_cache = inject::place_code_cache(process).map_err(lost)?;
        let target = Attachment { process, image: NO_IMAGE, shared: &self.shared, code_cache };
        match coverage.map(|coverage| coverage.adopt(target)).transpose()?.flatten() {
            Some(image) => inject::start_agent(process, image, code_cache),
            None => inject::start_agent(process, NO_IMAGE, 0),
        }
        .map_err(lost)
    }
}

fn hold(pid: Pid) -> Result<(Pid, OwnedFd), Error> {
    let known = rustix::process::Pid::from_raw(pid.as_raw()).ok_or(rustix::io::Errno::SRCH);
    let pidfd = known.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()));
    Ok((pid, pidfd.map_err(Error::setup("open a pidfd"))?))
}

fn describe_daemon(target: &Target) -> std::io::Result<Option<Daemon>> {
    let socket = match &target.listen {
        None => return Ok(None),
        Some(Listen::Tcp(port)) => Socket::Tcp(*port),
        Some(Listen::Udp(port)) => Socket::Udp(*port),
        Some(Listen::Unix(path)) => {
            // The daemon may have left the folder by the time that the client connects.
            let name = match path.as_os_str().as_bytes() {
                [b'@', name @ ..] => [&[0], name].concat(),
                _ => std::path::absolute(path)?.into_os_string().into_encoded_bytes(),
            };
            let mut bytes = [0; PATH_LEN];
            let room =
                bytes[..PATH_LEN - 1].get_mut(..name.len()).ok_or(std::io::ErrorKind::InvalidFilename)?;
            room.copy_from_slice(&name);
            Socket::Unix(bytes, name.len())
        }
    };
    Ok(Some(Daemon { socket, is_inetd: target.activation == Some(Activation::Inetd) }))
}
