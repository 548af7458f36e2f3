//! Minimises one input of each bug, with a bounded effort.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use forksrv::{Config, Executor, GuardedEnd, Hit, NativeRun, Outcome};

use super::examiner::Examiner;
use crate::heap_checker::{HeapChecker, runs_alone};
use crate::minimise::{Guess, minimise_with_proof};

/// For one bug. `tmin` has no such bound.
const PATIENCE: Duration = Duration::from_secs(10);
/// A candidate gets so many times the input's own time, but at least the floor.
const LIMIT_FACTOR: u32 = 10;
const LIMIT_FLOOR: Duration = Duration::from_millis(50);

/// Holds the executors, which pin the thread that starts them to a core.
pub struct Shrinker<'a> {
    config: &'a Config,
    examiner: &'a Examiner,
    interrupted: &'a AtomicBool,
    executor: Option<Executor>,
    checker: Option<HeapChecker>,
}

impl<'a> Shrinker<'a> {
    pub fn new(config: &'a Config, examiner: &'a Examiner, interrupted: &'a AtomicBool) -> Self {
        Self {
            config,
            examiner,
            interrupted,
            executor: None,
            checker: HeapChecker::new(config, &examiner.native).ok(),
        }
    }

    /// A quick run: its outcome and a hash of its edges.
    fn try_out(
        &mut self,
        input: &[u8],
        guarded: Option<GuardedEnd>,
        limit: Duration,
    ) -> Result<(Outcome, u64)> {
        if let Some((checker, end)) = self.checker.as_mut().zip(guarded) {
            // Without coverage, nothing says that two candidates are alike.
            return Ok((checker.run(input, end, limit)?, twox_hash::XxHash3_64::oneshot(input)));
        }
        let executor = match &mut self.executor {
            Some(executor) => executor,
            empty => empty.insert(Executor::start(self.config)?),
        };
        let outcome = executor.run(input, limit)?;
        let mix = |hit: &Hit| twox_hash::XxHash3_64::oneshot(&hit.slot.to_ne_bytes());
        Ok((outcome, executor.hits().iter().map(mix).fold(0, u64::wrapping_add)))
    }

    /// The smallest input that is found to have the bug of `run`, which was on `input`.
    pub fn shrink(&mut self, input: &[u8], run: &NativeRun) -> Result<Vec<u8>> {
        let (examiner, interrupted) = (self.examiner, self.interrupted);
        let (way, is_alone) = (run.needs_guard, runs_alone(&self.config.target));
        // A bug that no executor shows is left to native runs alone.
        let mut quick_limit = || {
            self.try_out(input, way, examiner.limit).ok()?;
            let started = Instant::now();
            let (outcome, _) = self.try_out(input, way, examiner.limit).ok()?;
            let limit = (started.elapsed() * LIMIT_FACTOR).max(LIMIT_FLOOR);
            matches!(outcome, Outcome::Crashed(_)).then_some(limit)
        };
        let quick_limit = if is_alone { None } else { quick_limit() };
        let (deadline, best) = (Instant::now() + PATIENCE, Cell::new(None));
        let guess = |candidate: &[u8]| {
            if Instant::now() > deadline || interrupted.load(Ordering::Relaxed) {
                return Ok(Guess::Stop);
            }
            let Some(limit) = quick_limit else {
                return Ok(Guess::Maybe { signature: twox_hash::XxHash3_64::oneshot(candidate) });
            };
            Ok(match self.try_out(candidate, way, limit)? {
                (Outcome::Crashed(_), signature) => Guess::Maybe { signature },
                _ => Guess::Different,
            })
        };
        let prove = |candidate: &[u8]| {
            let found = match way {
                Some(end) => examiner.native.find_heap_error(candidate, examiner.limit, &[end])?,
                None => Some(examiner.native.confirm(candidate, examiner.limit)?.run),
            };
            let is_same = found.is_some_and(|found| found.bug() == run.bug());
            if is_same {
                best.set(Some(candidate.to_vec()));
            }
            Ok(is_same)
        };
        let result = minimise_with_proof(input, guess, prove)?;
        // Time can run out just as a round has begun again from the whole input.
        Ok(best.take().filter(|best| best.len() < result.len()).unwrap_or(result))
    }
}
