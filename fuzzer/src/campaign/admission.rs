//! Calibrates an input and adds it to the queue.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use forksrv::{Hit, Outcome};

use super::{Campaign, Run, ledger};
use crate::corpus::{Cost, Entry};
use crate::coverage::Novelty;
use crate::mutate::TokenSource;
use crate::output::{Label, Origin, Shelf};
use crate::runner::Runner;
use crate::stage::Stage;

/// Runs after the first. Few are needed, since every run starts from the same state.
const REPEATS: usize = 3;
const REPEATS_IF_VARIABLE: usize = 11;

/// What repeated runs of one input showed.
pub(super) struct Calibration {
    /// Of the first run.
    hits: Vec<Hit>,
    /// The least of each, because noise and translation only ever add.
    cost: Cost,
    pub time: Duration,
    variable: bool,
    new_edge: bool,
}

impl<R: Runner> Campaign<'_, R> {
    /// Saves and queues the input of the last run, and returns how long it takes to run.
    pub(super) fn admit(&mut self, input: &[u8], run: Run, origin: Origin, depth: u32) -> Result<Duration> {
        let calibration = self.calibrate(input, run, origin)?;
        let label = Label { new_edge: calibration.new_edge, ..self.label(origin) };
        let (id, path) = self.folder.save(Shelf::Queue, &label, input)?;
        if depth > 1 {
            self.note_find();
            self.history.stages[self.stage].finds += 1;
            self.rations.reward(self.stage, calibration.new_edge);
        }
        self.enqueue(input, &calibration, id, path, depth);
        Ok(calibration.time)
    }

    /// Repeats the last run, masks the cells that vary and marks the rest as seen.
    pub(super) fn calibrate(&mut self, input: &[u8], first: Run, origin: Origin) -> Result<Calibration> {
        self.in_stage(Stage::Calibrate, |it| it.repeat(input, first, origin))
    }

    fn repeat(&mut self, input: &[u8], first: Run, origin: Origin) -> Result<Calibration> {
        let mut hits = self.runner.hits().to_vec();
        let new_edge = self.virgin.merge(&hits) == Novelty::Edge;
        // In a repeatable campaign the cost of the first may be that of part of a batch.
        let own_cost = self.settings.repeatable.then(|| ledger::estimate(&hits, input.len()));
        let (mut cost, mut time, mut variable) = (own_cost.unwrap_or(first.cost), first.time, false);
        let mut repeats = 0;
        while repeats < if variable { REPEATS_IF_VARIABLE } else { REPEATS } && !self.is_interrupted() {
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
                        variable |= self.virgin.mask_differences(&hits, &others);
                    }
                    (cost, time) = (cost.min(run.cost), time.min(run.time));
                }
            }
        }
        Ok(Calibration { hits, cost, time: Duration::from_nanos(time), variable, new_edge })
    }

    /// Adds an input that is already saved as `path`.
    pub(super) fn enqueue(
        &mut self,
        input: &[u8],
        calibration: &Calibration,
        id: u32,
        path: PathBuf,
        depth: u32,
    ) {
        let &Calibration { ref hits, cost, time, variable, .. } = calibration;
        let rewritten = self.announce_to_libraries(&path);
        let input = rewritten.as_deref().unwrap_or(input);
        let changed = self.in_turn.and_then(|parent| self.corpus.difference(parent, input));
        let entry = Entry { id, path, cost, changed, depth, variable, trimmed: false };
        let index = self.corpus.add(entry, input);
        let slots = self.chart(hits);
        self.favourites.nominate(index, cost, input.len(), slots);
        self.reporter.slowest_entry = self.reporter.slowest_entry.max(time);
    }

    /// Gives the schedule a new entry's hits, and takes tokens from the code that it is the first to reach.
    /// Returns its slots, the new ones in the order of their edges, which unlike slots no earlier campaign affects.
    fn chart(&mut self, hits: &[Hit]) -> Box<[u32]> {
        let all = || hits.iter().map(|hit| hit.slot);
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
