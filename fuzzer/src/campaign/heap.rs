//! Gives each entry, and then some of the mutants, a run under the guarded allocator, within a share of the time.
//!
//! Nothing here counts as a run of the campaign or throws its dice, so the search is the same without it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use forksrv::Error::{InputNotRead, InputPathNotOpened};
use forksrv::{Bug, GuardedEnd, NativeRun, Outcome};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use twox_hash::XxHash3_64;

use super::findings::{ANNOUNCED, KEPT_PER_GROUP};
use super::heap_backlog::Backlog;
use super::news::{Chore, News};
use super::report::summarise;
use super::{Campaign, ledger};
use crate::corpus::{Cost, Entry};
use crate::heap_checker::HeapChecker;
use crate::output::{BugSummary, HeapFigures, Origin, Shelf};
use crate::runner::Runner;
use crate::team::Lock;
use crate::triage::Describer;

/// The percentage of the time that entries may take, and that up to which mutants are tried too. An entry's
/// share is the one that the session ends within; while it runs, some is kept for the last finds.
const ENTRY_SHARE: Cost = 8;
const RESERVE: Cost = 1;
const MUTANT_SHARE: Cost = 4;
/// What entries may take in any case, so that even the shortest campaign checks its seeds.
const GRACE: Cost = 250_000_000;
/// A session that ends with so few entries waiting may take this much to finish them.
const FEW_ENTRIES: usize = 100;
const LAST_GRACE: Cost = 2_000_000_000;
/// One mutant in so many has the lower end of its blocks guarded.
const LOWER_EVERY: u64 = 4;

/// What a repeatable campaign books for a run: a fork, and so many times the input's usual cost.
const ESTIMATED_FORK: Cost = 500_000;
const ESTIMATED_SLOWDOWN: Cost = 60;
/// A mutant may hang, so it gets only so many times what the slowest entry took.
const MUTANT_PATIENCE: u32 = 4;

/// A file in `memory-errors/`, by the hash of its input.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedError {
    bug: String,
    input: u64,
    summary: BugSummary,
}

#[derive(Default)]
pub(super) struct HeapChecks {
    checker: Option<HeapChecker>,
    describer: Option<Describer>,
    /// For each end.
    backlogs: [Backlog; 2],
    spent: Cost,
    slowest_entry: Duration,
    /// Hashes of the inputs that have been saved of each bug.
    saved: HashMap<Bug, HashSet<u64>>,
    runs: u64,
    time: Duration,
}

impl HeapChecks {
    pub fn add(&mut self, index: usize, entry: &Entry) {
        self.backlogs.iter_mut().for_each(|backlog| backlog.add(index, entry));
    }
}

impl<'c, R: Runner> Campaign<'c, R> {
    pub fn with_heap_checker(self, checker: Option<HeapChecker>) -> Self {
        Self { heap: HeapChecks { checker, ..HeapChecks::default() }, ..self }
    }

    /// Takes over from the earlier sessions: what they found is not saved again, nor what they checked run again.
    pub(super) fn resume_heap_checks(&mut self) -> Result<()> {
        for (backlog, progress) in self.heap.backlogs.iter_mut().zip(self.folder.heap_checked()) {
            backlog.resume(self.corpus.entries(), progress);
        }
        let saved = self.folder.files(Shelf::MemoryErrors)?;
        self.share_out(Chore::RecallHeapError, saved.len(), |it, number| {
            let input = it.input_or_file(None, &saved[number]);
            let confirm =
                |checker: &HeapChecker| checker.confirm(&input, &GuardedEnd::BOTH, it.native_limit()).ok()?;
            it.heap
                .checker
                .as_ref()
                .and_then(confirm)
                .map_or(Ok(()), |run| it.tell_heap_error(&input, &run, false))
        })?;
        self.now = self.runner.clock();
        Ok(())
    }

    /// Between turns. `mutants` are the last that were tried, all of the entry `parent`.
    pub(super) fn check_heap(&mut self, parent: usize, mutants: &[Vec<u8>]) -> Result<()> {
        self.check_entries(ENTRY_SHARE - RESERVE, GRACE)?;
        for mutant in mutants {
            if !self.may_check_heap(MUTANT_SHARE, 0) {
                break;
            }
            let end = GuardedEnd::BOTH[usize::from(self.heap.runs.is_multiple_of(LOWER_EVERY))];
            let patience = self.heap.slowest_entry.max(Duration::from_millis(2)) * MUTANT_PATIENCE;
            let limit = if self.settings.repeatable { self.native_limit() } else { patience };
            self.check_input(mutant, parent, end, limit)?;
        }
        Ok(())
    }

    /// At the end of a session. What is left waits for the next.
    pub(super) fn finish_heap_checks(&mut self) -> Result<()> {
        let is_nearly_done = self.heap.backlogs[1].len() <= FEW_ENTRIES;
        self.check_entries(ENTRY_SHARE, if is_nearly_done { LAST_GRACE } else { GRACE })?;
        let entries = self.corpus.entries();
        self.folder.note_heap_checked(self.heap.backlogs.each_ref().map(|backlog| backlog.progress(entries)))
    }

    pub(super) fn heap_figures(&self) -> HeapFigures {
        let HeapChecks { checker, backlogs, runs, time, .. } = &self.heap;
        let waiting = if checker.is_some() { backlogs[0].len() } else { 0 };
        HeapFigures { runs: *runs, time: *time, waiting, errors: self.folder.count(Shelf::MemoryErrors) }
    }

    fn may_check_heap(&self, share: Cost, grace: Cost) -> bool {
        let HeapChecks { checker, spent, .. } = &self.heap;
        checker.is_some()
            && *spent < grace.max((self.ledger.total + spent) / 100 * share)
            && !self.is_interrupted()
    }

    /// Overflows are far commoner than underflows, so every entry is tried for those first.
    fn check_entries(&mut self, share: Cost, grace: Cost) -> Result<()> {
        let mut input = Vec::new();
        for (end, chore) in GuardedEnd::BOTH.into_iter().zip([Chore::GuardUpper, Chore::GuardLower]) {
            while let may_check = self.may_check_heap(share, grace)
                && let Some(index) = self.heap.backlogs[end as usize]
                    .take_if(|index| may_check || self.chores.is_done(chore, index as u32))
            {
                self.once(chore, index, |it| {
                    if it.corpus.load(index, &mut input).is_ok() {
                        let time = it.check_input(&input, index, end, it.native_limit())?;
                        it.heap.slowest_entry = it.heap.slowest_entry.max(time);
                    }
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// Runs the entry `index` or a mutant of it, and gives the time that took if the run came to its end.
    fn check_input(
        &mut self,
        input: &[u8],
        index: usize,
        end: GuardedEnd,
        limit: Duration,
    ) -> Result<Duration> {
        let (input, native_limit) = (&*self.search.mutators.as_sent(input), self.native_limit());
        let Some(checker) = &mut self.heap.checker else { return Ok(Duration::ZERO) };
        let (started, entry) = (self.runner.clock(), &self.corpus.entries()[index]);
        let (parent, mut estimate) = (entry.id, ESTIMATED_FORK + ESTIMATED_SLOWDOWN * entry.cost);
        let ready = checker.start(end).map(|_| self.runner.clock());
        let run_started = *ready.as_ref().unwrap_or(&started);
        let outcome = ready.and_then(|_| checker.run(input, end, limit));
        let mut run_time = Duration::ZERO;
        match outcome {
            Ok(Outcome::Exited(_) | Outcome::Killed(_)) => {
                run_time = Duration::from_nanos(self.runner.clock() - run_started)
            }
            Ok(Outcome::TimedOut) => estimate += ledger::ESTIMATED_HANG_CHECK,
            // A target that does not even start this way may have its error on the way there.
            Ok(Outcome::Crashed(_)) | Err(_) => {
                estimate = 4 * estimate + 2 * ledger::ESTIMATED_CRASH_CHECK;
                if let Ok(Some(run)) = checker.confirm(input, &[end], native_limit) {
                    self.on_heap_error(input, &run, Origin::HeapCheck { parent })?;
                }
            }
        }
        if let Err(error) = outcome {
            let why = match error.downcast_ref() {
                // The usual advice is beside the point, since the campaign's own copy does read its input.
                Some(InputNotRead { ending, .. } | InputPathNotOpened { ending, .. }) => {
                    format!("the target {ending} before it read its input")
                }
                _ => format!("{error:#}"),
            };
            warn!(
                "heap checking ends here, since under its allocator {why}; --no-heap-check saves the attempt"
            );
            self.heap.checker = None;
        }
        self.now = self.runner.clock();
        let time = self.now - started;
        self.heap.spent += if self.settings.repeatable { estimate } else { time };
        self.heap.runs += 1;
        self.heap.time += Duration::from_nanos(time);
        self.reporter.time_in_target += time;
        self.stage_started += time;
        Ok(run_time)
    }

    fn tell_heap_error(&mut self, input: &[u8], run: &NativeRun, is_new: bool) -> Result<()> {
        let Some(Bug(bug)) = run.bug() else { return Ok(()) };
        let error = SavedError { bug, input: XxHash3_64::oneshot(input), summary: summarise(run, is_new) };
        self.tell(News::HeapError(error), &[])
    }

    pub(super) fn note_heap_error(&mut self, SavedError { bug, input, summary }: SavedError) {
        self.heap.saved.entry(Bug(bug.clone())).or_default().insert(input);
        self.reporter.note_summary(Bug(bug), summary);
    }

    fn on_heap_error(&mut self, input: &[u8], run: &NativeRun, origin: Origin) -> Result<()> {
        let _held = self.wait_for(Lock::Crashes)?;
        let saved = run.bug().and_then(|bug| self.heap.saved.get(&bug));
        // An input that crashes without help is the business of `crashes/`.
        if saved
            .is_some_and(|saved| saved.len() >= KEPT_PER_GROUP || saved.contains(&XxHash3_64::oneshot(input)))
            || matches!(self.runner.run_natively(input, self.native_limit())?.outcome, Outcome::Crashed(_))
        {
            return Ok(());
        }
        let Some((id, path)) = self.save_finding(Shelf::MemoryErrors, input, None, origin)? else {
            return Ok(());
        };
        self.tell_heap_error(input, run, true)?;
        let describer = match (&mut self.heap.describer, &self.heap.checker) {
            (Some(describer), _) => describer,
            (empty, Some(checker)) => empty.insert(Describer::new(checker.target())?),
            (None, None) => return Ok(()),
        };
        let description = describer.describe(run, &path);
        if self.folder.count(Shelf::MemoryErrors) <= ANNOUNCED {
            info!("memory error: {}; replay: {}", description.headline(), description.command);
        }
        let name = crate::text::path(path.file_name().unwrap_or_default());
        self.folder.save_report(Shelf::MemoryErrors, id, &format!("input: {name}\n{description}"))
    }
}
