//! From findings to bugs: runs each input natively, groups them, and minimises and describes one of each group.
//!
//! A [`Triage`] takes any files with the settings of their target, wherever they came from.

mod description;
mod examiner;
mod memo;
mod shrink;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
pub use description::{Describer, Description, describe_kind, describe_place};
pub use examiner::{Examiner, NATIVE_MARGIN, REPLAYS};
use forksrv::{Bug, Config, MAX_INPUT_LEN, NativeRun, Outcome};
use memo::{Memo, digest};
use serde::Serialize;
use shrink::Shrinker;
use tracing::warn;

use crate::inputs::Form;
use crate::progress::Progress;
use crate::text::{self, counted};
use crate::{files, inputs};

/// So many of a group's inputs are tried before it counts as gone.
const CANDIDATES: usize = 5;
const ID_LEN: usize = 8;
/// The text names so many of the inputs that have no bug, and of those that time out.
const LISTED: usize = 5;

/// The findings of one target.
pub struct Job {
    /// Its relative paths start at the current directory.
    pub config: Config,
    /// For one run under the executor.
    pub time_limit: Duration,
    pub files: Vec<PathBuf>,
    /// An existing folder for the minimised inputs, and for what the next triage need not work out again.
    pub folder: PathBuf,
}

#[derive(Default, Serialize)]
pub struct Triage {
    bugs: Vec<Entry>,
    /// Inputs that show no bug now.
    not_reproduced: Vec<String>,
    /// Inputs that reached the time limit, so that nothing is known of them.
    timed_out: Vec<String>,
}

#[derive(Serialize)]
struct Entry {
    /// The same in every triage of the same build.
    id: String,
    #[serde(flatten)]
    description: Description,
    /// Whether it ever fails to crash under the machine's own conditions.
    flaky: bool,
    minimised: String,
    minimised_size: usize,
    /// The smallest comes first.
    inputs: Vec<String>,
}

/// A file, and what is needed of its content.
struct Finding<'a> {
    path: &'a Path,
    len: usize,
    digest: String,
}

impl Job {
    fn form(&self) -> Form {
        Form::of(&self.config.target)
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        inputs::read(path, MAX_INPUT_LEN, self.form())
    }
}

fn id_of(bug: &Bug) -> String {
    digest(bug.0.as_bytes())[..ID_LEN].into()
}

impl Triage {
    /// Adds the job's inputs to the bugs that are known, and describes the others.
    pub fn add(&mut self, job: &Job, interrupted: &AtomicBool) -> Result<()> {
        let examiner = Examiner::new(&job.config, job.time_limit + NATIVE_MARGIN)?;
        let findings = job.files.iter().filter_map(|path| {
            let input = job.read(path).inspect_err(|error| warn!("{error:#}")).ok()?;
            Some(Finding { path, len: input.len(), digest: digest(&input) })
        });
        let mut findings: Vec<_> = findings.collect();
        findings.sort_by_key(|finding| finding.len);

        let mut memo = Memo::load(&job.folder, &job.config.target)?;
        let examined = examine_unknown(job, &findings, &examiner, &mut memo, interrupted);
        memo.save(&job.folder).with_context(|| format!("cannot write to {}", text::path(&job.folder)))?;
        examined?;
        let mut groups: BTreeMap<Bug, Vec<&Path>> = BTreeMap::new();
        for finding in &findings {
            match memo.bug_of(&finding.digest) {
                Some(Some(bug)) => groups.entry(bug).or_default().push(finding.path),
                Some(None) => self.not_reproduced.push(text::path(finding.path)),
                None => self.timed_out.push(text::path(finding.path)),
            }
        }
        // On a thread of its own, so that the next job still has every core.
        thread::scope(|scope| scope.spawn(|| self.describe(job, groups, &examiner, interrupted)).join())
            .unwrap_or_else(|payload| std::panic::resume_unwind(payload))
    }

    fn describe(
        &mut self,
        job: &Job,
        groups: BTreeMap<Bug, Vec<&Path>>,
        examiner: &Examiner,
        interrupted: &AtomicBool,
    ) -> Result<()> {
        let progress = Progress::new("minimising", groups.len());
        let mut describer = Describer::new(&job.config.target)?;
        let mut shrinker = Shrinker::new(&job.config, examiner, interrupted);
        for (bug, files) in groups {
            check(interrupted)?;
            progress.advance(1);
            let names = files.iter().map(text::path);
            if let Some(entry) = self.entry_of(&bug) {
                entry.inputs.extend(names);
                continue;
            }
            let extension = job.config.target.extension.as_deref().unwrap_or_default();
            let minimised = job.folder.join(id_of(&bug)).with_added_extension(extension);
            let candidates =
                minimised.exists().then_some(&*minimised).into_iter().chain(files.iter().copied());
            let Some((source, mut input, mut run)) = first_with(job, &bug, candidates, examiner)? else {
                self.not_reproduced.extend(names);
                continue;
            };
            if source != minimised {
                input = shrinker.shrink(&input, &run)?;
                check(interrupted)?;
                files::replace(&minimised, &job.form().on_disk(&input))
                    .with_context(|| format!("cannot write {}", text::path(&minimised)))?;
                run = Some(examiner.examine(&input)?).filter(|it| it.bug() == run.bug()).unwrap_or(run);
            }
            let run = examiner.deepen(&input, run)?;
            let bug = run.bug().unwrap_or(bug);
            if let Some(entry) = self.entry_of(&bug) {
                entry.inputs.extend(names);
                continue;
            }
            self.bugs.push(Entry {
                id: id_of(&bug),
                description: describer.describe(&run, &minimised),
                flaky: run.needs_guard.is_none() && examiner.replay(&input)?.len() < REPLAYS,
                minimised: text::path(&minimised),
                minimised_size: input.len(),
                inputs: names.collect(),
            });
        }
        Ok(())
    }

    fn entry_of(&mut self, bug: &Bug) -> Option<&mut Entry> {
        let id = id_of(bug);
        self.bugs.iter_mut().find(|entry| entry.id == id)
    }
}

fn check(interrupted: &AtomicBool) -> Result<()> {
    ensure!(!interrupted.load(Ordering::Relaxed), "interrupted; the same command carries on from here");
    Ok(())
}

/// The first of `files` that shows `bug` now, with its content and its run.
fn first_with<'p>(
    job: &Job,
    bug: &Bug,
    files: impl Iterator<Item = &'p Path>,
    examiner: &Examiner,
) -> Result<Option<(&'p Path, Vec<u8>, NativeRun)>> {
    for path in files.take(CANDIDATES) {
        let input = job.read(path)?;
        let run = examiner.examine_finding(&input)?;
        if run.bug().as_ref() == Some(bug) {
            return Ok(Some((path, input, run)));
        }
    }
    Ok(None)
}

/// Runs what `memo` lacks, on every core. What was learnt stays in it after an error too.
fn examine_unknown(
    job: &Job,
    findings: &[Finding],
    examiner: &Examiner,
    memo: &mut Memo,
    interrupted: &AtomicBool,
) -> Result<()> {
    let unknown = findings.iter().filter(|finding| memo.bug_of(&finding.digest).is_none());
    let distinct: HashMap<_, _> = unknown.map(|finding| (&finding.digest, finding)).collect();
    let work = Vec::from_iter(distinct.into_values());
    let (progress, next) = (Progress::new("running", work.len()), AtomicUsize::new(0));
    let memo = std::sync::Mutex::new(memo);
    let worker = || {
        while let Some(finding) = work.get(next.fetch_add(1, Ordering::Relaxed)) {
            check(interrupted)?;
            let run = examiner.examine_finding(&job.read(finding.path)?)?;
            // Ctrl-C can reach a target, and a busy machine can cut one off.
            check(interrupted)?;
            if run.outcome != Outcome::TimedOut {
                memo.lock().unwrap().note(finding.digest.clone(), run.bug());
            }
            progress.advance(1);
        }
        Ok(())
    };
    // Outside namespaces, two daemons would want the same port.
    let cores = thread::available_parallelism().ok().filter(|_| examiner.native.can_run_side_by_side());
    thread::scope(|scope| {
        let workers: Vec<_> =
            (0..cores.map_or(1, usize::from).min(work.len())).map(|_| scope.spawn(worker)).collect();
        workers
            .into_iter()
            .try_for_each(|it| it.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload)))
    })
}

impl fmt::Display for Triage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        for (number, entry) in (1..).zip(&self.bugs) {
            let flaky = if entry.flaky { ", flaky" } else { "" };
            writeln!(formatter, "== bug {number} ({}{flaky})", entry.id)?;
            write!(formatter, "{}", entry.description)?;
            writeln!(
                formatter,
                "minimised: {} ({})",
                entry.minimised,
                counted(entry.minimised_size, "byte", "bytes")
            )?;
            writeln!(formatter, "inputs: {}, such as {}\n", entry.inputs.len(), entry.inputs[0])?;
        }
        for (names, verdict) in
            [(&self.not_reproduced, "with no bug now"), (&self.timed_out, "timed out; raise -t")]
        {
            if !names.is_empty() {
                writeln!(formatter, "{} {verdict}:", counted(names.len(), "input", "inputs"))?;
                names.iter().take(LISTED).try_for_each(|name| writeln!(formatter, "  {name}"))?;
            }
        }
        let inputs = self.bugs.iter().map(|entry| entry.inputs.len()).sum();
        writeln!(
            formatter,
            "{} in {}",
            counted(self.bugs.len(), "bug", "bugs"),
            counted(inputs, "input", "inputs")
        )?;
        (1..)
            .zip(&self.bugs)
            .try_for_each(|(number, it)| writeln!(formatter, "  {number}. {}", it.description.headline()))
    }
}
