//! Runs the untouched binary in a new process, to confirm what the fuzzing loop found.

mod autopsy;
mod bug;
mod daemon;
mod debugger;
mod fault;
mod heap_check;
mod output;
mod overrun;
mod tracer;
mod waits;

use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, panic, thread};

use rustix::process::{Pid, Resource, Rlimit, prlimit};

pub use self::autopsy::{Access, AccessKind, Cause, Crash, FaultPlace, HeapBlock, HeapError, StackFrame};
use self::autopsy::{Autopsy, Lead};
pub use self::bug::Bug;
use self::daemon::{Conversation, Observers, Talk};
use self::output::Output;
use self::tracer::Ending;
use crate::output::Pipes;
use crate::sandbox::KillSwitch;
use crate::sandbox::seccomp::Filter;
use crate::{Error, Instance, Launch, Outcome, Sandbox, SandboxKind, Target, Unguardable};

/// A watchpoint stops the target at every write, so that run gets so many times the limit.
const WATCHED_SLOWDOWN: u32 = 5;

/// Runs a target with no agent and no translation, each time in a new instance of the sandbox.
#[derive(Clone, Debug)]
pub struct Native {
    sandbox: Sandbox,
    observers: Observers,
    /// The sandbox with the guarded allocator, once the program has been surveyed for that.
    guarded: Arc<OnceLock<Result<Sandbox, Unguardable>>>,
}

/// What one native run did.
#[derive(Clone, Debug)]
pub struct NativeRun {
    /// A crash of any process, or else how the first process ended.
    pub outcome: Outcome,
    /// Its first 64 MiB.
    pub stdout: Vec<u8>,
    /// Its last 64 MiB.
    pub stderr: Vec<u8>,
    /// The first 64 MiB that a daemon has sent to its client.
    pub replies: Vec<u8>,
    /// For a crash, where in the program it happened, if that can be told.
    pub fault: Option<FaultPlace>,
    /// What else is known of a crash.
    pub crash: Crash,
    /// Set if only the guarded allocator has made it a crash, which is then given as `SIGABRT`.
    pub needs_guard: Option<crate::GuardedEnd>,
}

/// The surroundings of a native run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conditions {
    /// The campaign's address layout, clock and random bytes.
    Steady,
    /// The machine's own.
    Ordinary,
}

/// Whether an input crashes the untouched binary.
#[derive(Clone, Debug)]
pub struct Confirmation {
    /// The first conditions under which it did; `None` if it did under neither.
    pub crashed: Option<Conditions>,
    /// The run that crashed, or else the steady one.
    pub run: NativeRun,
}

impl From<Sandbox> for Native {
    fn from(sandbox: Sandbox) -> Self {
        Self { sandbox, observers: Observers::default(), guarded: Arc::default() }
    }
}

impl Native {
    /// Checks the program and picks a sandbox.
    pub fn new(target: &Target) -> Result<Self, Error> {
        Sandbox::new(target).map(Self::from)
    }

    /// With `declined`, a daemon's idleness is told from `/proc` alone even where eBPF is permitted.
    pub fn without_observer(mut self, declined: bool) -> Self {
        self.observers.declined = declined;
        self
    }

    /// Whether runs may overlap. Outside namespaces they would share a daemon's port, or the host's files.
    pub fn can_run_side_by_side(&self) -> bool {
        self.sandbox.kind() == SandboxKind::Namespaces
            || self.sandbox.kind() == SandboxKind::Landlock && self.sandbox.listen().is_none()
    }

    /// Runs `input` until every process has ended, one has crashed, or `limit` has passed.
    ///
    /// With `steady`, addresses, clocks and random bytes are the campaign's, and sleeps take no time.
    ///
    /// A daemon gets `input` as a conversation, which ends the run as `Exited(0)`. Its sleeps are always real,
    /// and `limit` counts from when it is ready.
    pub fn run(&self, input: &[u8], limit: Duration, steady: bool) -> Result<NativeRun, Error> {
        let (first, lead) = self.run_once(input, limit, steady, Lead::default())?;
        if !steady || lead == Lead::default() {
            return Ok(first);
        }
        let mut watching = self.clone();
        lead.block.inspect(|&entry| watching.sandbox.watch_block(entry));
        Ok(match watching.run_once(input, limit.saturating_mul(WATCHED_SLOWDOWN), steady, lead) {
            // Threads may take another course each time.
            Ok((second, same)) if same == lead => second,
            _ => first,
        })
    }

    /// Also gives what a second run should look out for.
    fn run_once(
        &self,
        input: &[u8],
        limit: Duration,
        steady: bool,
        lead: Lead,
    ) -> Result<(NativeRun, Lead), Error> {
        let (pipes, writers) = Pipes::new().map_err(Error::setup("create a pipe"))?;
        let (started, on_start) = mpsc::channel();
        thread::scope(|scope| {
            // On a thread of its own, the tracer can wait for any tracee and never get the caller's.
            let tracer = thread::Builder::new()
                .spawn_scoped(scope, move || self.trace(input, limit, steady, lead, writers, started))
                .map_err(Error::setup("start a thread"))?;
            let switch = on_start.recv().ok();
            let deadline = Instant::now().checked_add(limit).filter(|_| self.sandbox.listen().is_none());
            let output = Output::collect(pipes, deadline, || switch.iter().for_each(KillSwitch::pull));
            let (ending, talk) = tracer.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
            let output = output.map_err(Error::setup("read the target's output"))?;
            let (outcome, replies) = match (ending.outcome, talk.zip(self.sandbox.listen())) {
                (traced, Some((talk, listen))) => talk.conclude(traced, &self.sandbox, listen, &output)?,
                (Outcome::Killed(libc::SIGKILL), _) if output.timed_out => (Outcome::TimedOut, Vec::new()),
                (outcome, _) => (outcome, Vec::new()),
            };
            // A stripped runtime's own frames are hard to tell from the program's, but it knows the line.
            let Autopsy { place, crash, lead } = ending.autopsy;
            let panic = (outcome == Outcome::Crashed(0))
                .then(|| FaultPlace::of_panic(&output.stderr, place.as_ref()));
            let needs_guard =
                self.sandbox.guarded_end().filter(|_| matches!(crash.cause, Some(Cause::Heap(_))));
            let fault = panic.flatten().or(place);
            Ok((
                NativeRun {
                    outcome,
                    stdout: output.stdout,
                    stderr: output.stderr,
                    replies,
                    fault,
                    crash,
                    needs_guard,
                },
                lead,
            ))
        })
    }

    /// Tries `input` under steady conditions and, if it does not crash, under ordinary ones.
    pub fn confirm(&self, input: &[u8], limit: Duration) -> Result<Confirmation, Error> {
        let crashed = |run: &NativeRun| matches!(run.outcome, Outcome::Crashed(_));
        let steady = self.run(input, limit, true)?;
        if crashed(&steady) {
            let run = self.blame_heap_error(input, limit, steady);
            return Ok(Confirmation { crashed: Some(Conditions::Steady), run });
        }
        let ordinary = self.run(input, limit, false)?;
        Ok(if crashed(&ordinary) {
            let run = self.blame_heap_error(input, limit, ordinary);
            Confirmation { crashed: Some(Conditions::Ordinary), run }
        } else {
            Confirmation { crashed: None, run: steady }
        })
    }

    /// The target before its first instruction, with its input in place.
    fn start(&self, input: &[u8], launch: &Launch, filter: Filter) -> Result<Instance, Error> {
        let instance = self.sandbox.spawn_filtered(launch, Some(filter))?;
        instance.input_file().write_all_at(input, 0).map_err(Error::setup("write the input file"))?;
        if let limit @ Some(_) = self.sandbox.memory_limit() {
            prlimit(
                Pid::from_raw(instance.pid().as_raw()),
                Resource::As,
                Rlimit { current: limit, maximum: limit },
            )
            .map_err(Error::setup("set the memory limit"))?;
        }
        Ok(instance)
    }

    /// Holds `writers` to the end, so that the reader keeps the time even if the target closes its own.
    fn trace(
        &self,
        input: &[u8],
        limit: Duration,
        steady: bool,
        lead: Lead,
        writers: [io::PipeWriter; 2],
        started: Sender<KillSwitch>,
    ) -> Result<(Ending, Option<Talk>), Error> {
        let [stdout, stderr] = writers.each_ref().map(|writer| Some(writer.as_fd()));
        let launch = Launch { stdout, stderr, steady, ..Launch::default() };
        let mut instance =
            self.start(input, &launch, tracer::filter(steady, self.sandbox.guarded_end().is_some()))?;
        // The receiver outlives this thread.
        let _ = started.send(instance.kill_switch());
        let follow = |instance: &Instance| {
            tracer::follow(instance, &self.sandbox, steady, lead).map_err(Error::Ptrace)
        };
        let Some(listen) = self.sandbox.listen() else { return Ok((follow(&instance)?, None)) };
        let conversation = Conversation { listen, input, limit, observers: &self.observers };
        conversation.hold(&mut instance, follow).map(|(ending, talk)| (ending, Some(talk)))
    }
}
