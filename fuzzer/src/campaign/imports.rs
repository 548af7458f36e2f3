//! Takes in inputs that were found elsewhere.
//!
//! The way out needs no code here: a campaign announces a find by saving it, and those who share its finds watch
//! the output folder.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Campaign;
use super::news::News;
use crate::output::Origin;
use crate::runner::Runner;
use crate::stage::Stage;

/// Nanoseconds between looks at sources that had nothing.
const PAUSE: u64 = 250_000_000;

/// Inputs from one peer, as they are on its disk.
#[derive(Serialize, Deserialize)]
pub struct Parcel {
    /// For file names, so it holds only plain characters.
    pub peer: String,
    /// The peer's number for each input.
    pub ids: Vec<u32>,
    pub inputs: Vec<Vec<u8>>,
    /// A user chose them, so the time limit has to suit them.
    pub are_seeds: bool,
}

/// Where parcels come from.
pub trait Source {
    /// The next parcel if one is ready. An error ends the campaign.
    fn fetch(&mut self) -> Result<Option<Parcel>>;

    /// All of the last parcel has been run, and what was new is saved. Without this, the next session gets it again.
    fn acknowledge(&mut self);
}

#[derive(Default)]
pub(super) struct Imports {
    sources: Vec<Box<dyn Source>>,
    /// The clock after the last look, and at the next.
    last_ended: u64,
    due: u64,
}

impl<R: Runner> Campaign<'_, R> {
    pub fn with_sources(mut self, sources: Vec<Box<dyn Source>>) -> Self {
        self.imports.sources = sources;
        self
    }

    /// Takes in all that the sources have ready.
    pub(super) fn import_backlog(&mut self) -> Result<()> {
        while self.import_once()? {}
        Ok(())
    }

    /// Called between turns. However much is waiting, fuzzing keeps half of the time.
    pub(super) fn import_if_due(&mut self) -> Result<()> {
        if self.now < self.imports.due {
            return Ok(());
        }
        // Turns may be long and parcels small, so one parcel a turn would fall behind a large fleet.
        let started = self.runner.clock();
        let until = started + started.saturating_sub(self.imports.last_ended).min(PAUSE);
        let mut has_more = self.import_once()?;
        while has_more && self.runner.clock() < until {
            has_more = self.import_once()?;
        }
        let ended = self.runner.clock();
        self.imports.last_ended = ended;
        self.imports.due = ended + (ended - started).max(if has_more { 0 } else { PAUSE });
        Ok(())
    }

    /// Runs a parcel from each source, and says whether any had one.
    fn import_once(&mut self) -> Result<bool> {
        self.in_stage(Stage::Import, |it| {
            let mut had_any = false;
            for index in 0..it.imports.sources.len() {
                if !it.should_stop()
                    && let Some(parcel) = it.imports.sources[index].fetch()?
                    && it.import(parcel)?
                {
                    it.imports.sources[index].acknowledge();
                    had_any = true;
                }
            }
            Ok(had_any)
        })
    }

    /// Judges a parcel's inputs as if they were mutants. False if the campaign ends first.
    fn import(&mut self, mut parcel: Parcel) -> Result<bool> {
        let name = format!("an input from {}", parcel.peer);
        let decode = |(id, content)| {
            let decoded = self.settings.form.in_memory(content, &name);
            let mut input = decoded.inspect_err(|error| tracing::warn!("skipping {error}")).ok()?;
            input.truncate(self.settings.lengths.max);
            (!input.is_empty()).then_some((id, input))
        };
        (parcel.ids, parcel.inputs) = parcel.ids.into_iter().zip(parcel.inputs).filter_map(decode).unzip();
        let limit = if parcel.are_seeds { self.settings.time_limit.ceiling() } else { self.time_limit };
        let usual = self.corpus.entries().first().map_or(1, |entry| entry.cost);
        let (mut done, mut seed_times) = (0, Vec::new());
        while done < parcel.inputs.len() && !self.should_stop() {
            let (runs, run) = self.execute_batch(&parcel.inputs[done..], limit, usual)?;
            done += runs;
            let origin = Origin::Import { peer: &parcel.peer, id: parcel.ids[done - 1] };
            let own_limit = std::mem::replace(&mut self.time_limit, limit);
            let is_kept = self.judge(&parcel.inputs[done - 1], run, origin, 1);
            self.time_limit = own_limit;
            if is_kept? {
                self.history.stages[Stage::Import].finds += 1;
                let cost = self.corpus.entries().last().map(|entry| entry.cost);
                seed_times.extend(cost.filter(|_| parcel.are_seeds).map(Duration::from_nanos));
            }
        }
        if !seed_times.is_empty() {
            self.tell(
                News::TimeLimit(self.time_limit.max(self.settings.time_limit.settle(&seed_times))),
                &[],
            )?;
        }
        Ok(done == parcel.inputs.len())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use super::super::fake::{Bench, World};
    use super::*;

    /// Offers the same parcel this many times, and counts those acknowledged.
    struct Repeater(&'static [&'static [u8]], usize, Rc<Cell<usize>>);

    impl Source for Repeater {
        fn fetch(&mut self) -> Result<Option<Parcel>> {
            let inputs = self.0.iter().map(|input| input.to_vec()).collect();
            let ids = (7..).take(self.0.len()).collect();
            Ok((self.2.get() < self.1).then(|| Parcel { peer: "peer".into(), ids, inputs, are_seeds: true }))
        }

        fn acknowledge(&mut self) {
            self.2.set(self.2.get() + 1);
        }
    }

    fn target(input: &[u8], world: &mut World) {
        if world.branch(0, input == b"a slow secret") {
            world.time = Duration::from_millis(100);
        }
        if world.branch(1, input == b"a real crash")
            || world.branch(2, input == b"a false one") && !world.is_native
        {
            world.signal = Some(11);
        }
    }

    #[test]
    fn only_what_is_new_here_is_kept_and_crashes_are_confirmed_first() {
        let (mut bench, acknowledged) = (Bench::new(&[b"x"], target), Rc::default());
        let inputs: &[&[u8]] = &[b"dull", b"a slow secret", b"a real crash", b"a false one"];
        bench.sources.push(Box::new(Repeater(inputs, 2, Rc::clone(&acknowledged))));
        let stats = bench.fuzz(30, |_| ()).unwrap();
        assert_eq!((stats.imported, stats.found, stats.entries, acknowledged.get()), (1, 0, 2, 2));
        assert_eq!(stats.time_limit, Duration::from_millis(220));
        assert!(bench.files("queue")[1].ends_with("id:000001,sync:peer,src:000008,+cov"));
        assert!(bench.files("crashes")[0].ends_with("id:000000,sig:11,sync:peer,src:000009"));
        assert_eq!([bench.inputs("crashes"), bench.inputs("unconfirmed")], [[inputs[2]], [inputs[3]]]);

        let resumed = bench.fuzz(1, |_| ()).unwrap();
        assert_eq!((resumed.imported, resumed.found), (1, 0));
    }

    #[test]
    fn a_parcel_that_is_cut_short_is_not_acknowledged() {
        let (mut bench, acknowledged) = (Bench::new(&[b"x"], target), Rc::default());
        bench.sources.push(Box::new(Repeater(&[b"dull" as &[u8]; 50], 1, Rc::clone(&acknowledged))));
        assert_eq!((bench.fuzz(30, |_| ()).unwrap().history.runs, acknowledged.get()), (30, 0));
    }
}
