//! Measures the PT path on a campaign's queue with emulated traces, so that it needs no PT.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use forksrv::pt::{Setup, perf_cost_per_run};
use forksrv::{Config, Executor, Outcome, Target, Tracer};
use nix::unistd::Pid;

const TIME_LIMIT: Duration = Duration::from_secs(5);
/// Passes over the corpus: the first ones warm up, and each input's median of the others counts.
const WARM_UP: usize = 2;
const ROUNDS: usize = 7;

#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    job: Job,
}

#[derive(Subcommand)]
enum Job {
    /// Print, as JSON, the mean microseconds of each part of a run under PT
    Estimate(Subject),
    /// Write different traces and their code, for the decoder's benchmark
    Export {
        /// The folder to create
        #[arg(short)]
        output: PathBuf,
        /// At most so many traces
        #[arg(long, default_value_t = 1000)]
        traces: usize,
        #[command(flatten)]
        subject: Subject,
    },
}

#[derive(clap::Args)]
struct Subject {
    /// A folder of inputs
    #[arg(short)]
    inputs: PathBuf,
    /// The target and its arguments
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

impl Subject {
    fn corpus(&self) -> Result<Vec<Vec<u8>>> {
        let entries = fs::read_dir(&self.inputs).with_context(|| format!("cannot list {:?}", self.inputs))?;
        let mut paths: Vec<_> =
            entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()).collect();
        ensure!(!paths.is_empty(), "{:?} holds no files", self.inputs);
        paths.sort();
        paths.iter().map(|path| Ok(fs::read(path)?)).collect()
    }

    fn start(&self, tracer: Tracer) -> Result<Executor> {
        let target = Target {
            program: self.command[0].clone(),
            args: self.command[1..].to_vec(),
            ..Target::default()
        };
        let pt = Setup { plain_emulation: true, ..Setup::default() };
        Ok(Executor::start(&Config { target, tracer: Some(tracer), pt, ..Config::default() })?)
    }
}

fn run_whole(executor: &mut Executor, input: &[u8]) -> Result<()> {
    ensure!(
        executor.run(input, TIME_LIMIT)? != Outcome::TimedOut,
        "an input timed out; take it out of the folder"
    );
    executor.trace_stats().flaw.map_or(Ok(()), |flaw| Err(flaw.into()))
}

/// The mean over the inputs of each one's median time, in microseconds. Whole passes are repeated, so that no
/// input follows itself and finds the CPU's predictors trained.
fn mean_time(corpus: &[Vec<u8>], mut time: impl FnMut(&[u8]) -> Result<Duration>) -> Result<f64> {
    let mut samples = vec![Vec::new(); corpus.len()];
    for _ in 0..WARM_UP + ROUNDS {
        for (input, samples) in corpus.iter().zip(&mut samples) {
            samples.push(time(input)?);
        }
    }
    let medians = samples.iter_mut().map(|samples| *samples[WARM_UP..].select_nth_unstable(ROUNDS / 2).1);
    Ok(medians.sum::<Duration>().as_secs_f64() * 1e6 / corpus.len() as f64)
}

fn estimate(subject: &Subject) -> Result<()> {
    let corpus = subject.corpus()?;
    let mut original = subject.start(Tracer::None)?;
    let run = mean_time(&corpus, |input| {
        let started = Instant::now();
        run_whole(&mut original, input).map(|()| started.elapsed())
    })?;
    drop(original);

    let mut emulated = subject.start(Tracer::PtEmulated)?;
    let mut bytes = 0;
    let decoding = mean_time(&corpus, |input| {
        run_whole(&mut emulated, input)?;
        bytes += emulated.last_trace().map_or(0, <[u8]>::len);
        Ok(emulated.trace_stats().decoding_time)
    })?;

    // It waits for its stdin to close, as a worker waits for its input.
    let mut waiting = Command::new("cat").stdin(Stdio::piped()).spawn().context("cannot start cat")?;
    let perf = perf_cost_per_run(Pid::from_raw(waiting.id() as i32), nix::sched::sched_getcpu()?);
    waiting.wait()?;

    let figures = serde_json::json!({
        "inputs": corpus.len(),
        "trace_bytes": bytes / (corpus.len() * (WARM_UP + ROUNDS)),
        "run_us": run,
        "perf_us": perf?.as_secs_f64() * 1e6,
        "decoding_us": decoding,
    });
    println!("{figures}");
    Ok(())
}

fn export(subject: &Subject, folder: &Path, most: usize) -> Result<()> {
    let corpus = subject.corpus()?;
    let mut executor = subject.start(Tracer::PtEmulated)?;
    // A library that only some inputs load changes the filters, which must hold for all traces.
    corpus.iter().try_for_each(|input| run_whole(&mut executor, input))?;
    fs::create_dir(folder).with_context(|| format!("cannot create {folder:?}; give -o a new folder"))?;
    let mut seen = HashSet::new();
    for input in &corpus {
        run_whole(&mut executor, input)?;
        let trace = executor.last_trace().context("emulated PT has traces")?;
        if seen.len() < most && seen.insert(trace.to_vec()) {
            fs::write(folder.join(format!("{:06}.pt", seen.len())), trace)?;
        }
    }
    executor.traced_code().context("emulated PT has code")?.save(folder)?;
    println!("{} different traces, {} bytes", seen.len(), seen.iter().map(Vec::len).sum::<usize>());
    Ok(())
}

fn main() -> Result<()> {
    match Cli::parse().job {
        Job::Estimate(subject) => estimate(&subject),
        Job::Export { output, traces, subject } => export(&subject, &output, traces),
    }
}
