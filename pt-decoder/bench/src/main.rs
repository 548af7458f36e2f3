//! Times pt-decoder beside other decoders. Each argument is a folder with a `case.json` and `*.pt` files.

#[path = "../../tests/decoder/case.rs"]
mod case;
mod contenders;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use case::Case;
use contenders::{Contender, NAMES, Setup};
use nix::time::{ClockId, clock_gettime};

/// The decoders take turns this many times, so that a busy machine slows them alike.
const ROUNDS: usize = 15;
/// Short jobs are repeated for this long, since reading the clock takes a system call.
const SAMPLE_TIME: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
enum Mode {
    /// A new decoder decodes the traces once.
    Cold,
    /// The decoder has seen these traces before.
    Warm,
    /// The decoder has seen the even-numbered traces, and now decodes the others for the first time.
    Unseen,
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).expect("Linux has this clock").into()
}

fn decode_all<'a>(
    decoder: &mut Contender,
    traces: impl IntoIterator<Item = &'a Vec<u8>>,
) -> Result<usize, String> {
    traces.into_iter().try_fold(0, |bytes, trace| decoder(trace).map(|()| bytes + trace.len()))
}

/// Bytes per second of a job that returns how many bytes it decoded, run in batches until `least` has passed.
fn speed(least: Duration, mut job: impl FnMut() -> Result<usize, String>) -> Result<f64, String> {
    let start = thread_time();
    let (mut bytes, mut batch) = (0, 1);
    loop {
        for _ in 0..batch {
            bytes += job()?;
        }
        let spent = thread_time() - start;
        if spent >= least {
            return Ok(bytes as f64 / spent.as_secs_f64());
        }
        batch *= 2;
    }
}

fn sample(setup: &mut Setup, index: usize, mode: Mode, traces: &[Vec<u8>]) -> Result<f64, String> {
    if let Mode::Cold = mode {
        return speed(SAMPLE_TIME, || decode_all(&mut setup.contender(index), traces));
    }
    let decoder = &mut setup.contender(index);
    if let Mode::Unseen = mode {
        decode_all(decoder, traces.iter().step_by(2))?;
        return speed(Duration::ZERO, || decode_all(decoder, traces.iter().skip(1).step_by(2)));
    }
    for _ in 0..3 {
        decode_all(decoder, traces)?;
    }
    speed(SAMPLE_TIME, || decode_all(decoder, traces))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints one row: each decoder's median speed, and the median of pt-decoder's ratio to it.
fn compare(name: &str, case: &Case, mode: Mode) {
    let mut setup = Setup::new(case);
    let rounds: Vec<[_; NAMES.len()]> = (0..ROUNDS)
        .map(|_| std::array::from_fn(|index| sample(&mut setup, index, mode, &case.traces)))
        .collect();
    let column =
        |index: usize| rounds.iter().map(|round| round[index].clone()).collect::<Result<Vec<_>, _>>();
    print!("| {name} | {} |", format!("{mode:?}").to_lowercase());
    for (index, name) in NAMES.iter().enumerate() {
        match (column(index), column(0)) {
            (Err(error), _) => {
                eprintln!("{name} failed: {error}");
                print!(" fails |");
            }
            (Ok(speeds), ours) => {
                print!(" {:.0}", median(speeds.iter().copied()) / 1e6);
                if let (1.., Ok(ours)) = (index, ours) {
                    print!(" ({:.2}x)", median(ours.iter().zip(&speeds).map(|(ours, theirs)| ours / theirs)));
                }
                print!(" |");
            }
        }
    }
    println!();
}

fn main() -> ExitCode {
    let folders: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    if folders.is_empty() || folders.iter().any(|folder| !folder.join("case.json").is_file()) {
        eprintln!("usage: pt-decoder-bench FOLDER...   each with a case.json and one or more *.pt files");
        return ExitCode::FAILURE;
    }
    println!("MB of trace per CPU-second; in brackets, how many times faster pt-decoder is.\n");
    println!("| case | mode | {} |\n|---|---|---|---|---|", NAMES.join(" | "));
    for folder in folders {
        let case = Case::load(&folder);
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        compare(&name, &case, Mode::Warm);
        if case.traces.len() > 1 {
            compare(&name, &case, Mode::Unseen);
        }
        compare(&name, &case, Mode::Cold);
    }
    ExitCode::SUCCESS
}
