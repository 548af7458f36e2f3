//! The start of a session: rebuilds the state from the files present, then takes in the seeds.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use forksrv::{MAX_INPUT_LEN, NativeRun, Outcome, Tracer, printable_tail};
use tracing::{info, warn};

use super::Campaign;
use crate::output::{Origin, Shelf, id_of, parent_of};
use crate::runner::Runner;
use crate::{inputs, text};

/// A little of everything, in no format: words, a number, punctuation, and small and large bytes.
const BUILT_IN_SEED: &[u8] = b"some text, 1234567890 (x=y)\n\0\0\0\0\x01\x02\x03\x04\x7f\x80\xfe\xff\0\0\0\0";
/// Failing seeds after which further ones are only counted.
const EXPLAINED: usize = 5;

#[derive(Default)]
struct DryRun {
    /// Hashes of the inputs that have been tried.
    known: HashSet<u64>,
    seed_times: Vec<Duration>,
    failures: usize,
    /// Why the first few inputs are of no use.
    explanations: Vec<String>,
    is_resuming: bool,
}

impl DryRun {
    fn is_first_sight(&mut self, input: &[u8]) -> bool {
        self.known.insert(hash(input))
    }
}

impl<R: Runner> Campaign<'_, R> {
    pub(super) fn dry_run(&mut self) -> Result<()> {
        let mut state = DryRun::default();
        let mut seeds = self.reload_queue(&mut state)?;
        seeds.append(&mut self.settings.seeds);
        state.is_resuming = !self.corpus.entries().is_empty();
        if state.is_resuming {
            // Saved hangs would each take the full ceiling.
            self.time_limit = self.settings.time_limit.settle(&state.seed_times);
        }
        let mut saved = HashSet::new();
        for shelf in [Shelf::Crashes, Shelf::Unconfirmed, Shelf::Hangs, Shelf::Killed] {
            for path in self.folder.files(shelf)? {
                if let Some(input) = self.read(&path, MAX_INPUT_LEN) {
                    saved.insert(hash(&input));
                    self.recall(shelf, &input)?;
                }
            }
        }
        if self.settings.until_crash && self.findings.has_crash {
            info!("a crash that was saved earlier still crashes; leave out --until-crash to look for more");
        }

        self.time_limit = self.settings.time_limit.ceiling();
        for path in &seeds {
            if let Some(input) = self.read(path, self.settings.lengths.max) {
                self.try_seed(&input, path.file_name().unwrap_or_default(), &saved, &mut state)?;
            }
        }
        if self.is_interrupted() {
            return Ok(());
        }
        if state.known.is_empty() {
            info!("no seeds, so starting from a built-in one; sample inputs given with -i will do better");
            let input = &BUILT_IN_SEED[..BUILT_IN_SEED.len().min(self.settings.lengths.max)];
            self.try_seed(input, OsStr::new("built-in"), &saved, &mut state)?;
        }
        self.conclude(&state)
    }

    /// Returns the files in the queue that have no id: the user put them there, so they are seeds.
    fn reload_queue(&mut self, state: &mut DryRun) -> Result<Vec<PathBuf>> {
        let mut depths = HashMap::new();
        let mut strays = Vec::new();
        for path in self.folder.files(Shelf::Queue)? {
            let Some(id) = id_of(&path) else {
                strays.push(path);
                continue;
            };
            let Some(input) = self.read(&path, MAX_INPUT_LEN) else { continue };
            let depth = parent_of(&path).map_or(1, |parent| depths.get(&parent).unwrap_or(&1) + 1);
            depths.insert(id, depth);
            let run = self.execute(&input, self.time_limit)?;
            if !self.suits_queue(&run) {
                // It fails only now, perhaps because the target was rebuilt.
                strays.push(path);
                continue;
            }
            state.is_first_sight(&input);
            let calibration =
                self.calibrate(&input, run, Origin::Seed { name: path.file_name().unwrap_or_default() })?;
            if depth == 1 {
                state.seed_times.push(calibration.time);
            }
            self.enqueue(&input, &calibration, id, path, depth);
        }
        Ok(strays)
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

    /// `saved` has the hashes of the findings on disk.
    fn try_seed(
        &mut self,
        input: &[u8],
        name: &OsStr,
        saved: &HashSet<u64>,
        state: &mut DryRun,
    ) -> Result<()> {
        if !state.is_first_sight(input) || saved.contains(&hash(input)) && state.is_resuming {
            return Ok(());
        }
        let origin = Origin::Seed { name };
        let run = self.execute(input, self.time_limit)?;
        let explain = state.explanations.len() < EXPLAINED;
        let sent = self.search.mutators.as_sent(input);
        let is_saved = saved.contains(&hash(&sent));
        let native = match run.outcome {
            _ if run.is_declined => {
                let why = || format!("{} is turned down by afl_custom_post_process", text::path(name));
                state.explanations.extend(explain.then(why));
                None
            }
            _ if self.suits_queue(&run) => {
                // Trimming changes the queue's copy of a seed, so only coverage shows that it is there.
                let hits = self.runner.hits();
                if !state.is_resuming || hits.is_empty() || self.virgin.is_new(hits) {
                    state.seed_times.push(self.admit(input, run, origin, 1)?);
                }
                return Ok(());
            }
            _ if self.settings.explore_crashes => None,
            Outcome::Crashed(signal) if !is_saved => Some(self.check_crash(input, signal, origin, true)?),
            Outcome::TimedOut if !is_saved && self.is_unknown_hang() => Some(self.check_hang(input, origin)?),
            _ if state.failures == 0 => Some(self.runner.run_natively(&sent, self.native_limit())?),
            _ => None,
        };
        state.failures += 1;
        if let Some(native) = native.filter(|_| explain) {
            state.explanations.push(self.explain(name, run.outcome, &native));
        }
        Ok(())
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

    fn conclude(&mut self, state: &DryRun) -> Result<()> {
        let entries = self.corpus.entries().len();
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
        self.time_limit = self.settings.time_limit.settle(&state.seed_times);
        // Whatever the seeds cost says nothing about their mutants.
        (self.ledger, self.rations) = Default::default();
        info!(
            "{} with {entries} in the corpus, {} edges and a time limit of {} ms",
            if state.is_resuming { "resuming" } else { "starting" },
            self.virgin.edges(),
            self.time_limit.as_millis(),
        );
        self.publish()
    }
}

fn hash(input: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(input)
}
