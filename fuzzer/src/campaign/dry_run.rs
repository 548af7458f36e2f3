//! The start of a session: rebuilds the state from the files present, then takes in the seeds.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::mem::take;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use forksrv::{MAX_INPUT_LEN, NativeRun, Outcome, Tracer, printable_tail};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::Campaign;
use super::news::{Chore, News};
use crate::output::{Origin, Shelf, id_of, parent_of};
use crate::runner::Runner;
use crate::team::Lock;
use crate::{inputs, text};

/// A little of everything, in no format: words, a number, punctuation, and small and large bytes.
const BUILT_IN_SEED: &[u8] = b"some text, 1234567890 (x=y)\n\0\0\0\0\x01\x02\x03\x04\x7f\x80\xfe\xff\0\0\0\0";
/// Failing seeds after which further ones are only counted.
const EXPLAINED: usize = 5;

/// What all workers know of it.
#[derive(Default)]
pub(super) struct DryRun {
    /// What earlier sessions have saved.
    files: Vec<(Shelf, PathBuf)>,
    /// Files in the queue that count as seeds.
    strays: Vec<PathBuf>,
    /// Hashes of the inputs that have been tried, each with the number of the first seed that had it, if any.
    known: HashMap<u64, Option<u32>>,
    /// Hashes of the findings on disk.
    saved: HashSet<u64>,
    seed_times: Vec<Duration>,
    failures: usize,
    /// Why the first few inputs are of no use.
    explanations: Vec<String>,
    is_resuming: bool,
}

/// What one worker adds to that.
#[derive(Serialize, Deserialize)]
pub(super) enum Step {
    Stray(OsString),
    Tried(u64, Option<u32>),
    Recalled(u64),
    Failed(Option<String>),
}

impl DryRun {
    pub fn new(files: Vec<(Shelf, PathBuf)>) -> Self {
        Self { files, ..Self::default() }
    }

    pub fn note(&mut self, step: Step) {
        match step {
            Step::Stray(path) => self.strays.push(path.into()),
            Step::Tried(hash, seed) => _ = self.known.entry(hash).or_insert(seed),
            Step::Recalled(hash) => _ = self.saved.insert(hash),
            Step::Failed(why) => {
                self.failures += 1;
                self.explanations.extend(why.filter(|_| self.explanations.len() < EXPLAINED));
            }
        }
    }

    pub fn note_entry(&mut self, chore: Chore, depth: u32, time: Duration) {
        self.is_resuming |= chore == Chore::Reload;
        self.seed_times.extend((depth == 1).then_some(time));
    }
}

impl<R: Runner> Campaign<'_, R> {
    /// Workers share out each part, and none begins the next before it is complete.
    pub(super) fn dry_run(&mut self) -> Result<()> {
        let (queue, findings): (Vec<_>, Vec<_>) =
            take(&mut self.opening.files).into_iter().partition(|(shelf, _)| *shelf == Shelf::Queue);
        let depths = depths(queue.iter().map(|(_, path)| &**path));
        self.share_out(Chore::Reload, queue.len(), |it, number| {
            it.reload((Chore::Reload, number as u32), &queue[number].1, depths[number])
        })?;
        self.share_out(Chore::Recall, findings.len(), |it, number| {
            let (shelf, path) = &findings[number];
            let Some(input) = it.read(path, MAX_INPUT_LEN) else { return Ok(()) };
            // Saved hangs would each take the full ceiling.
            it.time_limit = it.settings.time_limit.settle(&it.opening.seed_times);
            it.recall(*shelf, &input, Origin::Seed { name: path.file_name().unwrap_or_default() })?;
            it.tell(News::Opening(Step::Recalled(hash(&input))), &[])
        })?;
        if self.settings.until_crash && self.findings.has_crash && !self.reporter.is_fuzzing {
            info!("a crash that was saved earlier still crashes; leave out --until-crash to look for more");
        }
        let seeds = [take(&mut self.opening.strays), take(&mut self.settings.seeds)].concat();
        self.share_out(Chore::Seed, seeds.len(), |it, number| {
            let Some(input) = it.read(&seeds[number], it.settings.lengths.max) else { return Ok(()) };
            it.try_seed(number as u32, &input, seeds[number].file_name().unwrap_or_default())
        })?;
        self.share_out(Chore::Conclude, 1, |it, _| {
            if it.opening.known.is_empty() {
                info!(
                    "no seeds, so starting from a built-in one; sample inputs given with -i will do better"
                );
                let input = &BUILT_IN_SEED[..BUILT_IN_SEED.len().min(it.settings.lengths.max)];
                it.try_seed(seeds.len() as u32, input, OsStr::new("built-in"))?;
            }
            it.conclude()
        })?;
        // Whatever the seeds cost says nothing about their mutants.
        (self.opening, self.ledger, self.rations) = Default::default();
        Ok(())
    }

    /// Takes in a file of the queue. One that has no id is a seed, since the user put it there.
    pub(super) fn reload(&mut self, chore: (Chore, u32), path: &Path, depth: u32) -> Result<()> {
        let stray = News::Opening(Step::Stray(path.into()));
        let Some(id) = id_of(path) else { return self.tell(stray, &[]) };
        let Some(input) = self.read(path, MAX_INPUT_LEN) else { return Ok(()) };
        let run = self.execute(&input, self.time_limit)?;
        if !self.suits_queue(&run) {
            // It fails only now, perhaps because the target was rebuilt.
            return self.tell(stray, &[]);
        }
        self.tell(News::Opening(Step::Tried(hash(&input), None)), &[])?;
        self.completing(chore, |it| it.readmit(&input, run, id, path, depth))
    }

    /// `None` for a file of no use, and for every file once the user has asked to stop.
    fn read(&self, path: &Path, max_len: usize) -> Option<Vec<u8>> {
        if self.is_interrupted() {
            return None;
        }
        inputs::read(path, max_len, self.settings.form)
            .inspect_err(|error| warn!("{error:#}"))
            .ok()
            .filter(|input| !input.is_empty())
    }

    fn try_seed(&mut self, number: u32, input: &[u8], name: &OsStr) -> Result<()> {
        let own_hash = hash(input);
        self.tell(News::Opening(Step::Tried(own_hash, Some(number))), &[])?;
        let DryRun { ref known, ref saved, is_resuming, .. } = self.opening;
        if known[&own_hash] != Some(number) || saved.contains(&own_hash) && is_resuming {
            return Ok(());
        }
        self.time_limit = self.settings.time_limit.ceiling();
        let origin = Origin::Seed { name };
        let run = self.execute(input, self.time_limit)?;
        let sent = self.search.mutators.as_sent(input);
        let is_saved = self.opening.saved.contains(&hash(&sent));
        let native = match run.outcome {
            _ if run.is_declined => {
                let why = format!("{} is turned down by afl_custom_post_process", text::path(name));
                return self.tell(News::Opening(Step::Failed(Some(why))), &[]);
            }
            _ if self.suits_queue(&run) => {
                // Trimming changes the queue's copy of a seed, so only coverage shows that it is there.
                let hits = self.runner.hits();
                if !is_resuming || hits.is_empty() || self.virgin.is_new(hits) {
                    self.completing((Chore::Seed, number), |it| it.admit(input, run, origin, 1, false))?;
                }
                return Ok(());
            }
            _ if self.settings.explore_crashes => None,
            Outcome::Crashed(signal) if !is_saved => {
                let _held = self.wait_for(Lock::Crashes)?;
                Some(self.check_crash(input, signal, origin, true)?)
            }
            Outcome::TimedOut if !is_saved && self.is_unknown_hang() => Some(self.check_hang(input, origin)?),
            _ if self.opening.failures == 0 => Some(self.runner.run_natively(&sent, self.native_limit())?),
            _ => None,
        };
        let why = native.map(|native| self.explain(name, run.outcome, &native));
        self.tell(News::Opening(Step::Failed(why)), &[])
    }

    fn explain(&self, name: &OsStr, outcome: Outcome, native: &NativeRun) -> String {
        let limit = self.time_limit.as_millis();
        let cause = match (outcome, native.outcome) {
            (_, Outcome::Crashed(signal)) => format!("crashes the target with {}", text::signal(signal)),
            (Outcome::Crashed(signal), _) => format!(
                "crashes with {} under the fuzzer but not in a new process (try --reset fork or another --tracer)",
                text::signal(signal)
            ),
            (_, Outcome::TimedOut) => format!("hangs the target, or needs a -t far above {limit} ms"),
            _ => format!("times out after {limit} ms, though it ends in a new process (raise -t)"),
        };
        let stderr = match printable_tail(&native.stderr) {
            tail if tail.is_empty() => String::new(),
            tail => format!("; the target's stderr:\n    {}", tail.replace('\n', "\n    ")),
        };
        format!("{} {cause}{stderr}", text::path(name))
    }

    fn conclude(&mut self) -> Result<()> {
        let (state, entries) = (&self.opening, self.corpus.entries().len());
        if entries == 0 && self.settings.explore_crashes {
            bail!("-C explores a crash, but no seed crashes; give -i a crashing input, or leave out -C");
        } else if entries == 0 {
            bail!(
                "every seed crashes or hangs, so there is nothing to fuzz. Check the target's arguments, and \
                 give -i an input that it handles normally, or raise -t or -m if it needs more.\n  {}",
                state.explanations.join("\n  ")
            );
        }
        for explanation in &state.explanations {
            warn!("skipping a seed: {explanation}");
        }
        if state.failures > state.explanations.len() {
            let fault = if self.settings.explore_crashes { "do not crash" } else { "crash or hang" };
            warn!("skipping {} seeds in all that {fault}", state.failures);
        }
        if self.virgin.edges() == 0 && self.runner.facts().tracer != Tracer::None {
            warn!("the seeds reach no covered code; check the target's arguments and any --cover");
        }
        let time_limit = self.settings.time_limit.settle(&state.seed_times);
        info!(
            "{} with {entries} in the corpus, {} edges and a time limit of {} ms",
            if state.is_resuming { "resuming" } else { "starting" },
            self.virgin.edges(),
            time_limit.as_millis(),
        );
        self.tell(News::TimeLimit(time_limit), &[])?;
        self.tell(News::Started(self.now), &[])?;
        self.publish()
    }
}

/// The depth of each of the queue's files, which come in the order of their ids.
fn depths<'a>(files: impl Iterator<Item = &'a Path>) -> Vec<u32> {
    let mut by_id = HashMap::new();
    let depth_of = |path| {
        let depth = parent_of(path).map_or(1, |parent| by_id.get(&Some(parent)).unwrap_or(&1) + 1);
        by_id.insert(id_of(path), depth);
        depth
    };
    files.map(depth_of).collect()
}

fn hash(input: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(input)
}
