//! The command line: fuzzing by default, and a subcommand for each tool.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::{afl, commands, help};

/// A coverage-guided fuzzer for x86-64 Linux binaries that need no rebuild.
#[derive(Parser)]
#[command(
    name = "ptfuzz",
    version,
    disable_version_flag = true,
    arg_required_else_help = true,
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    after_help = "Exit status: 0 for a campaign that ends as asked or by Ctrl-C; 1 for an error; see --fail-on-bug."
)]
pub struct Cli {
    // Long form only, because -V is AFL's time limit.
    /// Print the version
    #[arg(long, action = clap::ArgAction::Version)]
    version: (),
    #[command(subcommand)]
    tool: Option<Tool>,
    #[command(flatten)]
    fuzz: commands::fuzz::Args,
}

#[derive(Subcommand)]
enum Tool {
    /// Print how the campaigns in an output folder are doing
    Status(commands::status::Args),
    /// Report each bug of a campaign once, with its stack, a minimised input and a command that reproduces it
    Triage(commands::triage::Args),
    /// Run one input in the untouched binary and show what happens, or debug it
    Replay(commands::replay::Args),
    /// Write a page on what a campaign has covered and where it is stuck, with drcov and lcov files
    Cov(commands::cov::Args),
    /// Print the coverage of one input, or of each file in a folder
    Showmap(commands::showmap::Args),
    /// Copy the fewest files of a corpus that keep all of its coverage
    Cmin(commands::cmin::Args),
    /// Shrink an input while it keeps its bug, its hang or its coverage
    Tmin(commands::tmin::Args),
    /// Make seeds for a daemon from what its clients sent in a packet capture
    Import(commands::import::Args),
    /// Print the blocks, edges and bitmap slots of a program and its libraries
    Tables(commands::tables::Args),
    /// Print the edges of a recorded Intel PT trace
    Decode(commands::decode::Args),
    /// Check Intel PT, eBPF, the sandbox and the limits, and say how to fix what is missing
    Doctor(commands::doctor::Args),
    /// Print the script that completes ptfuzz's options in a shell
    Completions(commands::manual::CompletionArgs),
    /// Print the man page
    Manual,
}

/// The commands and options that are documented.
pub fn grammar() -> clap::Command {
    help::add_examples(Cli::command())
}

impl Cli {
    /// Parses a command line, which may have been written for AFL++.
    pub fn read(words: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        let matches = afl::accept_flags(grammar()).try_get_matches_from(words).map_err(|mut error| {
            if error.kind() == ErrorKind::UnknownArgument
                && let Some(ContextValue::String(flag)) = error.get(ContextKind::InvalidArg)
                && let Some(why) = afl::refusal_of(flag)
            {
                error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![why.into()]));
            }
            error
        })?;
        afl::note_ignored(&matches);
        Self::from_arg_matches(&matches)
    }

    /// Does what the command line asks.
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self.tool {
            None => commands::fuzz::run(self.fuzz),
            Some(Tool::Status(args)) => commands::status::run(args),
            Some(Tool::Completions(args)) => commands::manual::completions(&args, grammar()),
            Some(Tool::Manual) => commands::manual::manual(grammar()),
            Some(Tool::Triage(args)) => commands::triage::run(args),
            Some(Tool::Replay(args)) => commands::replay::run(args),
            Some(Tool::Cov(args)) => commands::cov::run(args),
            Some(Tool::Showmap(args)) => commands::showmap::run(args),
            Some(Tool::Cmin(args)) => commands::cmin::run(args),
            Some(Tool::Tmin(args)) => commands::tmin::run(args),
            Some(Tool::Import(args)) => commands::import::run(args),
            Some(Tool::Tables(args)) => commands::tables::run(args),
            Some(Tool::Doctor(args)) => commands::doctor::run(args),
            Some(Tool::Decode(args)) => commands::decode::run(args),
        }
    }
}
