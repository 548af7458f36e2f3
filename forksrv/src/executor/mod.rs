//! The one interface that the fuzzing loop sees: input in, outcome and bitmap out.

pub(crate) mod choice;
mod comparer;
mod inject;
mod output;
mod places;
mod restores;
mod session;
mod shared;
mod start;
#[cfg(test)]
mod stepped;
mod watch;

use std::time::Duration;

use collafl_tables::SlotMap;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use ptfuzz_abi::mailbox::MAX_BATCH;
use ptfuzz_abi::obstacle::Obstacle;

pub use self::comparer::Comparer;
pub use self::places::Place;
pub use self::restores::Restores;
pub(crate) use self::session::Lost;
use self::session::{EarlyForks, Patience, Report, Session};
pub(crate) use self::shared::Shared;
use self::start::start_session;
pub use self::watch::Observing;
use self::watch::Watch;
use crate::coverage::{Coverage, Ending, TraceStats, Verdict};
use crate::pt::TracedCode;
use crate::{Config, Error, Hit, MAX_INPUT_LEN, Outcome, Output, ProcessStatus, Reset, Sandbox, Tracer};

/// How often one input is run in the hope of a whole trace.
const MAX_ATTEMPTS: u32 = 8;

/// A batch stays small enough for the processor's cache.
const BATCH_BYTES: usize = 256 << 10;

/// A target held at its snapshot point. It stays on the thread that started it.
pub struct Executor {
    config: Config,
    sandbox: Sandbox,
    cpu: usize,
    tracer: (Tracer, String),
    session: Session,
    observer_failure: Option<ebpf::Unavailable>,
    coverage: Coverage,
    restores: Restores,
    /// How many inputs to hand over at a time.
    batch_len: usize,
    is_patient: bool,
    output: [Vec<u8>; 2],
}

impl Executor {
    /// Starts the target and runs it up to its first touch of the input.
    pub fn start(config: &Config) -> Result<Self, Error> {
        let cpu = Some(core_for(config)?);
        let (tracer, why, pt) = choice::choose_tracer(&Config { cpu, ..config.clone() })?;
        Self::start_unchecked(&Config { cpu, pt, ..config.clone() }, (tracer, why))
    }

    /// As [`Self::start`], with a tracer that has been chosen.
    pub(crate) fn start_unchecked(config: &Config, (tracer, why): (Tracer, String)) -> Result<Self, Error> {
        if !is_x86_feature_detected!("xsave") {
            return Err(Error::NoXsave);
        }
        let sandbox = Sandbox::new(&config.target)?;
        let cpu = core_for(config)?;
        let (watch, observer_failure) = match (!config.no_observer).then(Watch::load).transpose() {
            Ok(watch) => (watch, None),
            Err(why) => (None, Some(why)),
        };
        // A child would inherit the breakpoint.
        let early_forks =
            if config.snapshot_at.is_some() { EarlyForks::Refused } else { EarlyForks::Allowed };
        let session = start_session(&sandbox, config, tracer, cpu, early_forks, watch)?;
        let coverage = Coverage::new(
            tracer,
            &config.pt,
            cpu,
            sandbox.program().root(),
            &config.cover,
            &config.cache,
            session.attachment(),
        )?;
        // Only now, because building tables uses every core.
        let mut cpus = CpuSet::new();
        cpus.set(cpu)
            .and_then(|()| sched_setaffinity(Pid::from_raw(0), &cpus))
            .map_err(Error::setup("pin to a core"))?;
        Ok(Self {
            config: config.clone(),
            sandbox,
            cpu,
            tracer: (tracer, why),
            session,
            observer_failure,
            coverage,
            restores: Restores::default(),
            batch_len: MAX_BATCH,
            is_patient: false,
            output: Default::default(),
        })
    }

    /// Runs one input. Time spent translating does not count against `limit`.
    pub fn run(&mut self, input: &[u8], limit: Duration) -> Result<Outcome, Error> {
        self.run_until_traced(&[input], limit)
    }

    /// As [`Self::run`], but time that the target waits for its core does not count either. It costs system calls.
    pub fn run_patiently(&mut self, input: &[u8], limit: Duration) -> Result<Outcome, Error> {
        self.is_patient = true;
        let outcome = self.run(input, limit);
        self.is_patient = false;
        outcome
    }

    /// Runs one or more of `inputs`, which is not empty, in order. Returns how many, and the outcome of the last,
    /// whose hits are kept. The others have exited, with no edge in a hit-count bucket that the last run of an
    /// earlier batch has not shown by exiting; this spares a switch to the fuzzer and back for most runs.
    pub fn run_batch(
        &mut self,
        inputs: &[impl AsRef<[u8]>],
        limit: Duration,
    ) -> Result<(usize, Outcome), Error> {
        let may_batch = self.tracer.0 == Tracer::Soft && self.config.output == Output::Discard;
        let mut batch = [&[][..]; MAX_BATCH];
        let (mut len, mut bytes) = (0, 0);
        for input in inputs.iter().take(if may_batch { self.batch_len } else { 1 }).map(AsRef::as_ref) {
            bytes += input.len();
            if len > 0 && bytes > BATCH_BYTES {
                break;
            }
            batch[len] = input;
            len += 1;
        }
        let outcome = self.run_until_traced(&batch[..len], limit)?;
        if matches!(outcome, Outcome::Exited(_)) {
            self.coverage.mark_seen();
        }
        let done = self.session.position + 1;
        // Copying many inputs is wasted while batches end early.
        self.batch_len = MAX_BATCH.min((2 * done).max(self.batch_len - self.batch_len / 8));
        Ok((done, outcome))
    }

    /// Call before a native run. On the host's network only one daemon can have the socket, so this one ends
    /// until the next run.
    pub fn make_way(&mut self) {
        if self.config.target.no_sandbox && self.config.target.listen.is_some() {
            self.session.end();
        }
    }

    fn run_until_traced(&mut self, inputs: &[&[u8]], limit: Duration) -> Result<Outcome, Error> {
        if inputs[0].len() > MAX_INPUT_LEN {
            return Err(Error::InputTooLong(inputs[0].len()));
        }
        let mut attempt = 0;
        loop {
            let outcome = self.run_once(inputs, limit, attempt)?;
            attempt += 1;
            let ending = match outcome {
                Outcome::TimedOut => Ending::TimedOut,
                _ if attempt < MAX_ATTEMPTS => Ending::Repeatable,
                _ => Ending::LastAttempt,
            };
            if self.coverage.finish(ending, self.session.position + 1)? == Verdict::Final {
                return Ok(outcome);
            }
        }
    }

    fn run_once(&mut self, inputs: &[&[u8]], limit: Duration, attempt: u32) -> Result<Outcome, Error> {
        if self.session.taint.is_some() {
            self.make_way();
            let watch = self.session.watch.take();
            self.session = start_session(
                &self.sandbox,
                &self.config,
                self.tracer.0,
                self.cpu,
                self.session.early_forks,
                watch,
            )?;
            self.coverage.attach(self.session.attachment())?;
        }
        self.coverage.begin(self.session.worker, attempt)?;
        self.session.patience = self.is_patient.then(|| Patience::begin(self.session.worker)).flatten();
        let restore_in_place = match self.config.reset {
            Some(reset) => reset == Reset::Snapshot,
            None => self.restores.is_worth_trying(),
        };
        let report =
            self.session.run(&mut self.coverage, inputs, limit, restore_in_place).or_else(|lost| {
                tracing::debug!("starting the target again: {lost:?}");
                self.session.taint = Some(Obstacle::ServerLost);
                let outcome = match lost {
                    Lost::Fatal(error) => return Err(error),
                    Lost::Died => Outcome::Killed(libc::SIGKILL),
                    Lost::Stuck => Outcome::TimedOut,
                    // A wild write or jump is the likely cause, and a native run will tell.
                    Lost::Broken(_) => Outcome::Crashed(libc::SIGSEGV),
                };
                Ok(Report { outcome, obstacle: None })
            })?;
        (0..self.session.position).for_each(|_| self.restores.record(None));
        let declined = (self.config.reset == Some(Reset::Fork)).then_some(Obstacle::Declined);
        self.restores.record(self.session.taint.or(declined).or(report.obstacle));
        if let Some(pipes) = &self.session.output {
            self.output = pipes.take();
        }
        Ok(report.outcome)
    }

    /// The last run's bitmap as its non-zero cells, in no fixed order.
    ///
    /// Empty unless [`Self::trace_is_whole`], but a run that timed out gives the part that was traced.
    pub fn hits(&self) -> &[Hit] {
        self.coverage.hits()
    }

    /// How often the last run took a covered edge: a measure of its work that the clock has no part in. Under PT
    /// each edge counts only as its hit does, modulo 255.
    pub fn branches(&self) -> u64 {
        self.coverage.branches()
    }

    /// Whether the hits are all of the last run's. If not, they must not be compared with another run's.
    pub fn trace_is_whole(&self) -> bool {
        self.trace_stats().flaw.is_none()
    }

    /// What has become of the PT traces. All zero under other tracers.
    pub fn trace_stats(&self) -> TraceStats {
        self.coverage.trace_stats()
    }

    /// The last run's packets, under PT.
    pub fn last_trace(&mut self) -> Option<&[u8]> {
        self.coverage.last_trace()
    }

    /// The filters and the code that [`Self::last_trace`] is decoded with.
    pub fn traced_code(&mut self) -> Option<TracedCode> {
        self.coverage.traced_code()
    }

    /// The last run's stdout and stderr, under [`Output::Capture`](crate::Output).
    pub fn output(&self) -> (&[u8], &[u8]) {
        (&self.output[0], &self.output[1])
    }

    /// What a daemon sent to the client in the last run, under [`Output::Capture`](crate::Output).
    pub fn replies(&self) -> &[u8] {
        &self.session.replies
    }

    /// What the slots mean.
    pub fn slots(&self) -> &SlotMap {
        self.coverage.slots()
    }

    /// Learns the slots that other executors have given out.
    pub fn catch_up_on_slots(&mut self) {
        self.coverage.catch_up_on_slots();
    }

    /// The tracer that really runs, and a few words on why.
    pub fn tracer(&self) -> (Tracer, &str) {
        (self.tracer.0, &self.tracer.1)
    }

    /// Whether the eBPF observer runs.
    pub fn observing(&self) -> Observing<'_> {
        match (&self.session.watch, &self.observer_failure) {
            (Some(watch), _) => Observing::Yes { dropped: watch.dropped() },
            (None, Some(why)) => Observing::Unavailable(why),
            (None, None) => Observing::Declined,
        }
    }

    /// The reset that really runs.
    pub fn reset(&self) -> Reset {
        let usual = self.config.reset.unwrap_or(Reset::Snapshot);
        if self.restores.is_futile() { Reset::Fork } else { usual }
    }

    /// How many runs were restored in place, and why not the others.
    pub fn restores(&self) -> &Restores {
        &self.restores
    }

    /// The largest resident size that the target's current worker has had, in bytes.
    pub fn peak_memory(&self) -> u64 {
        let peak = |pid: Pid| ProcessStatus::read(format!("/proc/{pid}")).number("VmHWM");
        peak(self.session.worker).max(peak(self.session.server())).unwrap_or(0) << 10
    }
}

fn core_for(config: &Config) -> Result<usize, Error> {
    config.cpu.map_or_else(sched_getcpu, Ok).map_err(Error::setup("find the current core"))
}
