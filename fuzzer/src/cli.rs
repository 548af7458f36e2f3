//! The command line: fuzzing by default, and a subcommand for each tool.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Parser, Subcommand};

use crate::commands;

/// A coverage-guided fuzzer for x86-64 Linux binaries that need no rebuild.
#[derive(Parser)]
#[command(
    name = "ptfuzz",
    version,
    disable_version_flag = true,
    arg_required_else_help = true,
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true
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
    /// Print the coverage of one input, or of each file in a folder
    Showmap(commands::showmap::Args),
    /// Copy the fewest files of a corpus that keep all of its coverage
    Cmin(commands::cmin::Args),
    /// Shrink an input while it keeps its bug, its hang or its coverage
    Tmin(commands::tmin::Args),
    /// Print the blocks, edges and bitmap slots of a program and its libraries
    Tables(commands::tables::Args),
    /// Print the edges of a recorded Intel PT trace
    Decode(commands::decode::Args),
    /// Check Intel PT, eBPF, the sandbox and the limits, and say how to fix what is missing
    Doctor(commands::doctor::Args),
}

/// What to do in place of an option of `afl-fuzz` that ptfuzz lacks.
fn advice_on(option: &str) -> Option<&'static str> {
    Some(match option {
        "-Q" | "-O" | "-U" | "-W" => {
            "ptfuzz needs no mode for a binary without instrumentation; leave it out"
        }
        "-n" => "for a campaign without coverage, pass --tracer none",
        "-b" => "to choose the core, start ptfuzz under taskset",
        "-M" | "-S" | "-F" => "ptfuzz does not share finds between campaigns; give each its own -o",
        "-x" | "-c" | "-l" => "ptfuzz has no dictionaries or comparison solving; put the tokens in seeds",
        "-p" | "-d" | "-D" | "-L" | "-P" | "-Z" => {
            "ptfuzz has one schedule and one set of mutations; leave it out"
        }
        _ => return None,
    })
}

impl Cli {
    /// Parses a command line, with a tip for those who bring one from AFL++.
    pub fn read(words: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        Self::try_parse_from(words).map_err(|mut error| {
            if error.kind() == ErrorKind::UnknownArgument
                && let Some(ContextValue::String(option)) = error.get(ContextKind::InvalidArg)
                && let Some(advice) = advice_on(option)
            {
                error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![advice.into()]));
            }
            error
        })
    }

    /// Does what the command line asks.
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self.tool {
            None => commands::fuzz::run(self.fuzz),
            Some(Tool::Showmap(args)) => commands::showmap::run(args),
            Some(Tool::Cmin(args)) => commands::cmin::run(args),
            Some(Tool::Tmin(args)) => commands::tmin::run(args),
            Some(Tool::Tables(args)) => commands::tables::run(args),
            Some(Tool::Doctor(args)) => commands::doctor::run(args),
            Some(Tool::Decode(args)) => commands::decode::run(args),
        }
    }
}
