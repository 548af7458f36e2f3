//! Decides which crashes and timeouts are worth a native run, and saves what that run confirms.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use forksrv::{Bug, Hit, NativeRun, Outcome, printable_tail};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::news::News;
use super::report::summarise;
use super::{Campaign, ledger};
use crate::corpus::Cost;
use crate::coverage::PathSet;
use crate::output::{BugSummary, Label, Origin, Shelf, unix_time};
use crate::runner::Runner;
use crate::team::Lock;
use crate::text;
use crate::triage::{NATIVE_MARGIN, REPLAYS, describe_kind, describe_place};

/// Files on a shelf after which further ones are no longer logged one by one.
pub(super) const ANNOUNCED: usize = 10;
/// How many inputs are kept of one bug.
pub(super) const KEPT_PER_GROUP: usize = 3;

/// The failures seen so far. Those that a native run did not bear out are kept apart from the confirmed ones,
/// so that they cannot mask a real one on the same path.
#[derive(Default)]
pub(super) struct Findings {
    crashes: Crashes,
    unconfirmed: Crashes,
    /// How many inputs have been saved of each bug.
    groups: HashMap<Bug, usize>,
    timeouts: PathSet,
    hangs: PathSet,
    merely_slow: PathSet,
    kills: PathSet,
    /// Runs of this session that `SIGKILL` ended.
    pub killed_runs: u64,
    /// A saved crash has been seen to crash in this session.
    pub has_crash: bool,
}

/// Which of those sets a run belongs to.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Failure {
    Crash(i32),
    Unconfirmed(i32),
    Timeout,
    Hang,
    MerelySlow,
    Kill,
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

/// How much a crash is worth a native run.
#[derive(PartialEq)]
enum Urge {
    None,
    /// Its like has been tried, so it is not worth a wait for another worker.
    Again,
    New,
}

fn signal_of(run: &NativeRun) -> Option<i32> {
    match run.outcome {
        Outcome::Crashed(signal) => Some(signal),
        _ => None,
    }
}

impl Findings {
    /// The number of saved inputs that crash as `run` did; `None` if it did not.
    fn saved_like(&self, run: &NativeRun) -> Option<usize> {
        Some(self.groups.get(&run.bug()?).copied().unwrap_or(0))
    }

    /// Whether noting a run would change any later decision.
    fn is_news(&self, failure: Failure, hits: &[Hit]) -> bool {
        match failure {
            Failure::Crash(signal) => self.crashes.is_distinct(signal, hits),
            Failure::Unconfirmed(signal) => self.unconfirmed.is_distinct(signal, hits),
            Failure::Timeout => self.timeouts.has_new_edge(hits),
            Failure::Hang => self.hangs.has_new_edge(hits),
            Failure::MerelySlow => self.merely_slow.has_new_edge(hits),
            Failure::Kill => self.kills.has_new_edge(hits),
        }
    }

    pub fn note(&mut self, failure: Failure, hits: &[Hit]) {
        match failure {
            Failure::Crash(signal) => self.crashes.add(signal, hits),
            Failure::Unconfirmed(signal) => self.unconfirmed.add(signal, hits),
            Failure::Timeout => self.timeouts.add(hits),
            Failure::Hang => self.hangs.add(hits),
            Failure::MerelySlow => self.merely_slow.add(hits),
            Failure::Kill => self.kills.add(hits),
        }
    }
}

impl<R: Runner> Campaign<'_, R> {
    /// Tells all workers of the last run's path, and says whether it was new. A finding is saved first, so that
    /// none is lost if this worker dies.
    pub(super) fn note_failure(&mut self, failure: Failure) -> Result<bool> {
        let is_news = self.findings.is_news(failure, self.runner.hits());
        if is_news {
            let hits = self.runner.hits().to_vec();
            self.tell(News::Failed(failure), &hits)?;
        }
        Ok(is_news)
    }

    /// Deals with the last run, which crashed. One worker at a time confirms, so each bug is saved once.
    pub(super) fn on_crash(&mut self, input: &[u8], signal: i32, origin: Origin) -> Result<()> {
        let held = match self.urge_to_check(signal) {
            Urge::None => None,
            Urge::Again => self.try_for(Lock::Crashes)?,
            Urge::New => Some(self.wait_for(Lock::Crashes)?),
        };
        if held.is_some() && self.urge_to_check(signal) != Urge::None {
            self.check_crash(input, signal, origin, false)?;
        }
        Ok(())
    }

    fn urge_to_check(&self, signal: i32) -> Urge {
        let (hits, findings) = (self.runner.hits(), &self.findings);
        let is_unknown = findings.crashes.is_distinct(signal, hits);
        // Without coverage, only a native run can tell whether a crash is a known one.
        if !is_unknown && !hits.is_empty() || self.folder.is_full(Shelf::Crashes) {
            Urge::None
        } else if is_unknown && findings.unconfirmed.is_distinct(signal, hits) {
            Urge::New
        } else if self.ledger.may_recheck_crash() {
            Urge::Again
        } else {
            Urge::None
        }
    }

    /// Tries the crash of the last run natively. With `keep_any`, saves it even if it is like an earlier one.
    pub(super) fn check_crash(
        &mut self,
        input: &[u8],
        signal: i32,
        origin: Origin,
        keep_any: bool,
    ) -> Result<NativeRun> {
        let input = &*self.search.mutators.as_sent(input);
        let started = self.runner.clock();
        let confirmed = self.runner.confirm(input, self.native_limit());
        self.ledger.crash_checks += self.book(started, ledger::ESTIMATED_CRASH_CHECK);

        let is_news = keep_any || self.findings.unconfirmed.is_distinct(signal, self.runner.hits());
        let mut native = match confirmed {
            Ok(native) => native,
            Err(error) => {
                self.save_finding(Shelf::Unconfirmed, input, Some(signal), origin)?;
                return Err(error);
            }
        };
        if is_news && signal_of(&native).is_none() {
            native = self.replay(input).pop().unwrap_or(native);
        }
        let hits = self.runner.hits();
        if let Some(saved) = self.findings.saved_like(&native) {
            // Without coverage the inputs of a group are alike, and without a place only paths tell bugs apart.
            let has_room = !hits.is_empty() && (saved < KEPT_PER_GROUP || native.fault.is_none());
            if keep_any || saved == 0 || has_room {
                self.save_crash(input, signal, &native, origin)?;
            }
            self.note_failure(Failure::Crash(signal))?;
        } else if is_news {
            self.save_crash(input, signal, &native, origin)?;
            self.note_failure(Failure::Unconfirmed(signal))?;
        }
        Ok(native)
    }

    /// Counts a saved input with the bug of `run`, if that crashed. It `is_new` unless an earlier session saved it.
    fn tell_bug(&mut self, run: &NativeRun, is_new: bool) -> Result<()> {
        run.bug().map_or(Ok(()), |Bug(bug)| self.tell(News::Bug(bug, summarise(run, is_new)), &[]))
    }

    pub(super) fn note_bug(&mut self, bug: Bug, summary: BugSummary) {
        *self.findings.groups.entry(bug.clone()).or_default() += 1;
        self.reporter.note_summary(bug, summary);
    }

    /// The runs that crash, of a few under the machine's own conditions.
    fn replay(&mut self, input: &[u8]) -> Vec<NativeRun> {
        let (started, limit) = (self.runner.clock(), self.native_limit());
        let runs = (0..REPLAYS).filter_map(|_| self.runner.run_natively(input, limit).ok());
        let crashed = runs.filter(|run| signal_of(run).is_some()).collect();
        self.ledger.crash_checks += self.book(started, REPLAYS as Cost * ledger::ESTIMATED_CRASH_CHECK);
        crashed
    }

    /// Saves an input that has crashed with `signal`, on the shelf that `native` decides, and then its report.
    fn save_crash(&mut self, input: &[u8], signal: i32, native: &NativeRun, origin: Origin) -> Result<()> {
        let (shelf, signal) =
            signal_of(native).map_or((Shelf::Unconfirmed, signal), |it| (Shelf::Crashes, it));
        let Some((id, path)) = self.save_finding(shelf, input, Some(signal), origin)? else { return Ok(()) };
        self.tell_bug(native, true)?;
        let label = match shelf {
            Shelf::Unconfirmed => "tracer-only",
            _ if self.replay(input).len() == REPLAYS => "confirmed",
            _ => "flaky",
        };
        let (signal, replay) = (text::signal(signal), self.folder.replay_command(&path));
        let place = describe_place(native);
        let signal =
            if native.cause().is_some() { format!("{}, {signal}", describe_kind(native)) } else { signal };
        if self.folder.count(shelf) <= ANNOUNCED {
            match shelf {
                Shelf::Crashes => info!("crash ({signal} at {place}, {label}); replay: {replay}"),
                _ => warn!("{signal} under the fuzzer, but not in a new process: {}", text::path(&path)),
            }
        }
        let (input, stderr) =
            (text::path(path.file_name().unwrap_or_default()), printable_tail(&native.stderr));
        let page = format!(
            "input: {input}\nlabel: {label}\ncause: {signal}\nplace: {place}\nreplay: {replay}\nstderr:\n{stderr}\n"
        );
        self.folder.save_report(shelf, id, &page)
    }

    /// Deals with the last run, which was killed. Its mutants would be as costly, so it stays out of the queue.
    pub(super) fn on_kill(&mut self, input: &[u8], origin: Origin) -> Result<()> {
        self.findings.killed_runs += 1;
        let _held = self.wait_for(Lock::Kills)?;
        if self.findings.kills.has_new_edge(self.runner.hits()) {
            self.save_finding(Shelf::Killed, &self.search.mutators.as_sent(input), None, origin)?;
            self.note_failure(Failure::Kill)?;
        }
        Ok(())
    }

    /// Deals with the last run, which timed out. Where it was cut off is chance, so only new edges count.
    pub(super) fn on_timeout(&mut self, input: &[u8], origin: Origin) -> Result<()> {
        let hits = self.runner.hits();
        if self.is_unknown_hang()
            && self.ledger.may_check_hang(self.findings.merely_slow.has_new_edge(hits))
            && !self.folder.is_full(Shelf::Hangs)
            // A check takes too long to wait for.
            && let Some(_held) = self.try_for(Lock::Hangs)?
            && self.is_unknown_hang()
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
        let input = &*self.search.mutators.as_sent(input);
        let started = self.runner.clock();
        let limit = self.settings.hang_limit.map_or(self.native_limit(), |limit| limit.max(self.time_limit));
        let native = self.runner.run_natively(input, limit)?;
        self.ledger.hang_checks += self.book(started, ledger::ESTIMATED_HANG_CHECK);

        match native.outcome {
            Outcome::TimedOut => {
                if let Some((_, path)) = self.save_finding(Shelf::Hangs, input, None, origin)?
                    && self.folder.count(Shelf::Hangs) <= ANNOUNCED
                {
                    info!("hang: {}", text::path(path));
                }
            }
            // Runaway recursion, for one, can outlast the limit before it crashes.
            Outcome::Crashed(signal) => {
                // Some places can only be told under steady conditions.
                let confirmed = self.runner.confirm(input, limit).ok().filter(|run| signal_of(run).is_some());
                self.save_crash(input, signal, confirmed.as_ref().unwrap_or(&native), origin)?;
            }
            Outcome::Exited(_) | Outcome::Killed(_) => {
                self.note_failure(Failure::MerelySlow)?;
                return Ok(native);
            }
        }
        self.note_failure(Failure::Hang)?;
        Ok(native)
    }

    /// Runs a finding of an earlier session, so that its like is not saved again.
    pub(super) fn recall(&mut self, shelf: Shelf, input: &[u8], origin: Origin) -> Result<()> {
        // It was saved as the target got it, so it must not be processed again.
        let mutators = std::mem::take(&mut self.search.mutators);
        let recalled = self.run_finding(shelf, input, origin);
        self.search.mutators = mutators;
        recalled
    }

    fn run_finding(&mut self, shelf: Shelf, input: &[u8], origin: Origin) -> Result<()> {
        match (shelf, self.execute(input, self.time_limit)?.outcome) {
            (Shelf::Crashes, Outcome::Crashed(signal)) => {
                self.tell(News::StillCrashes, &[])?;
                self.note_failure(Failure::Crash(signal))?;
                let native = self.runner.confirm(input, self.native_limit())?;
                self.tell_bug(&native, false)?;
            }
            (Shelf::Unconfirmed, Outcome::Crashed(signal)) => {
                self.note_failure(Failure::Unconfirmed(signal))?;
                // The target may have been another build then.
                let _held = self.wait_for(Lock::Crashes)?;
                if self.findings.crashes.is_distinct(signal, self.runner.hits()) {
                    self.check_crash(input, signal, origin, false)?;
                }
            }
            (Shelf::Crashes | Shelf::Hangs, Outcome::TimedOut) => _ = self.note_failure(Failure::Hang)?,
            (Shelf::Killed, _) => _ = self.note_failure(Failure::Kill)?,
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
        self.spend(cost, self.now - started);
        cost
    }

    pub(super) fn save_finding(
        &mut self,
        shelf: Shelf,
        input: &[u8],
        signal: Option<i32>,
        origin: Origin,
    ) -> Result<Option<(u32, PathBuf)>> {
        if self.folder.is_full(shelf) {
            return Ok(None);
        }
        let label = Label { signal, ..self.label(origin) };
        let saved = self.shelve(shelf, &label, input)?;
        if shelf == Shelf::Crashes {
            (self.history.last_crash, self.history.runs_at_last_crash) = (unix_time(), self.all_runs());
        } else if shelf == Shelf::Hangs {
            self.history.last_hang = unix_time();
        }
        Ok(Some(saved))
    }
}
