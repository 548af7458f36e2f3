//! Calibrates an input and adds it to the queue.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use forksrv::{Hit, Outcome};
use serde::{Deserialize, Serialize};

use super::news::{Chore, Enclosed, News};
use super::{Campaign, Run, ledger};
use crate::corpus::{Cost, Entry};
use crate::coverage::{Novelty, differences};
use crate::mutate::TokenSource;
use crate::output::{Label, Origin, Shelf};
use crate::runner::Runner;
use crate::stage::Stage;

/// Runs after the first. Few are needed, since every run starts from the same state.
const REPEATS: usize = 3;
const REPEATS_IF_VARIABLE: usize = 11;
/// Once this many entries have all been stable, one repeat is enough.
const STABLE_ENTRIES: usize = 64;

/// What repeated runs of one input showed.
#[derive(Serialize, Deserialize)]
pub(super) struct Calibration {
    /// The least of each, because noise and translation only ever add.
    cost: Cost,
    time: Duration,
    /// The slots that vary.
    unstable: Vec<u32>,
}

/// An entry as all workers learn of it, together with its hits.
#[derive(Serialize, Deserialize)]
pub(super) struct Newcomer {
    id: u32,
    path: OsString,
    depth: u32,
    calibration: Calibration,
    /// The index of the entry whose turn it was, and where the two differ.
    parent: Option<usize>,
    changed: Option<[usize; 2]>,
    /// The clock, if this session has found it.
    found_at: Option<u64>,
    completes: Option<(Chore, u32)>,
}

impl<R: Runner> Campaign<'_, R> {
    /// Saves and queues the input of the last run, unless another worker is first with its coverage. Says if it did.
    pub(super) fn admit_if_new(
        &mut self,
        input: &[u8],
        run: Run,
        origin: Origin,
        depth: u32,
    ) -> Result<bool> {
        self.catch_up()?;
        if !self.virgin.is_new(self.runner.hits()) {
            return Ok(false);
        }
        self.admit(input, run, origin, depth, true)
    }

    /// Calibration takes no lock and leaves no mark, so a worker that dies in it has claimed no coverage.
    pub(super) fn admit(
        &mut self,
        input: &[u8],
        run: Run,
        origin: Origin,
        depth: u32,
        must_be_new: bool,
    ) -> Result<bool> {
        let (hits, calibration) = self.calibrate(input, run, origin)?;
        let pen = self.take_pen()?;
        if must_be_new && !self.virgin.is_new(&hits) {
            self.team.hand_back(pen);
            return Ok(false);
        }
        let label = Label { new_edge: self.virgin.has_new_edge(&hits), ..self.label(origin) };
        let (id, path) = self.folder.save(Shelf::Queue, &label, input)?;
        let mut newcomer = self.newcomer(input, calibration, id, path, depth);
        if depth > 1 {
            newcomer.found_at = Some(self.now);
            self.history.stages[self.stage].finds += 1;
            self.rations.reward(self.stage, label.new_edge);
        }
        self.write(pen, News::Entry(newcomer), &hits, Some(input)).map(|()| true)
    }

    /// Queues the input of the last run, which is already saved as `path`.
    pub(super) fn readmit(&mut self, input: &[u8], run: Run, id: u32, path: &Path, depth: u32) -> Result<()> {
        let (hits, calibration) =
            self.calibrate(input, run, Origin::Seed { name: path.file_name().unwrap_or_default() })?;
        let (newcomer, pen) = (self.newcomer(input, calibration, id, path.into(), depth), self.take_pen()?);
        self.write(pen, News::Entry(newcomer), &hits, Some(input))
    }

    /// Repeats the last run. Returns its hits, and what the repeats showed.
    fn calibrate(&mut self, input: &[u8], first: Run, origin: Origin) -> Result<(Vec<Hit>, Calibration)> {
        self.in_stage(Stage::Calibrate, |it| it.repeat(input, first, origin))
    }

    fn repeat(&mut self, input: &[u8], first: Run, origin: Origin) -> Result<(Vec<Hit>, Calibration)> {
        let mut hits = self.runner.hits().to_vec();
        // In a repeatable campaign the cost of the first may be that of part of a batch.
        let own_cost =
            self.settings.repeatable.then(|| ledger::estimate(self.runner.branches(), input.len()));
        let (mut cost, mut time, mut unstable) = (own_cost.unwrap_or(first.cost), first.time, Vec::new());
        let is_stable = self.corpus.totals().variable == 0 && self.corpus.entries().len() >= STABLE_ENTRIES;
        let (mut repeats, usual) = (0, if is_stable { 1 } else { REPEATS });
        while repeats < if unstable.is_empty() { usual } else { REPEATS_IF_VARIABLE }
            && !self.is_interrupted()
        {
            repeats += 1;
            let run = self.execute(input, self.time_limit)?;
            match run.outcome {
                Outcome::Crashed(signal) => self.on_crash(input, signal, origin)?,
                // A run that was cut short says nothing about stability.
                Outcome::TimedOut => {}
                _ if !first.is_whole || !run.is_whole => {}
                Outcome::Exited(_) | Outcome::Killed(_) => {
                    // They nearly always come in the same order, which spares sorting them.
                    if hits != self.runner.hits() {
                        let mut others = self.runner.hits().to_vec();
                        [&mut hits, &mut others].into_iter().for_each(|hits| hits.sort_unstable());
                        unstable.extend(differences(&hits, &others));
                    }
                    (cost, time) = (cost.min(run.cost), time.min(run.time));
                }
            }
        }
        unstable.sort_unstable();
        unstable.dedup();
        Ok((hits, Calibration { cost, time: Duration::from_nanos(time), unstable }))
    }

    fn newcomer(
        &self,
        input: &[u8],
        calibration: Calibration,
        id: u32,
        path: PathBuf,
        depth: u32,
    ) -> Newcomer {
        let (parent, completes) = (self.in_turn, self.chores.admitting);
        let changed = parent.and_then(|parent| self.corpus.difference(parent, input));
        Newcomer { id, path: path.into(), depth, calibration, parent, changed, found_at: None, completes }
    }

    /// Adds any worker's new entry.
    pub(super) fn enqueue(&mut self, newcomer: Newcomer, Enclosed { hits, filed, input }: Enclosed) {
        let Newcomer { id, depth, changed, calibration: Calibration { cost, time, unstable }, .. } = newcomer;
        let path = PathBuf::from(newcomer.path);
        self.comparing.add(self.corpus.entries().len(), self.virgin.merge(hits) == Novelty::Edge);
        unstable.iter().for_each(|&slot| self.virgin.mask(slot));
        self.folder.note_saved(Shelf::Queue, id);
        newcomer.found_at.into_iter().for_each(|at| self.note_find(at));
        if let Some((chore, number)) = newcomer.completes {
            self.chores.mark_done(chore, number);
            self.opening.note_entry(chore, depth, time);
        }
        let is_rewritten = self.announce_to_libraries(&path, newcomer.parent);
        let input = self.input_or_file(input.filter(|_| !is_rewritten), &path);
        let entry = Entry { id, path, cost, changed, depth, variable: !unstable.is_empty(), trimmed: false };
        let index = self.corpus.add(entry, &input);
        self.heap.add(index, &self.corpus.entries()[index]);
        let slots = self.chart(hits);
        self.favourites.nominate(index, cost, input.len(), slots);
        self.favourites.refer(index, filed);
        self.reporter.slowest_entry = self.reporter.slowest_entry.max(time);
    }

    /// Gives the schedule a new entry's hits, and takes tokens from the code that it is the first to reach.
    /// Returns its slots, the new ones in the order of their edges, which unlike slots no earlier campaign affects.
    fn chart(&mut self, hits: &[Hit]) -> Box<[u32]> {
        let all = || hits.iter().map(|hit| hit.slot);
        all().max().into_iter().for_each(|highest| self.runner.expect_slot(highest));
        let new = all().filter(|&slot| !self.schedule.is_taken(slot));
        let mut surveys: Vec<_> = new.map(|slot| (slot, self.runner.survey(slot))).collect();
        surveys.sort_unstable_by_key(|(slot, survey)| (survey.as_ref().map(|survey| survey.edge), *slot));
        let known = all().filter(|&slot| self.schedule.is_taken(slot));
        let slots = known.chain(surveys.iter().map(|new| new.0)).collect();
        let surveys: Vec<_> =
            surveys.into_iter().filter_map(|(slot, survey)| Some((slot, survey?))).collect();
        for constant in surveys.iter().flat_map(|(_, survey)| &survey.constants) {
            self.search.tokens.add(TokenSource::Code, constant);
        }
        self.schedule.add(hits, &surveys);
        slots
    }
}
