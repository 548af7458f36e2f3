//! Decides which crashes and timeouts are worth a native run, and saves what that run confirms.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use forksrv::{FaultPlace, Hit, NativeRun, Outcome};
use tracing::{info, warn};

use super::report::unix_time;
use super::{Campaign, ledger};
use crate::corpus::Cost;
use crate::coverage::PathSet;
use crate::output::{Label, Origin, Shelf};
use crate::runner::Runner;
use crate::text;

/// A native run includes the program's start, and gets this long on top of the campaign's limit.
const NATIVE_MARGIN: Duration = Duration::from_secs(1);
/// Files on a shelf after which further ones are no longer logged one by one.
const ANNOUNCED: usize = 10;

/// The failures seen so far. Those that a native run did not bear out are kept apart from the confirmed ones,
/// so that they cannot mask a real one on the same path.
#[derive(Default)]
pub(super) struct Findings {
    crashes: Crashes,
    unconfirmed: Crashes,
    /// What tells crashes apart when there is no coverage.
    faults: HashSet<(i32, Option<FaultPlace>)>,
    timeouts: PathSet,
    hangs: PathSet,
    merely_slow: PathSet,
    /// A saved crash has been seen to crash in this session.
    pub has_crash: bool,
}

#[derive(Default)]
struct Crashes {
    paths: PathSet,
    signals: Vec<i32>,
}

impl Crashes {
    fn is_distinct(&self, signal: i32, hits: &[Hit]) -> bool {
        !self.signals.contains(&signal) || self.paths.is_distinct(hits)
    }

    fn add(&mut self, signal: i32, hits: &[Hit]) {
        self.paths.add(hits);
        if !self.signals.contains(&signal) {
            self.signals.push(signal);
        }
    }
}

impl Findings {
    /// True once for each new edge among the runs that timed out.
    pub fn is_new_timeout(&mut self, hits: &[Hit]) -> bool {
        let is_new = self.timeouts.has_new_edge(hits);
        if is_new {
            self.timeouts.add(hits);
        }
        is_new
    }
}

impl<R: Runner> Campaign<'_, R> {
    /// Deals with the last run, which crashed.
    pub(super) fn on_crash(&mut self, input: &[u8], signal: i32, origin: Origin) -> Result<()> {
        let (hits, findings) = (self.runner.hits(), &self.findings);
        let is_unknown = findings.crashes.is_distinct(signal, hits);
        // Without coverage, only a native run can tell whether a crash is a known one.
        if !is_unknown && !hits.is_empty() || self.folder.is_full(Shelf::Crashes) {
            return Ok(());
        }
        if is_unknown && findings.unconfirmed.is_distinct(signal, hits) || self.ledger.may_recheck_crash() {
            self.check_crash(input, signal, origin, false)?;
        }
        Ok(())
    }

    /// Tries the crash of the last run natively. With `keep_any`, saves it even if it is like an earlier one.
    pub(super) fn check_crash(
        &mut self,
        input: &[u8],
        signal: i32,
        origin: Origin,
        keep_any: bool,
    ) -> Result<NativeRun> {
        let started = self.runner.clock();
        let native = self.runner.confirm(input, self.native_limit());
        self.ledger.crash_checks += self.book(started, ledger::ESTIMATED_CRASH_CHECK);

        let hits = self.runner.hits();
        if let Ok(NativeRun { outcome: Outcome::Crashed(native_signal), fault, .. }) = &native {
            let is_new_fault = self.findings.faults.insert((*native_signal, fault.clone()));
            self.findings.crashes.add(signal, hits);
            if keep_any || is_new_fault || !hits.is_empty() {
                self.save_finding(Shelf::Crashes, input, Some(*native_signal), origin)?;
            }
        } else if keep_any || self.findings.unconfirmed.is_distinct(signal, hits) {
            // This also keeps the input when the native run could not be made at all.
            self.findings.unconfirmed.add(signal, hits);
            self.save_finding(Shelf::Unconfirmed, input, Some(signal), origin)?;
        }
        native
    }

    /// Deals with the last run, which timed out. Where it was cut off is chance, so only new edges count.
    pub(super) fn on_timeout(&mut self, input: &[u8], origin: Origin) -> Result<()> {
        let hits = self.runner.hits();
        if self.is_unknown_hang()
            && self.ledger.may_check_hang(self.findings.merely_slow.has_new_edge(hits))
            && !self.folder.is_full(Shelf::Hangs)
        {
            self.check_hang(input, origin)?;
        }
        Ok(())
    }

    pub(super) fn is_unknown_hang(&self) -> bool {
        self.findings.hangs.has_new_edge(self.runner.hits())
    }

    /// Gives the input of the last run, which timed out, much longer in a native run.
    pub(super) fn check_hang(&mut self, input: &[u8], origin: Origin) -> Result<NativeRun> {
        let started = self.runner.clock();
        let native = self.runner.run_natively(input, self.native_limit())?;
        self.ledger.hang_checks += self.book(started, ledger::ESTIMATED_HANG_CHECK);

        let (shelf, signal) = match native.outcome {
            Outcome::TimedOut => (Shelf::Hangs, None),
            // Runaway recursion, for one, can outlast the limit before it crashes.
            Outcome::Crashed(signal) => (Shelf::Crashes, Some(signal)),
            Outcome::Exited(_) | Outcome::Killed(_) => {
                self.findings.merely_slow.add(self.runner.hits());
                return Ok(native);
            }
        };
        self.findings.hangs.add(self.runner.hits());
        self.save_finding(shelf, input, signal, origin)?;
        Ok(native)
    }

    /// Runs a finding of an earlier session, so that its like is not saved again.
    pub(super) fn recall(&mut self, shelf: Shelf, input: &[u8]) -> Result<()> {
        match (shelf, self.execute(input, self.time_limit)?.outcome) {
            (Shelf::Crashes, Outcome::Crashed(signal)) => {
                self.findings.has_crash = true;
                self.findings.crashes.add(signal, self.runner.hits());
                if self.runner.hits().is_empty() {
                    let native = self.runner.confirm(input, self.native_limit())?;
                    self.findings.faults.insert((signal, native.fault));
                }
            }
            (Shelf::Unconfirmed, Outcome::Crashed(signal)) => {
                self.findings.unconfirmed.add(signal, self.runner.hits());
            }
            (Shelf::Crashes | Shelf::Hangs, Outcome::TimedOut) => self.findings.hangs.add(self.runner.hits()),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn native_limit(&self) -> Duration {
        self.time_limit + NATIVE_MARGIN
    }

    /// Adds a native run to the total, and returns its cost.
    fn book(&mut self, started: u64, estimate: Cost) -> Cost {
        self.now = self.runner.clock();
        let cost = if self.settings.repeatable { estimate } else { self.now - started };
        self.ledger.total += cost;
        cost
    }

    fn save_finding(
        &mut self,
        shelf: Shelf,
        input: &[u8],
        signal: Option<i32>,
        origin: Origin,
    ) -> Result<()> {
        if self.folder.is_full(shelf) {
            return Ok(());
        }
        let label = Label { signal, ..self.label(origin) };
        let path = text::path(self.folder.save(shelf, &label, input)?.1);
        if shelf == Shelf::Crashes {
            self.findings.has_crash = true;
            (self.history.last_crash, self.history.runs_at_last_crash) = (unix_time(), self.history.runs);
        } else if shelf == Shelf::Hangs {
            self.history.last_hang = unix_time();
        }
        if self.folder.count(shelf) <= ANNOUNCED {
            match signal.map(text::signal) {
                Some(signal) if shelf == Shelf::Crashes => info!("crash ({signal}): {path}"),
                Some(signal) => warn!("{signal} under the fuzzer, but not in a new process: {path}"),
                None => info!("hang: {path}"),
            }
        }
        Ok(())
    }
}
