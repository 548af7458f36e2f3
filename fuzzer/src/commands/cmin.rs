//! `ptfuzz cmin`: the fewest files of a corpus that have all of its coverage.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::FalseyValueParser;
use forksrv::{Executor, MAX_INPUT_LEN, Outcome, Tracer};
use tracing::warn;

use super::tool;
use crate::coverage::{self, VirginMap};
use crate::minimise::cover::{self, Member};
use crate::options::TargetOptions;
use crate::progress::Progress;
use crate::{inputs, text};

const BUCKETS_PER_EDGE: u32 = 8;

#[derive(clap::Args)]
#[command(mut_args(tool::optional_target))]
pub struct Args {
    /// The corpus, searched recursively; of a campaign's output folder, the queues
    #[arg(short = 'i', value_name = "DIR")]
    corpus: PathBuf,
    /// A new or empty folder for the files that are kept
    #[arg(short = 'o', value_name = "DIR")]
    output: PathBuf,
    /// Time limit for each run, or none
    #[arg(short = 't', value_name = "MS", default_value = "5000", value_parser = tool::parse_time_limit)]
    time_limit: Duration,
    /// Keep every edge, but not every hit count
    #[arg(short = 'e')]
    edges_only: bool,
    /// Use only the files that crash
    #[arg(short = 'C', env = "AFL_CMIN_CRASHES_ONLY", value_parser = FalseyValueParser::new())]
    only_crashes: bool,
    /// Also use the files that crash or time out
    #[arg(short = 'A', env = "AFL_CMIN_ALLOW_ANY", value_parser = FalseyValueParser::new())]
    #[arg(conflicts_with = "only_crashes")]
    allow_all: bool,
    #[command(flatten)]
    target: TargetOptions,
}

/// What running the corpus has shown.
#[derive(Default)]
struct Survey<'a> {
    /// Of the files with the same coverage, only the smallest is here.
    members: Vec<Member>,
    paths: Vec<&'a Path>,
    by_signature: HashMap<u64, usize>,
    seen: VirginMap,
    /// Files whose PT trace lacks a part, and so may have any edge.
    untraced: Vec<&'a Path>,
    empty: usize,
    crashed: usize,
    timed_out: usize,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args { corpus, mut output, time_limit, edges_only, only_crashes, allow_all, .. } = args;
    let is_free = fs::read_dir(&output).map_or(!output.exists(), |mut entries| entries.next().is_none());
    ensure!(is_free, "{} is not empty; give -o a new or empty folder", text::path(&output));
    let mut files = list(&corpus, &output, only_crashes)?;
    let sample = files[0].clone();
    let mut config =
        tool::config_for(args.target, &sample, &mut Vec::from_iter(files.iter_mut().chain([&mut output])))?;
    ensure!(config.tracer != Some(Tracer::None), "cmin needs coverage; leave out --tracer none");
    config.target.extension = config.target.extension.or(inputs::common_extension(&files));
    let mut executor = Executor::start(&config)?;
    let cannot_write = |path: &Path| format!("cannot write {}; choose another -o", text::path(path));
    fs::create_dir_all(&output).with_context(|| cannot_write(&output))?;

    let mut survey = Survey::default();
    let progress = Progress::new("running", files.len());
    for path in &files {
        progress.advance(1);
        let Ok(input) = inputs::read(path, MAX_INPUT_LEN, inputs::Form::of(&config.target))
            .inspect_err(|error| warn!("{error:#}"))
        else {
            continue;
        };
        if input.is_empty() {
            survey.empty += 1;
            continue;
        }
        let outcome = executor.run(&input, time_limit)?;
        let (crashed, timed_out) = (matches!(outcome, Outcome::Crashed(_)), outcome == Outcome::TimedOut);
        survey.crashed += usize::from(crashed);
        survey.timed_out += usize::from(timed_out);
        if allow_all || !timed_out && crashed == only_crashes {
            survey.add(path, input.len(), &executor, edges_only);
        }
    }
    drop(progress);

    keep_extreme_buckets(&mut survey.members);
    let chosen = cover::choose(&survey.members).into_iter().map(|index| survey.paths[index]);
    let kept: Vec<&Path> = chosen.chain(survey.untraced.iter().copied()).collect();
    let Survey { empty, crashed, timed_out, .. } = survey;
    let census = format!("{crashed} crashed, {timed_out} timed out, {empty} empty");
    ensure!(
        !kept.is_empty(),
        "none of the {} files is of use ({census}); {}",
        files.len(),
        if only_crashes { "-C takes only those that crash" } else { "check the target's arguments and -t" }
    );
    let mut bytes = 0;
    for path in &kept {
        let copy = free_name(&output, path);
        bytes += fs::copy(path, &copy).with_context(|| cannot_write(&copy))?;
    }
    writeln!(
        io::stdout(),
        "kept {} of {} files ({census}) in {}: {bytes} bytes, all {} edges",
        kept.len(),
        files.len(),
        text::path(&output),
        survey.seen.edges(),
    )?;
    Ok(ExitCode::SUCCESS)
}

/// The files of `corpus`. In an output folder, ours or AFL's, most files are no inputs.
fn list(corpus: &Path, output: &Path, only_crashes: bool) -> Result<Vec<PathBuf>> {
    let mut files = inputs::list(corpus, output)?;
    let instances: HashSet<PathBuf> = files
        .iter()
        .filter(|file| file.ends_with("fuzzer_setup"))
        .filter_map(|file| Some(file.parent()?.into()))
        .collect();
    let shelf = if only_crashes { "crashes" } else { "queue" };
    files.retain(|file| {
        let instance = file.ancestors().find(|folder| instances.contains(*folder));
        !file.ends_with("README.txt")
            && instance.is_none_or(|instance| file.starts_with(instance.join(shelf)))
    });
    ensure!(!files.is_empty(), "{} holds no inputs; give -i a folder of them", text::path(corpus));
    Ok(files)
}

impl<'a> Survey<'a> {
    /// Takes in the file of the executor's last run.
    fn add(&mut self, path: &'a Path, len: usize, executor: &Executor, edges_only: bool) {
        if !executor.trace_is_whole() {
            return self.untraced.push(path);
        }
        let hits = executor.hits();
        match self.by_signature.entry(self.seen.signature(hits)) {
            Entry::Occupied(twin) => {
                let index = *twin.get();
                if len < self.members[index].len {
                    (self.members[index].len, self.paths[index]) = (len, path);
                }
            }
            Entry::Vacant(place) => {
                place.insert(self.members.len());
                self.seen.merge(hits);
                let bucket = |count| if edges_only { 0 } else { u32::from(coverage::bucket(count) - 1) };
                let features = hits.iter().map(|hit| hit.slot * BUCKETS_PER_EDGE + bucket(hit.count));
                self.members.push(Member { len, features: features.collect() });
                self.paths.push(path);
            }
        }
    }
}

/// Leaves of each edge only the lowest and the highest bucket that any member has. A compiled loop has several edges
/// whose counts differ by one, so every bucket of each would cost many files that add no behaviour.
fn keep_extreme_buckets(members: &mut [Member]) {
    let mut extremes = Vec::new();
    for &feature in members.iter().flat_map(|member| &member.features) {
        let [lowest, highest] = coverage::cell(&mut extremes, feature / BUCKETS_PER_EDGE, [u32::MAX, 0]);
        (*lowest, *highest) = (feature.min(*lowest), feature.max(*highest));
    }
    for member in members {
        let is_extreme = |feature: &u32| extremes[(feature / BUCKETS_PER_EDGE) as usize].contains(feature);
        member.features = member.features.iter().copied().filter(is_extreme).collect();
    }
}

/// The name of `file` in `folder`, with a number in front if a file from another subfolder has taken it.
fn free_name(folder: &Path, file: &Path) -> PathBuf {
    let name = file.file_name().unwrap_or_default();
    let mut path = folder.join(name);
    for number in 2.. {
        if !path.exists() {
            break;
        }
        path = folder.join([number.to_string().as_ref(), name].join("-".as_ref()));
    }
    path
}
