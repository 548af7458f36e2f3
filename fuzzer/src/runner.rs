//! The target as the fuzzing loop sees it.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use collafl_tables::Survey;
use forksrv::{
    Comparer, Comparison, Config, Executor, Hit, Native, NativeRun, Observing, Outcome, Program, Reset,
    TraceStats, Tracer,
};

use crate::coverage::CollidingMap;
use crate::heap_checker::runs_alone;

/// Runs inputs. The loop's own tests put a function and a simulated clock behind it.
pub trait Runner {
    fn run(&mut self, input: &[u8], limit: Duration) -> Result<Outcome>;

    /// As [`Self::run`], but a busy machine does not use up the limit.
    fn run_patiently(&mut self, input: &[u8], limit: Duration) -> Result<Outcome> {
        self.run(input, limit)
    }

    /// Runs one or more of `inputs`, and returns how many and the outcome of the last. The others have exited
    /// with no bucket that the last run of an earlier batch did not exit with.
    fn run_batch(&mut self, inputs: &[Vec<u8>], limit: Duration) -> Result<(usize, Outcome)> {
        Ok((1, self.run(&inputs[0], limit)?))
    }

    /// The coverage of the last run, in no fixed order.
    fn hits(&self) -> &[Hit];

    /// Gets ready for surveys of the slots up to this one, which another worker may have given out.
    fn expect_slot(&mut self, _slot: u32) {}

    /// The static facts around the edge behind a slot.
    fn survey(&self, _slot: u32) -> Option<Survey<'_>> {
        None
    }

    /// How often it took any edge.
    fn branches(&self) -> u64;

    /// Tells whether those are all of its hits, since a PT trace can lack a part.
    fn trace_stats(&self) -> TraceStats;

    /// Gets ready to log comparisons, and tells whether that is possible.
    fn start_comparing(&mut self) -> bool {
        false
    }

    /// Runs an input for its comparisons, and leaves the last run's hits alone. `None` if that is not possible.
    fn compare(&mut self, _input: &[u8], _limit: Duration) -> Option<(Outcome, Vec<Comparison>)> {
        None
    }

    /// Runs the untouched binary in a new process.
    fn run_natively(&mut self, input: &[u8], limit: Duration) -> Result<NativeRun>;

    /// Tries each way to crash the untouched binary, and returns the run that did if there is one.
    fn confirm(&mut self, input: &[u8], limit: Duration) -> Result<NativeRun>;

    /// Nanoseconds since some fixed moment.
    fn clock(&self) -> u64;

    fn facts(&self) -> Facts;
}

/// What the statistics say about the target.
pub struct Facts {
    pub tracer: Tracer,
    pub reset: Reset,
    /// The percentage of runs that were restored in place, and the commonest reason against it.
    pub restored: f64,
    pub obstacle: Option<String>,
    /// With the eBPF observer, how many events it has lost.
    pub observer_dropped: Option<u64>,
    pub known_edges: usize,
    pub peak_memory: u64,
}

/// Nanoseconds since a moment that is the same for all processes.
pub fn clock() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// A real program.
pub struct LiveRunner {
    executor: Executor,
    comparer: Option<Comparer>,
    /// What to start it with, until that has been tried.
    comparer_config: Option<Config>,
    native: Native,
    /// With `--exit-at` the untouched binary may never end, whatever its input.
    ends_natively: bool,
    /// The program's file and when it was changed, until it has been seen to differ.
    build: Option<(PathBuf, SystemTime)>,
    /// Set to measure what collisions cost.
    pub colliding: Option<CollidingMap>,
}

impl LiveRunner {
    pub fn start(config: &Config) -> Result<Self> {
        let program = Program::resolve(&config.target)?;
        let file = program.root().on_host(program.path());
        Ok(Self {
            build: modified(&file).map(|time| (file, time)),
            executor: Executor::start(config)?,
            native: Native::new(&config.target)?.without_observer(config.no_observer),
            comparer: None,
            comparer_config: suits_comparer(config).then(|| config.clone()),
            ends_natively: config.exit_at.is_none(),
            colliding: None,
        })
    }

    /// The tracer that really runs, and why.
    pub fn tracer(&self) -> (Tracer, &str) {
        self.executor.tracer()
    }

    pub fn observing(&self) -> Observing<'_> {
        self.executor.observing()
    }

    fn collide(&mut self) {
        self.colliding.iter_mut().for_each(|map| map.fold(self.executor.hits(), self.executor.slots()));
    }
}

/// Without coverage nothing solved would be kept, and without a sandbox two daemons would fight over one socket.
fn suits_comparer(config: &Config) -> bool {
    config.tracer != Some(Tracer::None) && !runs_alone(&config.target)
}

fn modified(file: &Path) -> Option<SystemTime> {
    file.metadata().and_then(|metadata| metadata.modified()).ok()
}

fn warn_of_no_comparer(error: &forksrv::Error) {
    tracing::warn!("going on without solving comparisons, which needs a second copy of the target: {error}");
}

impl Runner for LiveRunner {
    fn run(&mut self, input: &[u8], limit: Duration) -> Result<Outcome> {
        Ok(self.executor.run(input, limit).inspect(|_| self.collide())?)
    }

    fn run_patiently(&mut self, input: &[u8], limit: Duration) -> Result<Outcome> {
        Ok(self.executor.run_patiently(input, limit).inspect(|_| self.collide())?)
    }

    fn run_batch(&mut self, inputs: &[Vec<u8>], limit: Duration) -> Result<(usize, Outcome)> {
        Ok(self.executor.run_batch(inputs, limit).inspect(|_| self.collide())?)
    }

    fn hits(&self) -> &[Hit] {
        self.colliding.as_ref().map_or(self.executor.hits(), |map| &map.hits)
    }

    fn expect_slot(&mut self, slot: u32) {
        if slot as usize >= self.executor.slots().edge_count() {
            self.executor.catch_up_on_slots();
        }
    }

    fn survey(&self, slot: u32) -> Option<Survey<'_>> {
        self.executor.slots().survey(slot)
    }

    fn branches(&self) -> u64 {
        self.executor.branches()
    }

    fn trace_stats(&self) -> TraceStats {
        self.executor.trace_stats()
    }

    fn start_comparing(&mut self) -> bool {
        if let Some(config) = self.comparer_config.take() {
            self.comparer = Comparer::start(&config).inspect_err(warn_of_no_comparer).ok();
        }
        self.comparer.is_some()
    }

    fn compare(&mut self, input: &[u8], limit: Duration) -> Option<(Outcome, Vec<Comparison>)> {
        let run = self.comparer.as_mut()?.run(input, limit).inspect_err(warn_of_no_comparer).ok();
        self.comparer.take_if(|_| run.is_none());
        run
    }

    fn run_natively(&mut self, input: &[u8], limit: Duration) -> Result<NativeRun> {
        self.executor.make_way();
        let mut run = self.native.run(input, limit, false)?;
        if run.outcome == Outcome::TimedOut
            && !self.ends_natively
            && self.executor.run(input, limit)? != Outcome::TimedOut
        {
            run.outcome = Outcome::Exited(0);
        }
        Ok(run)
    }

    fn confirm(&mut self, input: &[u8], limit: Duration) -> Result<NativeRun> {
        if let Some((file, _)) = self.build.take_if(|(file, time)| modified(file) != Some(*time)) {
            tracing::warn!(
                "{} has been replaced. The old build is still being fuzzed, and a crash that the new one lacks goes \
                 to unconfirmed/. Run the same command again to fuzz the new one",
                crate::text::path(file)
            );
        }
        self.executor.make_way();
        Ok(self.native.confirm(input, limit)?.run)
    }

    fn clock(&self) -> u64 {
        clock()
    }

    fn facts(&self) -> Facts {
        Facts {
            tracer: self.executor.tracer().0,
            reset: self.executor.reset(),
            restored: self.executor.restores().percentage(),
            obstacle: self.executor.restores().main_obstacle(),
            observer_dropped: match self.observing() {
                Observing::Yes { dropped } => Some(dropped),
                _ => None,
            },
            known_edges: self.executor.slots().edge_count(),
            peak_memory: self.executor.peak_memory(),
        }
    }
}
