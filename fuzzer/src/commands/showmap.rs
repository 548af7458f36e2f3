//! `ptfuzz showmap`: the coverage of given inputs, in the format of `afl-showmap`.

use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use collafl_tables::{Location, SlotMap};
use forksrv::{Executor, Hit, MAX_INPUT_LEN, Outcome, Output, Target};

use super::tool;
use crate::inputs::Form;
use crate::options::{TargetOptions, reset_name, tracer_name};
use crate::progress::Progress;
use crate::{coverage, inputs, text};

/// How many small inputs are read before they are run.
const READ_AHEAD: usize = 128;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 if the target ended normally, whatever its own status; \
    1 for a timeout or an error; 2 for a crash.")]
pub struct Args {
    /// A file or a folder of inputs [default: a file named in the target's arguments, else stdin]
    #[arg(short = 'i', value_name = "DIR")]
    inputs: Option<PathBuf>,
    /// Where the map goes, - for stdout; with -i DIR and no -C, a folder for one map per input
    #[arg(short = 'o', value_name = "PATH")]
    output: PathBuf,
    /// Write one map for all inputs, with each edge's highest count
    #[arg(short = 'C')]
    combine: bool,
    #[command(flatten)]
    format: Format,
    /// Hide the target's output and exit status
    #[arg(short = 'q')]
    quiet: bool,
    /// Time limit for each run, or none
    #[arg(short = 't', value_name = "MS", default_value = "5000", value_parser = tool::parse_time_limit)]
    time_limit: Duration,
    #[command(flatten)]
    target: TargetOptions,
}

#[derive(clap::Args)]
struct Format {
    /// Print MODULE+FROM MODULE+TO COUNT in place of SLOT:BUCKET
    #[arg(long)]
    edges: bool,
    /// Print raw hit counts in place of bucket numbers
    #[arg(short = 'r', short_alias = 's')]
    raw: bool,
    /// Print 1 for every count
    #[arg(short = 'e', conflicts_with = "raw")]
    no_counts: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut config = args.target.into_config();
    config.output = if args.quiet { Output::Discard } else { Output::Capture };
    let form = Form::of(&config.target);
    // `None` stands for stdin.
    let files: Vec<Option<PathBuf>> = match &args.inputs {
        Some(root) => {
            let files = inputs::list(root, &args.output)?;
            ensure!(!files.is_empty(), "{} holds no files; give -i a folder of inputs", text::path(root));
            config.target.extension = inputs::common_extension(&files);
            files.into_iter().map(Some).collect()
        }
        None if form == Form::Conversation => vec![None],
        None => vec![claim_named_input(&mut config.target)],
    };
    tool::refuse_to_overwrite(
        &args.output,
        args.inputs.iter().chain(files.iter().flatten()),
        &config.target,
    )?;
    let is_stream = args.output == Path::new("-")
        || args.output.metadata().is_ok_and(|output| !output.is_dir() && !output.is_file());
    let mirrored_root = args.inputs.as_deref().filter(|root| root.is_dir() && !args.combine && !is_stream);
    let cannot_write = |path: &Path| format!("cannot write {}; choose another -o", text::path(path));

    let mut executor = Executor::start(&config)?;
    let mut sink: Box<dyn Write> = match mirrored_root {
        Some(_) => Box::new(io::sink()),
        None if args.output == Path::new("-") => Box::new(io::stdout()),
        None => Box::new(File::create(&args.output).with_context(|| cannot_write(&args.output))?),
    };
    // By slot, the highest count so far.
    let mut union = Vec::new();
    let mut totals = Totals::default();
    // A union of buckets needs to see only the runs that add to it.
    let batches = args.combine && args.quiet && !args.format.raw && !args.format.edges;
    let is_small = |input: &Vec<u8>| input.len() < 1 << 16;
    let (mut unread, mut waiting, mut done) = (files.iter(), Vec::new(), 0);
    // Anything else that is printed would run into the bar.
    let progress =
        (args.quiet && files.len() > 1 && !is_stream).then(|| Progress::new("running", files.len()));
    while done < files.len() {
        while (waiting.is_empty()
            || batches && waiting.len() < READ_AHEAD && waiting.last().is_some_and(is_small))
            && let Some(file) = unread.next()
        {
            waiting.push(
                file.as_ref()
                    .map_or_else(|| read_stdin(form), |path| inputs::read(path, MAX_INPUT_LEN, form))?,
            );
        }
        let started = Instant::now();
        let (runs, outcome) = executor.run_batch(&waiting, args.time_limit)?;
        totals.add(runs, outcome, started.elapsed());
        waiting.drain(..runs);
        done += runs;
        progress.iter().for_each(|progress| progress.advance(runs));
        let file = &files[done - 1];
        if !args.quiet {
            report(&executor, file.as_deref().filter(|_| args.inputs.is_some()), outcome)?;
        }

        if args.combine {
            for hit in executor.hits() {
                let highest = coverage::cell(&mut union, hit.slot, 0);
                *highest = hit.count.max(*highest);
            }
        } else if let (Some(root), Some(file)) = (mirrored_root, file) {
            let path = args.output.join(file.strip_prefix(root)?);
            fs::create_dir_all(path.parent().unwrap_or(&args.output))
                .and_then(|()| args.format.write(File::create(&path)?, executor.hits(), executor.slots()))
                .with_context(|| cannot_write(&path))?;
        } else {
            let written = args.format.write(&mut sink, executor.hits(), executor.slots());
            written.with_context(|| cannot_write(&args.output))?;
        }
    }
    drop(progress);
    if args.combine {
        let hits: Vec<Hit> =
            (0..).zip(union).map(|(slot, count)| Hit { slot, count }).filter(|hit| hit.count != 0).collect();
        args.format.write(&mut sink, &hits, executor.slots()).with_context(|| cannot_write(&args.output))?;
    }
    if args.inputs.is_some() {
        totals.print(&executor)?;
    }
    Ok(totals.exit_code())
}

/// With no `@@` or `-f`, takes the last argument that names a regular file for the input, and returns it.
fn claim_named_input(target: &mut Target) -> Option<PathBuf> {
    if target.has_placeholder() || target.input_path.is_some() {
        return None;
    }
    let arg = target.args.iter_mut().rfind(|arg| Path::new(arg).is_file())?;
    let path = PathBuf::from(&arg);
    if target.no_sandbox {
        // No throw-away layer protects the user's file, so the target gets a copy.
        *arg = "@@".into();
        target.extension = inputs::common_extension(std::slice::from_ref(&path));
    } else {
        target.input_path = Some(path.clone());
    }
    Some(path)
}

fn read_stdin(form: Form) -> Result<Vec<u8>> {
    if io::stdin().is_terminal() {
        tracing::info!("reading the input from the terminal; end it with Ctrl-D");
    }
    inputs::read_from(io::stdin(), "stdin", MAX_INPUT_LEN, form)
}

/// Passes on the target's output, and says how the run ended.
fn report(executor: &Executor, file: Option<&Path>, outcome: Outcome) -> io::Result<()> {
    fn pass_on(mut stream: impl Write + IsTerminal, bytes: &[u8]) -> io::Result<()> {
        if stream.is_terminal() {
            stream.write_all(text::printable(bytes).as_bytes())?;
        } else {
            stream.write_all(bytes)?;
        }
        stream.flush()
    }
    let (stdout, stderr) = executor.output();
    pass_on(io::stdout(), stdout)?;
    pass_on(io::stderr(), stderr)?;
    let ending = match outcome {
        Outcome::Exited(status) => format!("exited with status {status}"),
        Outcome::Crashed(signal) => format!("crashed with {}", text::signal(signal)),
        Outcome::Killed(signal) => format!("was killed by {}", text::signal(signal)),
        Outcome::TimedOut => "timed out".to_owned(),
    };
    let file = file.map_or_default(|file| format!("{}: ", text::path(file)));
    writeln!(io::stderr(), "ptfuzz: {file}the target {ending}")
}

impl Format {
    fn write(&self, out: impl Write, hits: &[Hit], slots: &SlotMap) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        if self.edges {
            let place = |location: Location| (slots.module_name(location.module), location.offset);
            let mut edges: Vec<_> = hits
                .iter()
                .filter_map(|hit| slots.edge(hit.slot).map(|edge| (place(edge.from), place(edge.to), hit)))
                .collect();
            edges.sort_unstable();
            for ((from_module, from), (to_module, to), hit) in edges {
                let (from_module, to_module) = (text::path(from_module), text::path(to_module));
                writeln!(out, "{from_module}+{from:#x} {to_module}+{to:#x} {}", self.value(hit.count))?;
            }
        } else {
            let mut hits = hits.to_vec();
            hits.sort_unstable();
            for hit in hits {
                writeln!(out, "{:06}:{}", hit.slot, self.value(hit.count))?;
            }
        }
        out.flush()
    }

    fn value(&self, count: u8) -> u8 {
        match self {
            Self { no_counts: true, .. } => 1,
            Self { raw: true, .. } | Self { edges: true, .. } => count,
            _ => coverage::bucket(count),
        }
    }
}

#[derive(Default)]
struct Totals {
    inputs: usize,
    crashes: usize,
    timeouts: usize,
    /// Includes translation and reset, but not start-up or reading and writing files.
    running: Duration,
}

impl Totals {
    /// `outcome` is that of the last of `runs`.
    fn add(&mut self, runs: usize, outcome: Outcome, running: Duration) {
        self.inputs += runs;
        self.crashes += usize::from(matches!(outcome, Outcome::Crashed(_)));
        self.timeouts += usize::from(outcome == Outcome::TimedOut);
        self.running += running;
    }

    fn print(&self, executor: &Executor) -> io::Result<()> {
        writeln!(
            io::stderr(),
            "ptfuzz: ran {} inputs in {:.6} s, {} crashed, {} timed out; \
             tracer {}, reset {}",
            self.inputs,
            self.running.as_secs_f64(),
            self.crashes,
            self.timeouts,
            tracer_name(executor.tracer().0),
            reset_name(executor.reset()),
        )
    }

    fn exit_code(&self) -> ExitCode {
        ExitCode::from(if self.crashes > 0 { 2 } else { u8::from(self.timeouts > 0) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_file_in_the_arguments_is_the_input() {
        let folder = tempfile::tempdir().unwrap();
        let [script, data] = ["script", "data.json"].map(|name| folder.path().join(name));
        fs::write(&script, "").unwrap();
        fs::write(&data, "").unwrap();
        let args = vec![script.into(), data.clone().into(), folder.path().into(), "-v".into()];
        let plain = Target { args, ..Target::default() };

        let mut target = plain.clone();
        assert_eq!(claim_named_input(&mut target), Some(data.clone()));
        assert_eq!((target.input_path, &target.args), (Some(data.clone()), &plain.args));

        let mut target = Target { no_sandbox: true, ..plain.clone() };
        assert_eq!(claim_named_input(&mut target), Some(data));
        assert_eq!((target.input_path, target.args[1].to_str()), (None, Some("@@")));

        let mut target = plain;
        target.args.push("--in=@@".into());
        assert_eq!(claim_named_input(&mut target), None);
    }
}
