//! `ptfuzz triage`: one report for each bug of a campaign.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use tracing::warn;

use super::tool;
use crate::output::{SavedCampaign, Shelf};
use crate::triage::{Job, Triage};
use crate::{signals, text};

#[derive(clap::Args)]
pub struct Args {
    /// The output folder of a running or finished campaign
    #[arg(value_name = "OUT", default_value = "ptfuzz-out")]
    output: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Time limit for each run, without the target's start [default: the campaign's]
    #[arg(short = 't', value_name = "MS", value_parser = tool::parse_time_limit)]
    time_limit: Option<Duration>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (mut triage, interrupted) = (Triage::default(), signals::catch_stop()?);
    for saved in SavedCampaign::open_all(&args.output)? {
        let files = [saved.files(Shelf::Crashes)?, saved.files(Shelf::MemoryErrors)?].concat();
        if !files.is_empty() {
            let (folder, time_limit) = (work_folder(&saved)?, args.time_limit.unwrap_or(saved.time_limit()));
            triage.add(&Job { config: saved.enter()?, time_limit, files, folder }, &interrupted)?;
        }
    }
    let report = if args.json { serde_json::to_string_pretty(&triage)? + "\n" } else { triage.to_string() };
    io::stdout().write_all(report.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// The campaign's `triage/`, or for someone else's campaign a temporary folder that stays.
fn work_folder(saved: &SavedCampaign) -> Result<PathBuf> {
    let folder = saved.path().join("triage");
    let Err(error) = fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder)) else {
        return Ok(folder);
    };
    let other = tempfile::Builder::new().prefix("ptfuzz-triage-").tempdir()?.keep();
    warn!("cannot write to {} ({error}), so using {}", text::path(folder), text::path(&other));
    Ok(other)
}
