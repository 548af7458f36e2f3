//! One started target, and the fuzzer's side of the conversation with its agent.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use ptfuzz_abi::layout::{CONTROL_FD, MAIN_IMAGE, NO_IMAGE};
use ptfuzz_abi::mailbox::{CRASHED, End, Event, Order, STOP_RUN, STOP_SIGNAL, STOP_WORKER, Settings};
use ptfuzz_abi::obstacle::Obstacle;
use rustix::process::{Signal, pidfd_send_signal};

use super::inject;
use super::output::OutputPipes;
use super::places::Breakpoints;
use super::shared::Shared;
use super::watch::Watch;
use crate::coverage::{Attachment, Coverage};
use crate::{Config, Error, Instance, Launch, Outcome, Output, Sandbox};

/// How often to look whether the target is still there. It also bounds how long a batch goes on.
const PULSE: Duration = Duration::from_millis(10);
/// How often to repeat a request to stop, which is lost if it comes just before a call that waits.
const NAG: Duration = Duration::from_millis(2);
/// How long after the time limit the worker is killed, and how long after it the whole target.
const WORKER_GRACE: Duration = Duration::from_millis(100);
const SERVER_GRACE: Duration = Duration::from_secs(5);
/// How much of a run's time may be put down to its requests for translation.
const LINK_GRACE: Duration = Duration::from_secs(5);

// SAFETY: libc reserves only the first few real-time signals, and this one goes to another process.
const STOP: Signal = unsafe { Signal::from_raw_unchecked(STOP_SIGNAL) };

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

/// How a run went.
pub struct Report {
    pub outcome: Outcome,
    pub elapsed: Duration,
    /// Why the worker did not restore itself.
    pub obstacle: Option<Obstacle>,
}

pub struct Session {
    instance: Instance,
    shared: Shared,
    settings: Settings,
    translates: bool,
    /// Where the server has mapped the code cache, or zero.
    code_cache: u64,
    pub output: Option<OutputPipes>,
    pub breakpoints: Breakpoints,
    pub early_forks: EarlyForks,
    /// The process that takes the next run.
    pub worker: Pid,
    /// What has changed that only a new start undoes.
    pub taint: Option<Obstacle>,
    /// Whether the last run needed the input on disk, and so the next one probably does.
    writes_input_ahead: bool,
    /// Which input of the batch is running, or was last.
    pub position: usize,
    /// The time that the target has had for it, as far as the fuzzer has seen.
    spent: Duration,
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
            input_is_stdin: sandbox.input_is_stdin(),
            output_is_null: config.output == Output::Discard,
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
            instance,
            shared,
            settings,
            translates: translate,
            code_cache: 0,
            output: pipes,
            breakpoints: Breakpoints::new(config.snapshot_at.clone(), config.exit_at.clone()),
            early_forks,
            worker,
            taint: None,
            writes_input_ahead: false,
            position: 0,
            spent: Duration::ZERO,
            watch,
        };
        session.start_first_agent(worker).map_err(Error::setup("put the agent into the target"))?;
        Ok(session)
    }

    /// Starts an agent that may come to the snapshot point.
    fn start_first_agent(&mut self, pid: Pid) -> std::io::Result<()> {
        if self.translates {
            self.code_cache = inject::place_code_cache(pid)?;
        }
        self.breakpoints.on_exec(pid).map_err(std::io::Error::other)?;
        inject::start_agent(pid, MAIN_IMAGE, self.code_cache)
    }

    /// The process that holds the snapshot.
    pub fn server(&self) -> Pid {
        self.instance.pid()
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

    /// Runs `inputs` in turn until the fuzzer is needed. The report is on the one at [`Self::position`].
    pub fn run(
        &mut self,
        coverage: &mut Coverage,
        mut inputs: &[&[u8]],
        limit: Duration,
        restore_in_place: bool,
    ) -> Result<Report, Lost> {
        let input_on_disk = self.writes_input_ahead;
        if input_on_disk {
            inputs = &inputs[..1];
            self.write_input_file(inputs[0]);
        }
        self.shared.set_batch(inputs);
        self.position = 0;
        self.shared.mailbox().wants_endings.store(coverage.wants_endings().into(), Relaxed);

        let order = Order { counters: coverage.counters_in_use(), input_on_disk, restore_in_place };
        let event = self.converse_after(order.encode(), coverage, inputs, limit)?;
        let elapsed = self.spent;
        let (end, obstacle) = match event {
            Event::Done { end, obstacle, used_input_file } => {
                self.writes_input_ahead = used_input_file;
                let grace = match end {
                    _ if obstacle.is_none() || self.shared.mailbox().forks.load(Relaxed) == 0 => SERVER_GRACE,
                    // What a run that exits leaves behind may use the rest of its time.
                    End::Exited(_) => limit.saturating_sub(elapsed),
                    _ => Duration::ZERO,
                };
                if obstacle.is_some()
                    && !matches!(self.converse_after([0; 2], coverage, inputs, grace)?, Event::Ready { .. })
                {
                    return Err(Lost::Broken("a run ended twice".into()));
                }
                (end, obstacle)
            }
            Event::Ready { last_worker } if elapsed < limit => (last_worker, Some(Obstacle::WorkerDied)),
            _ => (End::Stopped, Some(Obstacle::WorkerDied)),
        };
        if !self.instance.journal().undo() {
            self.taint = Some(Obstacle::Files);
        }

        let reported = self.shared.mailbox().child_crash.load(Relaxed).checked_sub(CRASHED);
        let observed = self.watch.as_mut().and_then(Watch::take_crash);
        let elsewhere = reported.map(|signal| signal as i32).or(observed).map(Outcome::from_signal);
        let outcome = match end {
            _ if let Some(crash @ Outcome::Crashed(_)) = elsewhere => crash,
            End::Exited(status) => Outcome::Exited(status),
            End::Signalled(signal) => Outcome::from_signal(signal.into()),
            End::Stopped => Outcome::TimedOut,
        };
        Ok(Report { outcome, elapsed, obstacle })
    }

    fn write_input_file(&mut self, input: &[u8]) {
        let file = self.instance.input_file();
        // It fails if the target has filled its scratch space, which a new start empties.
        if file.write_all_at(input, 0).and_then(|()| file.set_len(input.len() as u64)).is_err() {
            self.taint = Some(Obstacle::Files);
        }
    }

    fn converse_after(
        &mut self,
        answer: [u64; 2],
        coverage: &mut Coverage,
        inputs: &[&[u8]],
        limit: Duration,
    ) -> Result<Event, Lost> {
        self.converse(Some((answer, coverage)), inputs, limit)
    }

    /// Gives the answer that is due, if any, and serves events until a run has ended or a worker is ready.
    fn converse(
        &mut self,
        due: Option<([u64; 2], &mut Coverage)>,
        inputs: &[&[u8]],
        mut limit: Duration,
    ) -> Result<Event, Lost> {
        let (mut answer, mut coverage) = due.unzip();
        self.spent = Duration::ZERO;
        let longest = limit.saturating_add(LINK_GRACE);
        loop {
            let before = self.spent;
            let event = self.next_event(answer, limit, inputs.len())?;
            self.watch.iter_mut().for_each(Watch::catch_up);
            if let Event::Done { .. } = event {
                return Ok(event);
            }
            answer = Some([0; 2]);
            // If it has been killed since, nobody needs the answer.
            let Some(sender) = self.shared.sender() else { continue };
            match (event, &mut coverage) {
                (Event::Ready { .. }, _) => {
                    self.worker = sender;
                    return Ok(event);
                }
                (Event::Failed { len }, _) => {
                    return Err(Lost::Broken(crate::printable_tail(self.shared.payload(len))));
                }
                (Event::Tainted(why), _) => self.taint = Some(why),
                (Event::WantInputFile, _) => self.write_input_file(inputs[self.position]),
                (Event::AboutToChange { directory, len }, _) => {
                    let path = self.shared.payload(len).to_vec();
                    self.instance.journal().note(sender, directory, &path);
                }
                (Event::Exec, coverage) => {
                    answer = None;
                    self.follow_exec(sender, coverage.as_deref_mut())?;
                }
                (Event::CodeMapped { .. }, None) => self.breakpoints.on_code_mapped(self.instance.pid())?,
                (Event::WantHelper, None) if self.early_forks != EarlyForks::Refused => {
                    self.early_forks = EarlyForks::Made;
                    answer = Some([1, 0]);
                }
                (Event::SnapshotPoint { trap: 0, alone: false }, None)
                    if self.early_forks == EarlyForks::Made =>
                {
                    return Err(Lost::Stuck);
                }
                (Event::SnapshotPoint { trap, .. }, None) => {
                    answer = Some(self.breakpoints.on_snapshot_point(sender, trap)?)
                }
                (Event::ExecFailed, _) | (_, None) => {}
                (_, Some(coverage)) => {
                    // On a busy core, each of a first run's thousands of requests may wait for its turn.
                    if matches!(event, Event::Link { .. }) && self.spent < limit {
                        limit = limit.saturating_add(self.spent.saturating_sub(before)).min(longest);
                    }
                    answer = Some(coverage.serve(event, sender, &self.shared)?);
                }
            }
        }
    }

    /// `coverage` is `None` before the snapshot point.
    fn follow_exec(&mut self, process: Pid, coverage: Option<&mut Coverage>) -> Result<(), Lost> {
        let lost = |cause| Lost::Broken(format!("cannot follow it through execve: {cause}"));
        // Any earlier run may have written over them.
        self.shared.set_settings(self.settings);
        if !inject::follow_exec(&self.shared, process).map_err(lost)? {
            return Ok(());
        }
        if process == self.server() {
            return self.start_first_agent(process).map_err(lost);
        }
        let code_cache = inject::place_code_cache(process).map_err(lost)?;
        let target = Attachment { process, image: NO_IMAGE, shared: &self.shared, code_cache };
        match coverage.map(|coverage| coverage.adopt(target)).transpose()?.flatten() {
            Some(image) => inject::start_agent(process, image, code_cache),
            None => inject::start_agent(process, NO_IMAGE, 0),
        }
        .map_err(lost)
    }

    /// Gives `answer` and waits. Asks the target to stop once it has had `limit`.
    fn next_event(
        &mut self,
        answer: Option<[u64; 2]>,
        limit: Duration,
        batch_len: usize,
    ) -> Result<Event, Lost> {
        let mut since = Instant::now();
        answer.inspect(|&answer| self.shared.answer(answer));
        loop {
            let overdue = self.spent.checked_sub(limit);
            if let Some(overdue) = overdue {
                if overdue > SERVER_GRACE {
                    return Err(Lost::Stuck);
                }
                self.shared
                    .mailbox()
                    .stop
                    .store(if overdue < WORKER_GRACE { STOP_RUN } else { STOP_WORKER }, Relaxed);
                if overdue >= WORKER_GRACE {
                    // The server may act on this late, and kill the next worker in the midst of another run.
                    self.taint = Some(Obstacle::WorkerDied);
                }
                let _ = pidfd_send_signal(self.instance.pidfd(), STOP);
            }
            let posted =
                self.shared.await_event(overdue.map_or_else(|| PULSE.min(limit - self.spent), |_| NAG));
            let now = Instant::now();
            self.spent += now - std::mem::replace(&mut since, now);
            let position = self.shared.close_batch().clamp(self.position, batch_len - 1);
            if std::mem::replace(&mut self.position, position) != position {
                self.spent = Duration::ZERO;
            }
            if posted {
                return self.shared.event().ok_or_else(|| Lost::Broken("it wrote over the agent".into()));
            }
            if self.instance.try_wait().is_some() {
                return Err(Lost::Died);
            }
        }
    }
}
