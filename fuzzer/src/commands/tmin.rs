//! `ptfuzz tmin`: the shortest and plainest input that does what a given one does.

use std::cell::{Cell, RefCell};
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use forksrv::{Bug, Executor, Hit, MAX_INPUT_LEN, Outcome, Tracer};
use tracing::{info, warn};

use super::tool;
use crate::coverage::VirginMap;
use crate::minimise::{Guess, minimise_with_proof};
use crate::options::TargetOptions;
use crate::progress::Progress;
use crate::triage::{Examiner, NATIVE_MARGIN};
use crate::{heap_checker, inputs, signals, text};

const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(1);
/// Without `-t`, a candidate gets this many times the input's time, but at least the floor.
const SHORT_LIMIT_FACTOR: u32 = 20;
const SHORT_LIMIT_FLOOR: Duration = Duration::from_millis(50);
/// Runs of the input after the first, to find its time and the edges that vary.
const REPEATS: usize = 3;

#[derive(clap::Args)]
#[command(mut_args(tool::optional_target))]
#[command(after_help = "Exit status: 0, or 1 for an error or Ctrl-C, which still writes the best so far.")]
pub struct Args {
    /// The input
    #[arg(short = 'i', value_name = "FILE")]
    input: PathBuf,
    /// Where the result goes
    #[arg(short = 'o', value_name = "FILE")]
    output: PathBuf,
    /// Time limit for each run, or none [default: 1000, and less for the candidates of a quick input]
    #[arg(short = 't', value_name = "MS", value_parser = tool::parse_time_limit)]
    time_limit: Option<Duration>,
    /// Keep the edges of an input that does not crash, but not their hit counts
    #[arg(short = 'e')]
    edges_only: bool,
    /// Keep only the exit status, if that is not 0
    #[arg(short = 'x')]
    by_status: bool,
    /// Keep a hang
    #[arg(short = 'H', conflicts_with_all = ["edges_only", "by_status"])]
    hang: bool,
    /// Keep the coverage of a crash as well as its bug
    #[arg(long, env = "AFL_TMIN_EXACT", value_parser = clap::builder::FalseyValueParser::new())]
    exact: bool,
    #[command(flatten)]
    target: TargetOptions,
}

/// What a candidate has to do.
struct Goal {
    outcome: Outcome,
    coverage: Option<u64>,
    bug: Option<Bug>,
}

struct Bench {
    executor: Executor,
    /// Knows the edges that vary.
    seen: VirginMap,
    edges_only: bool,
}

impl Bench {
    fn sorted_hits(&self) -> Vec<Hit> {
        let mut hits = self.executor.hits().to_vec();
        hits.sort_unstable();
        hits
    }

    /// A hash of the last run's stable coverage.
    fn signature(&self, edges_only: bool) -> u64 {
        let hits = self.executor.hits();
        if edges_only {
            self.seen.signature(&Vec::from_iter(hits.iter().map(|&hit| Hit { count: 1, ..hit })))
        } else {
            self.seen.signature(hits)
        }
    }

    /// Repeats the last run, and returns the least time that it takes.
    fn calibrate(&mut self, input: &[u8], limit: Duration) -> Result<Duration> {
        let (first, mut least) = (self.sorted_hits(), limit);
        self.seen.merge(&first);
        for _ in 0..REPEATS {
            let started = Instant::now();
            self.executor.run(input, limit)?;
            least = least.min(started.elapsed());
            self.seen.mask_differences(&first, &self.sorted_hits());
        }
        Ok(least)
    }

    fn guess(&mut self, candidate: &[u8], goal: &Goal, limit: Duration) -> Result<Guess> {
        let outcome = self.executor.run(candidate, limit)?;
        let is_alike = outcome == goal.outcome
            && goal.coverage.is_none_or(|wanted| wanted == self.signature(self.edges_only));
        Ok(if is_alike { Guess::Maybe { signature: self.signature(true) } } else { Guess::Different })
    }
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let name = text::path(&args.input);
    ensure!(!args.input.is_dir(), "{name} is a folder; give -i one file, or use ptfuzz cmin");
    ensure!(args.input.exists(), "cannot read {name}; give -i the file to shrink");
    let shown_output = text::path(&args.output);
    let sample = args.input.clone();
    let mut config = tool::config_for(args.target, &sample, &mut [&mut args.input, &mut args.output])?;
    config.target.extension = config.target.extension.or(inputs::common_extension(&[sample]));
    let form = inputs::Form::of(&config.target);
    let input = inputs::read(&args.input, MAX_INPUT_LEN, form)?;
    ensure!(!input.is_empty(), "{name} is empty, so there is nothing to shrink");
    let cannot_write = || format!("cannot write {shown_output}; choose another -o");
    let folder = args.output.parent().filter(|folder| *folder != Path::new(""));
    ensure!(!args.output.is_dir() && folder.is_none_or(Path::is_dir), cannot_write());

    // As with `afl-tmin`, the result may take the place of the input.
    tool::refuse_to_overwrite(&args.output, [].iter(), &config.target)?;
    let executor = Executor::start(&config)?;
    let mut bench = Bench { executor, seen: VirginMap::default(), edges_only: args.edges_only };
    let mut limit = args.time_limit.unwrap_or(DEFAULT_TIME_LIMIT);
    let (mut examiner, native_runs) = (Examiner::new(&config, limit + NATIVE_MARGIN)?, Cell::new(0));
    let mut outcome = bench.executor.run(&input, limit)?;
    bench.executor.make_way();
    if matches!(outcome, Outcome::Exited(_))
        && !(args.hang || args.by_status || args.edges_only)
        && let Some(end) = examiner.heap_error(&input)?.and_then(|run| run.needs_guard)
    {
        // From here on it is a crash like any other.
        bench.executor = Executor::start(&heap_checker::guarded(&config, end))?;
        (examiner.native, outcome) = (examiner.native.guarded(end)?, bench.executor.run(&input, limit)?);
    }
    let bug_of = |bench: &mut Bench, input: &[u8]| -> Result<Option<Bug>> {
        bench.executor.make_way();
        native_runs.set(native_runs.get() + 1);
        Ok(examiner.native.confirm(input, examiner.limit)?.run.bug())
    };

    if outcome != Outcome::TimedOut {
        let time = bench.calibrate(&input, limit)?;
        limit = args.time_limit.unwrap_or(limit.min(SHORT_LIMIT_FLOOR.max(time * SHORT_LIMIT_FACTOR)));
    }
    let mut goal = Goal { outcome, coverage: None, bug: None };
    let coverage = Some(bench.signature(args.edges_only));
    match outcome {
        Outcome::TimedOut if args.hang => info!("keeping the hang, at {} ms a run", limit.as_millis()),
        _ if args.hang => bail!("{name} does not time out after {} ms; leave out -H", limit.as_millis()),
        Outcome::TimedOut => bail!("{name} times out; raise -t, or pass -H to shrink it as a hang"),
        Outcome::Crashed(signal) => {
            (goal.bug, goal.coverage) = (bug_of(&mut bench, &input)?, coverage.filter(|_| args.exact));
            match &goal.bug {
                Some(bug) => info!("keeping the bug: {bug}"),
                None => warn!("{name} crashes only under the fuzzer; keeping {}", text::signal(signal)),
            }
        }
        Outcome::Exited(status @ 1..) if args.by_status => info!("keeping exit status {status}"),
        Outcome::Exited(_) | Outcome::Killed(_) => {
            let has_coverage = config.tracer != Some(Tracer::None);
            ensure!(has_coverage, "{name} does not crash, so tmin needs coverage; leave out --tracer none");
            info!("{name} does not crash; keeping its {} edges", bench.seen.edges());
            goal.coverage = coverage;
        }
    }

    let interrupted = signals::catch_stop()?;
    let (result, runs) = shrink(&input, &mut bench, &goal, limit, &interrupted, |bench, candidate| {
        Ok(goal.bug.is_none() || bug_of(bench, candidate)? == goal.bug)
    })?;
    fs::write(&args.output, form.on_disk(&result)).with_context(cannot_write)?;
    let was_interrupted = interrupted.load(Ordering::Relaxed);
    writeln!(
        io::stdout(),
        "{} bytes down to {} in {shown_output}, after {runs} runs and {} native ones{}",
        input.len(),
        result.len(),
        native_runs.get(),
        if was_interrupted { "; interrupted, so this is the best so far" } else { "" },
    )?;
    Ok(ExitCode::from(u8::from(was_interrupted)))
}

/// The result, and the number of runs on the executor.
fn shrink(
    input: &[u8],
    bench: &mut Bench,
    goal: &Goal,
    limit: Duration,
    interrupted: &AtomicBool,
    mut prove: impl FnMut(&mut Bench, &[u8]) -> Result<bool>,
) -> Result<(Vec<u8>, usize)> {
    let (progress, mut runs) = (Progress::open_ended("runs:"), 0);
    let bench = RefCell::new(bench);
    let guess = |candidate: &[u8]| {
        if interrupted.load(Ordering::Relaxed) {
            return Ok(Guess::Stop);
        }
        runs += 1;
        progress.advance(1);
        let guess = bench.borrow_mut().guess(candidate, goal, limit)?;
        if matches!(guess, Guess::Maybe { .. }) {
            progress.note(format!("{} of {} bytes left", candidate.len(), input.len()));
        }
        Ok(guess)
    };
    let result = minimise_with_proof(input, guess, |candidate| prove(&mut bench.borrow_mut(), candidate))?;
    Ok((result, runs))
}
