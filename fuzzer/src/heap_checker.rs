//! The target under the guarded allocator. `docs/heap-checking.md` has the design.

use std::time::Duration;

use anyhow::Result;
use forksrv::{Config, Executor, GuardedEnd, Native, NativeRun, Outcome, Reset, Target, Tracer};

/// Tries inputs quickly on an executor, and has a native run confirm and name what stops there.
pub struct HeapChecker {
    config: Config,
    native: Native,
    /// One for each end, started when first needed.
    executors: [Option<Executor>; 2],
}

/// The settings under which a heap error is a crash.
pub fn guarded(config: &Config, end: GuardedEnd) -> Config {
    Config {
        target: Target { guarded_end: Some(end), ..config.target.clone() },
        tracer: Some(Tracer::None),
        // Each block is a mapping, and a fork is the cheapest way to be rid of them all.
        reset: Some(Reset::Fork),
        no_observer: true,
        ..config.clone()
    }
}

/// Whether an executor that holds the target keeps another from starting.
pub fn runs_alone(target: &Target) -> bool {
    target.no_sandbox && target.listen.is_some()
}

impl HeapChecker {
    /// A checker, or the reason that there can be none.
    pub fn for_campaign(config: &Config) -> Result<Result<Self, String>> {
        if config.target.no_heap_check {
            return Ok(Err("as asked".into()));
        }
        Ok(Self::new(config, &Native::new(&config.target)?.without_observer(config.no_observer)))
    }

    pub fn target(&self) -> &Target {
        &self.config.target
    }

    pub fn new(config: &Config, native: &Native) -> Result<Self, String> {
        if runs_alone(&config.target) {
            return Err("without the sandbox, a second daemon could not have the socket".into());
        }
        native.guarded(GuardedEnd::Upper).map_err(|why| why.to_string())?;
        Ok(Self { config: config.clone(), native: native.clone(), executors: Default::default() })
    }

    /// Fails if the target does not get to its input this way.
    pub fn start(&mut self, end: GuardedEnd) -> Result<&mut Executor> {
        Ok(match &mut self.executors[end as usize] {
            Some(executor) => executor,
            empty => empty.insert(Executor::start(&guarded(&self.config, end))?),
        })
    }

    pub fn run(&mut self, input: &[u8], end: GuardedEnd, limit: Duration) -> Result<Outcome> {
        Ok(self.start(end)?.run(input, limit)?)
    }

    /// The native run in which `input` has a heap error, if it has one.
    pub fn confirm(&self, input: &[u8], ends: &[GuardedEnd], limit: Duration) -> Result<Option<NativeRun>> {
        Ok(self.native.find_heap_error(input, limit, ends)?)
    }
}
