//! `ptfuzz cov`: what a campaign has covered, and where it is stuck.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use collafl_tables::ModuleFile;
use forksrv::{Config, Program, Tracer};
use tracing::warn;

use crate::inputs::Form;
use crate::output::SavedCampaign;
use crate::progress::Progress;
use crate::reach::graph::Graph;
use crate::reach::lcov::Sources;
use crate::reach::page::Page;
use crate::reach::{Reach, barriers, drcov, operands, replay};
use crate::{files, text};

const LCOV_FILE: &str = "coverage.info";

#[derive(clap::Args)]
pub struct Args {
    /// The output folder of a running or finished campaign, or one instance in it
    #[arg(value_name = "OUT", default_value = "ptfuzz-out")]
    folder: PathBuf,
    /// The folder for the page and the drcov and lcov files [default: OUT/default/coverage]
    #[arg(short = 'o', value_name = "DIR")]
    output: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut campaigns = SavedCampaign::open_all(&args.folder)?;
    let output = std::path::absolute(args.output.unwrap_or_else(|| campaigns[0].path().join("coverage")))?;
    let mut config = campaigns[0].enter()?;
    config.tracer = config.tracer.map(|tracer| if tracer == Tracer::Pt { tracer } else { Tracer::Soft });
    config.no_observer = true;
    campaigns.retain(|campaign| runs_the_same(campaign, &config));
    let inputs = replay::list(&campaigns, Form::of(&config.target))?;
    let home = text::path(campaigns.first().context("the campaign has changed; try again")?.path());
    ensure!(!inputs.is_empty(), "{home} holds no inputs yet; let the campaign run first");
    fs::create_dir_all(&output).with_context(|| cannot_write(&output))?;

    let program = Program::resolve(&config.target)?;
    let replay = replay::run(&config, inputs)?;
    if replay.incomplete > 0 {
        let entries = text::counted(replay.incomplete, "queue entry", "queue entries");
        warn!("{entries} did not run to the end, so some coverage may be missing");
    }
    let progress = Progress::new("reading the code", 3);
    let modules =
        replay.modules.iter().map(|(_, path)| ModuleFile::open(path)).collect::<Result<Vec<_>, _>>()?;
    let graph = Graph::new(&replay, &modules, program.root())?;
    progress.advance(1);
    let reach = Reach::of(graph);
    progress.advance(1);
    let (barriers, sources) = (barriers::find(&reach), Sources::of(&reach));
    drop(progress);
    let operands = operands::observe(&config, &replay, &reach, &barriers.ranked).unwrap_or_else(|error| {
        warn!("the page will lack the compared values: {error:#}");
        Vec::new()
    });
    let page = Page::new(&config, &campaigns, &replay, &reach, &barriers, &operands, &sources);

    let mut summary = page.summary();
    let mut publish = |title: &str, name: &str, write: &dyn Fn(&mut dyn Write) -> io::Result<()>| {
        let path = output.join(name);
        summary += &format!("{title}: {}\n", text::path(&path));
        let mut content = Vec::new();
        write(&mut content)
            .and_then(|()| files::replace(&path, &content))
            .with_context(|| cannot_write(&path))
    };
    publish("page", "index.html", &|out| page.write(out))?;
    publish("drcov", "coverage.drcov", &|out| drcov::write(&reach, out))?;
    if sources.is_empty() {
        // One from an earlier build would pass for this one's.
        let _ = fs::remove_file(output.join(LCOV_FILE));
        summary += "lcov: none, since no covered module has debug information\n";
    } else {
        publish("lcov", LCOV_FILE, &|out| sources.write(out))?;
    }
    io::stdout().write_all(summary.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// Inputs of an instance with another command would be run in a way that they were not found for.
fn runs_the_same(campaign: &SavedCampaign, config: &Config) -> bool {
    let command = |config: &Config| {
        (Path::new(&config.target.program).file_name().map(ToOwned::to_owned), config.target.args.clone())
    };
    let own = campaign.recipe().and_then(|recipe| recipe.config());
    let is_same = own.is_ok_and(|own| command(&own) == command(config));
    if !is_same {
        warn!("leaving out {}, which has another command; pass it alone", text::path(campaign.path()));
    }
    is_same
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; choose another folder with -o", text::path(path))
}
