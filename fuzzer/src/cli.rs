//! The command line: fuzzing by default, and a subcommand for each tool.

use std::process::ExitCode;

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
    /// Print the blocks, edges and bitmap slots of a program and its libraries
    Tables(commands::tables::Args),
    /// Print the edges of a recorded Intel PT trace
    Decode(commands::decode::Args),
    /// Check Intel PT, eBPF, the sandbox and the limits, and say how to fix what is missing
    Doctor(commands::doctor::Args),
}

impl Cli {
    /// Does what the command line asks.
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self.tool {
            None => commands::fuzz::run(self.fuzz),
            Some(Tool::Showmap(args)) => commands::showmap::run(args),
            Some(Tool::Tables(args)) => commands::tables::run(args),
            Some(Tool::Doctor(args)) => commands::doctor::run(args),
            Some(Tool::Decode(args)) => commands::decode::run(args),
        }
    }
}
