//! The `ptfuzz` command: it decides which inputs to run, and what becomes of the results.
//!
//! Running an input is `forksrv`'s job. Nothing here knows how a target is traced, reset or confined.
//!
//! | Job | Modules |
//! |---|---|
//! | The command line | [`cli`], [`options`], [`search`], [`afl`], [`help`], and one of [`commands`] for each verb |
//! | The fuzzing loop | [`campaign`], which drives a [`runner`] and a [`heap_checker`], and books its [`stage`]s |
//! | What to run next | [`corpus`], [`coverage`], [`mutate`], [`solve`], [`dice`] |
//! | More cores and hosts | [`team`], [`cpu`], [`sync`] |
//! | What is on disk | [`output`], [`inputs`], [`transcript`], [`quoted`], [`files`] |
//! | After a campaign | [`triage`], [`minimise`], [`reach`], [`symbols`] |
//! | The user | [`screen`], [`advice`], [`progress`], [`logging`], [`text`], [`signals`] |

mod advice;
mod afl;
mod campaign;
mod cli;
mod commands;
mod corpus;
mod coverage;
mod cpu;
mod dice;
mod files;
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
