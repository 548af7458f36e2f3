//! `ptfuzz replay`: one input in the untouched binary, in the sandbox.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use forksrv::{Config, MAX_INPUT_LEN, Outcome};

use super::tool;
use crate::inputs::Form;
use crate::output::{RecordedOptions, SavedCampaign};
use crate::triage::{Describer, Examiner, NATIVE_MARGIN, describe_kind};
use crate::{inputs, signals, text};

const LEAST_TIME_LIMIT: Duration = Duration::from_secs(5);
/// As from `showmap`.
const TIMED_OUT: u8 = 1;
const CRASHED: u8 = 2;

#[derive(clap::Args)]
#[command(mut_arg("command", |command| command.required(false)))]
pub struct Args {
    /// The input; if it lies in an output folder, the target and its options are that campaign's
    #[arg(value_name = "FILE")]
    input: PathBuf,
    /// Stop before the first instruction, with gdb attached
    #[arg(long)]
    gdb: bool,
    /// Time limit, or none [default: 5000, or the campaign's if that is longer]
    #[arg(short = 't', value_name = "MS", value_parser = tool::parse_time_limit)]
    time_limit: Option<Duration>,
    #[command(flatten)]
    target: RecordedOptions,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let name = text::path(&args.input);
    ensure!(!args.input.is_dir(), "{name} is a folder; pass one file, or use ptfuzz triage");
    // Not canonical, since a pipe has no such name.
    let path = args.input.metadata().and_then(|_| std::path::absolute(&args.input));
    let path = path.with_context(|| format!("cannot read {name}"))?;
    let (mut config, mut limit) = (args.target.options.into_config(), LEAST_TIME_LIMIT);
    if config.target.program.is_empty() {
        let saved = SavedCampaign::around(&path).with_context(|| {
            format!("{name} is in no output folder, so name its target: ptfuzz replay FILE -- BINARY [ARGS]")
        })?;
        config = saved.enter_with(&args.target.recipe)?;
        limit = limit.max(saved.time_limit() + NATIVE_MARGIN);
    } else {
        config.target.extension = inputs::common_extension(std::slice::from_ref(&path));
    }
    let input = inputs::read(&path, MAX_INPUT_LEN, Form::of(&config.target))?;
    let examiner = Examiner::new(&config, args.time_limit.unwrap_or(limit))?;
    if args.gdb {
        return debug(&examiner, &config, &input);
    }

    let run = examiner.examine(&input)?;
    show(io::stdout(), &run.stdout)?;
    show(io::stdout(), &run.replies)?;
    show(io::stderr(), &run.stderr)?;
    let (verdict, status) = match run.outcome {
        Outcome::Crashed(_) => {
            (Describer::new(&config.target)?.describe(&run, &path).without_stderr().to_string(), CRASHED)
        }
        Outcome::TimedOut => {
            (format!("no end after {} ms; -t sets the limit\n", examiner.limit.as_millis()), TIMED_OUT)
        }
        _ if config.target.listen.is_some() && run.outcome == Outcome::Exited(0) => ("no crash\n".into(), 0),
        _ => (format!("no crash: it ended with {}\n", describe_kind(&run)), 0),
    };
    write!(io::stderr(), "== ptfuzz\n{verdict}")?;
    Ok(status.into())
}

/// A terminal gets the target's output with its control characters escaped, and anything else gets it as it is.
fn show(mut stream: impl Write + IsTerminal, output: &[u8]) -> io::Result<()> {
    if !stream.is_terminal() || output.is_empty() {
        return stream.write_all(output).and_then(|()| stream.flush());
    }
    writeln!(stream, "{}", text::printable(output.strip_suffix(b"\n").unwrap_or(output)))
}

fn debug(examiner: &Examiner, config: &Config, input: &[u8]) -> Result<ExitCode> {
    // An error that only the guarded allocator notices has to be debugged under it.
    let needs_guard = examiner.examine(input).ok().and_then(|run| run.needs_guard);
    let guarded = needs_guard.map(|end| examiner.native.guarded(end)).transpose()?;
    // Ctrl-C is for gdb.
    signals::catch_stop()?;
    let start = if config.target.listen.is_some() {
        "continue"
    } else {
        r"echo Type continue to start the target.\n"
    };
    let gdb = |pid: i32| {
        let commands = [
            // Until then it is stopped as a job, and so would its new threads be.
            "handle SIGCONT nostop noprint nopass".into(),
            format!("shell kill -CONT {pid}"),
            "set exec-wrapper echo A new run would leave the sandbox, so quit and replay again. #".into(),
            start.to_owned(),
        ];
        let mut gdb = Command::new("gdb");
        gdb.args(["-q", "-iex", &format!("set sysroot /proc/{pid}/root"), "-p", &pid.to_string()]);
        gdb.args(commands.iter().flat_map(|command| ["-ex", command])).status()
    };
    let status = guarded
        .as_ref()
        .unwrap_or(&examiner.native)
        .debug(input, gdb, |line| drop(show(io::stdout(), line)))?;
    let status = status.context("cannot run gdb; install it, or leave out --gdb")?;
    Ok(u8::from(!status.success()).into())
}
