//! What a worker tells the others, and work that only one of them does.
//!
//! All that workers have in common changes in one way: by [`Campaign::learn`], from news in the journal's order. The
//! teller learns it like the others, so all agree on every index, and a sole worker runs the same code.

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use forksrv::{Bug, Hit, MAX_INPUT_LEN};
use serde::{Deserialize, Serialize};

use super::{Campaign, admission, deterministic, dry_run, findings, heap, trim};
use crate::coverage::cell;
use crate::inputs;
use crate::mutate::TokenSource;
use crate::output::{BugSummary, Label, Shelf, id_of};
use crate::runner::Runner;
use crate::team::{FiledHits, Held, Lock, Pen};

/// Some kinds come with the hits of a run.
#[derive(Serialize, Deserialize)]
pub(super) enum News {
    Entry(admission::Newcomer),
    Trimmed(trim::Trimmed),
    Swept(deterministic::Advance),
    /// Tokens from comparisons.
    Compared(Vec<Box<[u8]>>),
    /// A file has been saved with this id.
    Shelved(Shelf, u32),
    /// A worker has died between saving a queue file and telling of it.
    Orphan(OsString),
    Failed(findings::Failure),
    /// A saved crash has this bug.
    Bug(String, BugSummary),
    /// A crash of an earlier session has been seen again.
    StillCrashes,
    HeapError(heap::SavedError),
    Opening(dry_run::Step),
    /// The seeds have been run, by this reading of the clock.
    Started(u64),
    TimeLimit(Duration),
    Done(Chore, u32),
}

/// Work that is done once for each of some numbered things.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Chore {
    // By position in the dry run's lists.
    Reload,
    Recall,
    Seed,
    Conclude,
    /// By position among the orphans.
    Adopt,
    /// By position in `memory-errors/`.
    RecallHeapError,
    // By entry index.
    GuardUpper,
    GuardLower,
    FirstTurn,
    Solve,
}

/// What came with a piece of news.
pub(super) struct Enclosed<'a> {
    pub hits: &'a [Hit],
    /// Where the journal has them.
    pub filed: Option<FiledHits>,
    /// The teller has the input at hand, and the others read its file.
    pub input: Option<&'a [u8]>,
}

#[derive(Default)]
pub(super) struct Chores {
    /// By number, a bit for each kind.
    done: Vec<u16>,
    /// The one that is done as soon as its input is in the queue.
    pub admitting: Option<(Chore, u32)>,
    orphans: Vec<PathBuf>,
}

impl Chores {
    pub fn is_done(&self, chore: Chore, number: u32) -> bool {
        self.done.get(number as usize).is_some_and(|done| done >> chore as u16 & 1 != 0)
    }

    pub fn mark_done(&mut self, chore: Chore, number: u32) {
        *cell(&mut self.done, number, 0) |= 1 << chore as u16;
    }
}

impl<R: Runner> Campaign<'_, R> {
    /// Learns what the others have told since the last call.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        while let Some((news, filed)) = self.team.read()? {
            self.learn(news, Enclosed { hits: &filed.read()?, filed: Some(filed), input: None });
        }
        Ok(())
    }

    /// Between turns and chores: lets others have the core if it is their turn, and catches up.
    pub(super) fn pause(&mut self) -> Result<()> {
        if self.team.must_give_way(self.now) {
            self.report()?;
            let started = self.runner.clock();
            self.team.give_way()?;
            self.now = self.runner.clock();
            self.stage_started += self.now - started;
            self.reporter.time_waiting += self.now - started;
        }
        self.count_all_runs();
        self.catch_up()
    }

    fn learn(&mut self, news: News, enclosed: Enclosed) {
        match news {
            News::Entry(newcomer) => self.enqueue(newcomer, enclosed),
            News::Trimmed(trimmed) => self.note_trimmed(trimmed, enclosed),
            News::Swept(advance) => self.note_sweep(advance),
            News::Compared(tokens) => {
                tokens.iter().for_each(|token| _ = self.search.tokens.add(TokenSource::Compared, token))
            }
            News::Shelved(shelf, id) => {
                self.folder.note_saved(shelf, id);
                self.findings.has_crash |= shelf == Shelf::Crashes;
            }
            News::Failed(failure) => self.findings.note(failure, enclosed.hits),
            News::Bug(bug, summary) => self.note_bug(Bug(bug), summary),
            News::StillCrashes => self.findings.has_crash = true,
            News::Orphan(path) => {
                id_of(path.as_ref()).into_iter().for_each(|id| self.folder.note_saved(Shelf::Queue, id));
                self.chores.orphans.push(path.into());
            }
            News::HeapError(error) => self.note_heap_error(error),
            News::Opening(step) => self.opening.note(step),
            News::Started(at) => self.note_start(at),
            News::TimeLimit(limit) => self.time_limit = limit,
            News::Done(chore, number) => {
                self.chores.mark_done(chore, number);
                if chore == Chore::FirstTurn {
                    self.schedule.note_fuzzed(number as usize);
                }
            }
        }
    }

    /// Empty if the user has taken the file away.
    pub(super) fn input_or_file<'i>(&self, input: Option<&'i [u8]>, file: &Path) -> Cow<'i, [u8]> {
        let read = || inputs::read(file, MAX_INPUT_LEN, self.settings.form).unwrap_or_default().into();
        input.map_or_else(read, Cow::from)
    }

    pub(super) fn tell(&mut self, news: News, hits: &[Hit]) -> Result<()> {
        let pen = self.take_pen()?;
        self.write(pen, news, hits, None)
    }

    /// While the pen is held there is no more news, and so what is decided then holds for all.
    pub(super) fn take_pen(&mut self) -> Result<Pen> {
        // Most of it beforehand, so as not to keep the others waiting.
        self.catch_up()?;
        let pen = self.team.take_pen()?;
        self.catch_up()?;
        for shelf in Shelf::ALL.into_iter().filter(|_| pen.was_dropped) {
            for (id, path) in self.folder.uncounted(shelf)? {
                let news =
                    if shelf == Shelf::Queue { News::Orphan(path.into()) } else { News::Shelved(shelf, id) };
                let filed = self.team.write(&pen, &news, &[])?;
                self.learn(news, Enclosed { hits: &[], filed, input: None });
            }
        }
        Ok(pen)
    }

    pub(super) fn write(&mut self, pen: Pen, news: News, hits: &[Hit], input: Option<&[u8]>) -> Result<()> {
        let filed = self.team.write(&pen, &news, hits)?;
        self.team.hand_back(pen);
        self.learn(news, Enclosed { hits, filed, input });
        Ok(())
    }

    /// Saves an input under the next id of all workers.
    pub(super) fn shelve(&mut self, shelf: Shelf, label: &Label, input: &[u8]) -> Result<(u32, PathBuf)> {
        let pen = self.take_pen()?;
        let (id, path) = self.folder.save(shelf, label, input)?;
        self.write(pen, News::Shelved(shelf, id), &[], None)?;
        Ok((id, path))
    }

    /// Takes a lock unless another worker has it, and learns what was done under it.
    pub(super) fn try_for(&mut self, lock: Lock) -> Result<Option<Held>> {
        self.team.try_for(lock)?.map(|held| self.catch_up().map(|()| held)).transpose()
    }

    pub(super) fn wait_for(&mut self, lock: Lock) -> Result<Held> {
        let held = self.team.wait_for(lock)?;
        self.catch_up().map(|()| held)
    }

    /// Does `work` unless another worker has done it or is at it, and says whether it did. If that worker dies,
    /// the chore is still to do.
    pub(super) fn once(
        &mut self,
        chore: Chore,
        number: usize,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<bool> {
        let number = number as u32;
        if self.chores.is_done(chore, number) {
            return Ok(false);
        }
        let held = self.try_for(Lock::Chore(chore as u8, number))?;
        if held.is_none() || self.chores.is_done(chore, number) {
            return Ok(false);
        }
        work(self)?;
        if !self.is_interrupted() && !self.chores.is_done(chore, number) {
            self.tell(News::Done(chore, number), &[])?;
        }
        Ok(true)
    }

    /// Runs `admit`, whose entry makes the chore done in the same record, so that no death has it done twice.
    pub(super) fn completing<T>(&mut self, chore: (Chore, u32), admit: impl FnOnce(&mut Self) -> T) -> T {
        self.chores.admitting = Some(chore);
        let result = admit(self);
        self.chores.admitting = None;
        result
    }

    /// Does this worker's part of `count` chores, and returns when all are done.
    pub(super) fn share_out(
        &mut self,
        chore: Chore,
        count: usize,
        mut work: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        for is_last_pass in [false, true] {
            for number in 0..count {
                while !self.chores.is_done(chore, number as u32) && !self.is_interrupted() {
                    self.pause()?;
                    if self.once(chore, number, |it| work(it, number))? || !is_last_pass {
                        break;
                    }
                    drop(self.wait_for(Lock::Chore(chore as u8, number as u32))?);
                }
            }
        }
        Ok(())
    }

    pub(super) fn adopt_orphans(&mut self) -> Result<()> {
        for number in 0..self.chores.orphans.len() {
            self.once(Chore::Adopt, number, |it| {
                it.reload((Chore::Adopt, number as u32), &it.chores.orphans[number].clone(), 2)
            })?;
        }
        Ok(())
    }
}
