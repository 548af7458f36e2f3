//! What `showmap`, `cmin` and `tmin` share.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Arg;
use forksrv::{Config, Program, Target};

use crate::options::{self, TargetOptions};
use crate::output::SavedCampaign;
use crate::text;

/// Stands for `-t none`. No clock overflows on it.
const UNLIMITED: Duration = Duration::from_secs(u32::MAX as u64 / 1000);

/// The `-t` of AFL's tools: milliseconds or `none`. A `+` from a fuzzing command makes no difference.
pub fn parse_time_limit(text: &str) -> Result<Duration, &'static str> {
    if text == "none" {
        return Ok(UNLIMITED);
    }
    let millis = text.strip_suffix('+').unwrap_or(text).parse::<u32>().ok().filter(|&millis| millis > 0);
    millis.map(|millis| Duration::from_millis(millis.into())).ok_or("expected milliseconds, or none")
}

/// Lets the target be left out, for an input that a campaign has saved.
pub fn optional_target(arg: Arg) -> Arg {
    let is_for_target = arg.get_help_heading() == Some(options::HEADING);
    match arg.get_id().as_str() {
        "command" => arg
            .required(false)
            .help("The target and its arguments [default: those of the campaign that -i is in]"),
        "tracer" | "reset" => arg,
        // A campaign's target runs with the campaign's options.
        _ if is_for_target && arg.get_env().is_none() => arg.requires("command"),
        _ => arg,
    }
}

/// The target on the command line, or else that of the campaign which holds `input`. In that case this process
/// moves to the campaign's working folder, so `paths` are made absolute.
pub fn config_for(options: TargetOptions, input: &Path, paths: &mut [&mut PathBuf]) -> Result<Config> {
    // Loading the observer takes longer than a small job, and in a sandbox every process has an agent.
    let lighten =
        |config: Config| Config { no_observer: config.no_observer || !config.target.no_sandbox, ..config };
    let config = options.into_config();
    if !config.target.program.is_empty() {
        return Ok(lighten(config));
    }
    let campaign = SavedCampaign::around(input).with_context(|| {
        format!(
            "{} is not part of a ptfuzz campaign, so name the target after the options",
            text::path(input)
        )
    })?;
    for path in paths {
        **path = std::path::absolute(&**path)?;
    }
    let recorded = campaign.enter()?;
    let (tracer, reset) = (config.tracer.or(recorded.tracer), config.reset.or(recorded.reset));
    Ok(lighten(Config { tracer, reset, ..recorded }))
}

/// Fails if `output` is one of the inputs, the program, or a file that its arguments name.
pub fn refuse_to_overwrite<'a>(
    output: &Path,
    inputs: impl Iterator<Item = &'a PathBuf>,
    target: &Target,
) -> Result<()> {
    let identity = |path: &Path| {
        let found = path.metadata().ok().filter(|found| found.is_file() || found.is_dir())?;
        Some((found.dev(), found.ino()))
    };
    let Some(output) = identity(output) else { return Ok(()) };
    let program = Program::resolve(target)?;
    let named = target.args.iter().map(PathBuf::from).filter(|path| path.is_file());
    for path in inputs.cloned().chain(named).chain([program.root().on_host(program.path())]) {
        ensure!(
            identity(&path) != Some(output),
            "the result would overwrite {}; choose another -o",
            text::path(&path)
        );
    }
    Ok(())
}
