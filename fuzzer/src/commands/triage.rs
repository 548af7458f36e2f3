//! `ptfuzz triage`: one report for each bug of a campaign.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use super::tool;
use crate::output::{Recipe, SavedCampaign, Shelf, quote_all};
use crate::sync::Survey;
use crate::triage::{Job, Triage};
use crate::{inputs, signals, text};

#[derive(clap::Args)]
pub struct Args {
    /// The output folder of a running or finished campaign, or the URL of a fleet's store
    #[arg(value_name = "OUT", default_value = "ptfuzz-out")]
    output: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Time limit for each run, without the target's start [default: the campaign's]
    #[arg(short = 't', value_name = "MS", value_parser = tool::parse_time_limit)]
    time_limit: Option<Duration>,
    /// For a store: the target's options and command, in place of those that it records
    #[arg(value_name = "TARGET", last = true)]
    target: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (campaigns, fleet) = match Survey::open(args.output.as_os_str())? {
        Some(fleet) => (Vec::new(), job_of_fleet(fleet, &args)?),
        None => {
            ensure!(args.target.is_empty(), "an output folder records its target; leave out what follows --");
            (SavedCampaign::open_all(&args.output)?, None)
        }
    };
    let (mut triage, interrupted) = (Triage::default(), signals::catch_stop()?);
    fleet.iter().try_for_each(|job| triage.add(job, &interrupted))?;
    for saved in campaigns {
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

/// Fetches the findings into a folder here. `None` if there is nothing to triage.
fn job_of_fleet(fleet: Survey, args: &Args) -> Result<Option<Job>> {
    let description = fleet.description.clone();
    let home = std::path::absolute(format!("ptfuzz-fleet-{:08x}", description.id))?;
    fleet.fetch_findings(&home)?;
    info!("the fleet's findings are in {}", text::path(&home));
    let on = |shelf: Shelf| inputs::list(&home.join(shelf.name()), &home);
    let files = [on(Shelf::Crashes)?, on(Shelf::MemoryErrors)?].concat();
    if files.is_empty() {
        return Ok(None);
    }
    let recorded = description.recipe();
    let config = if args.target.is_empty() {
        let mut config = recorded.context("the store records no target; name yours after --")?.enter()?;
        // Anybody who can write to the store may have chosen this command.
        (config.target.no_sandbox, config.target.resident_limit) = (false, None);
        let command = quote_all([&config.target.program].into_iter().chain(&config.target.args));
        info!("running the store's command in the sandbox; to use your own, put it after --: {command}");
        config
    } else {
        let mut recipe = Recipe::from_words(&args.target).context("cannot use what follows --")?;
        recipe.extension = recorded.and_then(|recorded| recorded.extension);
        recipe.config()?
    };
    let folder = home.join("triage");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", text::path(&folder)))?;
    Ok(Some(Job { config, time_limit: args.time_limit.unwrap_or(description.time_limit()), files, folder }))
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
