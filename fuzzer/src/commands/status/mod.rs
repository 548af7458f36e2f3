//! `ptfuzz status`: how the campaigns in an output folder are doing, or did.

mod instance;
mod report;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use self::report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// An output folder of ptfuzz or AFL++, or one instance in it
    #[arg(value_name = "OUT", default_value = "ptfuzz-out")]
    folder: PathBuf,
    /// Print JSON, with every line of each fuzzer_stats
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let report = Report::new(instance::read_all(&args.folder)?);
    let text = if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
