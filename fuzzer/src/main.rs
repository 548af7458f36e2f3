//! The `ptfuzz` command.

mod advice;
mod afl;
mod campaign;
mod cli;
mod commands;
mod corpus;
mod coverage;
mod cpu;
mod dice;
mod heap_checker;
mod help;
mod inputs;
mod logging;
mod minimise;
mod mutate;
mod options;
mod output;
mod progress;
mod quoted;
mod reach;
mod runner;
mod screen;
mod search;
mod signals;
mod solve;
mod stage;
mod symbols;
mod sync;
mod team;
mod text;
mod transcript;
mod triage;

use std::io::{self, Write};
use std::process::ExitCode;

fn main() -> ExitCode {
    // SAFETY: no thread has been started yet.
    unsafe { afl::forget_empty_variables() };
    logging::init();
    if let Err(error) = team::Link::attach_if_worker() {
        return fail(&error.into());
    }
    let cli = match cli::Cli::read(std::env::args_os()) {
        Ok(cli) => cli,
        Err(message) => {
            let _ = message.print();
            // Not clap's usual 2, which from `showmap` means a crash.
            return if message.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    match cli.run() {
        Ok(code) => code,
        // The reader has what it wanted, as with `ptfuzz showmap -o - … | head`.
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => fail(&error),
    }
}

fn fail(error: &anyhow::Error) -> ExitCode {
    let _ = writeln!(io::stderr(), "error: {error:#}");
    ExitCode::FAILURE
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
