//! `ptfuzz status`: how the campaigns in an output folder are doing, or did.

mod instance;
mod report;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use self::instance::Instance;
use self::report::Report;
use crate::sync::Survey;

#[derive(clap::Args)]
pub struct Args {
    /// An output folder of ptfuzz or AFL++, one instance in it, or the URL of a fleet's store
    #[arg(value_name = "OUT", default_value = "ptfuzz-out")]
    folder: PathBuf,
    /// Print JSON, with every line of each fuzzer_stats
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let report = match Survey::open(args.folder.as_os_str())? {
        None => Report::new(instance::read_all(&args.folder)?),
        Some(fleet) => {
            let hosts = fleet.hosts()?.into_iter();
            Report::of_fleet(
                hosts.map(|host| Instance::new(host.name, &host.figures, host.is_running)).collect(),
            )
        }
    };
    let text = if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
