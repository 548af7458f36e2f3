//! `ptfuzz ./binary`: a fuzzing campaign.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{FalseyValueParser, RangedU64ValueParser};
use forksrv::{Config, MAX_INPUT_LEN, Observing, Program, Tracer};
use tracing::{info, warn};

use super::reporting::Reporting;
use super::worker::{self, Briefing};
use crate::campaign::{Campaign, Settings, TimeLimit};
use crate::coverage::CollidingMap;
use crate::heap_checker::HeapChecker;
use crate::mutate::Lengths;
use crate::options::tracer_name;
use crate::output::{OutputFolder, Recipe, RecordedOptions, Shelf, Stats};
use crate::runner::LiveRunner;
use crate::search::{Search, SearchOptions};
use crate::sync::{Sharing, Store, SyncOptions};
use crate::team::supervisor::{self, Plan};
use crate::team::{Link, MAX_WORKERS, Staff, Team};
use crate::{inputs, signals, text};

const UNOBSERVED: &str = "a crash that a 32-bit helper catches, or has in a child of its own, goes unseen";

#[derive(clap::Args)]
pub struct Args {
    /// Seeds: a folder, searched recursively, or a file; - only resumes [default: a built-in seed]
    #[arg(short = 'i', value_name = "DIR")]
    seeds: Option<PathBuf>,
    /// The output folder; a campaign that is already there is resumed
    #[arg(short = 'o', value_name = "DIR", default_value = "ptfuzz-out")]
    output: PathBuf,
    /// Time limit for each run; MS+ is a ceiling [default: from the seeds]
    #[arg(short = 't', value_name = "MS")]
    time_limit: Option<TimeLimit>,
    /// Stop after this many seconds
    #[arg(short = 'V', value_name = "SECONDS")]
    max_seconds: Option<u64>,
    /// Stop after about this many runs
    #[arg(short = 'E', value_name = "RUNS")]
    max_runs: Option<u64>,
    /// Stop at the first confirmed crash
    #[arg(long, env = "AFL_BENCH_UNTIL_CRASH", value_parser = FalseyValueParser::new())]
    until_crash: bool,
    /// Stop after this many seconds without a new corpus entry
    #[arg(long, value_name = "SECONDS", env = "AFL_EXIT_ON_TIME")]
    until_dry: Option<u64>,
    /// How long the untouched binary must run for a hang [default: a second more than -t]
    #[arg(long, value_name = "MS", env = "AFL_HANG_TMOUT")]
    hang_limit: Option<u32>,
    /// Explore a crash: the seeds must crash, and only mutants that do are kept
    #[arg(short = 'C', conflicts_with = "until_crash")]
    explore_crashes: bool,
    /// Fuzz without coverage, as --tracer none
    #[arg(short = 'n', conflicts_with = "tracer")]
    blind: bool,
    /// How many workers to run; 0 is one for each free core
    #[arg(short = 'j', value_name = "N", default_value_t = 1, value_parser = RangedU64ValueParser::<usize>::from(0..=MAX_WORKERS))]
    workers: usize,
    /// The core to run on [default: a free one]
    #[arg(short = 'b', value_name = "CORE")]
    core: Option<usize>,
    /// The random seed; with -E and one worker, the campaign is repeatable
    #[arg(short = 's', value_name = "SEED")]
    random_seed: Option<u64>,
    /// The input file's extension [default: the one that the seeds share]
    #[arg(short = 'e', value_name = "EXT", value_parser = parse_extension, conflicts_with = "input_path")]
    extension: Option<OsString>,
    /// The least length of a generated input
    #[arg(short = 'g', value_name = "LEN", env = "AFL_INPUT_LEN_MIN", default_value_t = 1, value_parser = length_parser())]
    min_len: usize,
    /// The greatest length of a generated input; longer seeds are cut
    #[arg(short = 'G', value_name = "LEN", env = "AFL_INPUT_LEN_MAX", default_value_t = 1 << 20)]
    #[arg(value_parser = length_parser())]
    max_len: usize,
    #[command(flatten)]
    pub(super) search: SearchOptions,
    #[command(flatten)]
    reporting: Reporting,
    #[command(flatten)]
    sync: SyncOptions,
    #[command(flatten)]
    target: RecordedOptions,
}

fn length_parser() -> RangedU64ValueParser<usize> {
    (1..=MAX_INPUT_LEN as u64).into()
}

fn parse_extension(text: &str) -> Result<OsString, &'static str> {
    let extension = OsString::from(text.trim_start_matches('.'));
    inputs::is_plain_extension(&extension).then_some(extension).ok_or("expected up to 16 letters and digits")
}

impl Args {
    pub(super) fn config(&self) -> Config {
        let mut config = self.target.options.clone().into_config();
        config.target.extension.clone_from(&self.extension);
        if self.blind {
            config.tracer = Some(Tracer::None);
        }
        config
    }

    pub(super) fn settings(
        &self,
        config: &Config,
        seeds: Vec<PathBuf>,
        search: Search,
        random_seed: u64,
        interrupted: &Arc<AtomicBool>,
    ) -> Settings {
        Settings {
            seeds,
            time_limit: self.time_limit.unwrap_or_default(),
            lengths: Lengths { min: self.min_len, max: self.max_len },
            form: inputs::Form::of(&config.target),
            search,
            random_seed,
            // A campaign that only the clock ends cannot repeat, so it may as well profit from timing.
            repeatable: self.random_seed.is_some() && (self.max_runs.is_some() || self.max_seconds.is_none()),
            max_time: self.max_seconds.map(Duration::from_secs),
            max_runs: self.max_runs,
            until_crash: self.until_crash,
            max_dry_spell: self.until_dry.filter(|&seconds| seconds > 0).map(Duration::from_secs),
            hang_limit: self.hang_limit.map(|millis| Duration::from_millis(millis.into())),
            explore_crashes: self.explore_crashes,
            cpu: config.cpu,
            interrupted: interrupted.clone(),
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(link) = Link::to_supervisor() {
        return worker::run(&args, link);
    }
    let sharing = Sharing::prepare(args.sync.clone())?;
    ensure!(args.min_len <= args.max_len, "-g {} is above -G {}; raise -G", args.min_len, args.max_len);
    let only_resume = args.seeds.as_deref() == Some(Path::new("-"));
    let mut seeds = match args.seeds.as_ref().filter(|_| !only_resume) {
        Some(root) => inputs::list(root, &args.output)?,
        None => Vec::new(),
    };
    seeds.retain(|seed| !seed.ends_with("README.txt") || Some(seed) == args.seeds.as_ref());
    if let Some(root) = args.seeds.as_ref().filter(|_| seeds.is_empty() && !only_resume) {
        warn!("-i {} holds no seeds", text::path(root));
    }

    let random_seed = args.random_seed.unwrap_or_else(rand::random);
    let search = args.search.clone().load(random_seed)?;

    let staff = Staff::plan(args.workers, args.core)?;
    let mut config = args.config();
    config.cpu = staff.first_core();
    let interrupted = signals::catch_stop()?;
    let settings = args.settings(&config, seeds, search, random_seed, &interrupted);

    let command = [&config.target.program].into_iter().chain(&config.target.args).cloned().collect();
    let mut folder = OutputFolder::open(&args.output, sharing.instance(), command)?;
    folder.banner.clone_from(&args.reporting.banner);
    let result = check_folder(&folder, only_resume).and_then(|()| {
        fuzz(config, args.target.recipe, settings, &sharing, &mut folder, &args.reporting, &staff)
    });
    folder.remove_if_unused();
    match result {
        Ok(stats) => return Ok(args.reporting.conclude(&stats, &folder, &args.output)),
        // Ctrl-C also reaches a target that is just starting.
        Err(error) if interrupted.load(Ordering::Relaxed) => warn!("while stopping: {error:#}"),
        Err(error) => return Err(error),
    }
    Ok(ExitCode::SUCCESS)
}

pub(super) fn start_runner(config: &Config, settings: &Settings) -> Result<LiveRunner> {
    let mut runner = LiveRunner::start(config)?;
    runner.colliding = settings.search.options.colliding_map.then(CollidingMap::new);
    Ok(runner)
}

fn check_folder(folder: &OutputFolder, only_resume: bool) -> Result<()> {
    if !only_resume {
        return folder.check_same_target();
    }
    ensure!(
        !folder.files(Shelf::Queue)?.is_empty(),
        "-i - resumes a campaign, but there is none in {}; name its folder with -o, or leave out -i -",
        text::path(folder.path(Shelf::Queue)),
    );
    Ok(())
}

fn fuzz(
    mut config: Config,
    mut recipe: Recipe,
    settings: Settings,
    sharing: &Sharing,
    folder: &mut OutputFolder,
    reporting: &Reporting,
    staff: &Staff,
) -> Result<Stats> {
    let target = &mut config.target;
    if target.extension.is_none() && target.input_path.is_none() {
        let samples = if settings.seeds.is_empty() { &folder.files(Shelf::Queue)? } else { &settings.seeds };
        target.extension = inputs::common_extension(samples);
    }
    if staff.workers > 1 {
        worker::check_room_for_several(&config.target)?;
        config.cache = worker::cache_for_several(folder.instance());
    }
    // For several workers too, since it checks the target and builds the tables.
    let mut runner = start_runner(&config, &settings)?;
    let (tracer, reason) = runner.tracer();
    info!("tracer: {} ({reason})", tracer_name(tracer));
    match runner.observing() {
        Observing::Yes { .. } => info!("observer: ebpf"),
        Observing::Declined => info!("observer: none (as asked); {UNOBSERVED}"),
        Observing::Unavailable(why) => info!("observer: none ({why}; see ptfuzz doctor); {UNOBSERVED}"),
    }
    let checker =
        HeapChecker::for_campaign(&config)?.inspect_err(|why| info!("no heap checking: {why}")).ok();
    staff.announce();
    let program = Program::resolve(&config.target)?;
    if folder.note_program(&std::fs::read(program.root().on_host(program.path()))?)? {
        info!("the target has changed since the last session, so its coverage is measured afresh");
    }
    recipe.extension = config.target.extension.clone();
    folder.note_recipe(&recipe)?;
    let mut watcher = reporting.watch(&config.target, folder)?;
    folder.begin(config.target.clone())?;
    let (sources, store) = sharing.start(folder, &recipe, &settings)?;
    let show = &mut |stats| watcher.show(stats);
    let stats = if staff.workers == 1 {
        let legacy = folder.legacy()?;
        let campaign = Campaign::new(settings, &mut runner, folder, legacy, Team::default());
        let stats = campaign.with_sources(sources).with_heap_checker(checker).watched_by(show).run();
        drop(runner);
        stats
    } else {
        drop(runner);
        let (interrupted, briefing) =
            (&*settings.interrupted.clone(), Briefing::new(&config, settings, folder)?);
        supervisor::run(Plan { staff, briefing, sources, interrupted }, folder, show)
    };
    drop(watcher);
    let flushed = store.map_or(Ok(()), Store::finish);
    stats.and_then(|stats| flushed.map(|()| stats))
}
