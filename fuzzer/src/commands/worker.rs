//! One of the workers of `ptfuzz -j N`. It has the campaign's arguments, and is briefed on all that they do not fix.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use collafl_tables::Cache;
use forksrv::{Config, Program, Sandbox, SandboxKind, Target};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::fuzz::{Args, start_runner};
use crate::campaign::{Campaign, Settings, Source};
use crate::heap_checker::HeapChecker;
use crate::mutate::TokenSource;
use crate::output::{Handover, OutputFolder};
use crate::signals;
use crate::team::{Ending, Link, Message, Team};

/// Sets the workers' random seeds far apart.
const SEED_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Serialize, Deserialize)]
pub struct Briefing {
    folder: Handover,
    seeds: Vec<OsString>,
    dictionary: Vec<Box<[u8]>>,
    extension: Option<OsString>,
    random_seed: u64,
    program_hash: u64,
}

fn program_hash(target: &Target) -> Result<u64> {
    let program = Program::resolve(target)?;
    Ok(XxHash3_64::oneshot(&std::fs::read(program.root().on_host(program.path()))?))
}

impl Briefing {
    pub fn new(config: &Config, settings: Settings, folder: &OutputFolder) -> Result<Self> {
        Ok(Self {
            folder: folder.hand_over()?,
            seeds: settings.seeds.into_iter().map(OsString::from).collect(),
            dictionary: settings.search.tokens.of(TokenSource::Dictionary).into(),
            extension: config.target.extension.clone(),
            random_seed: settings.random_seed,
            program_hash: program_hash(&config.target)?,
        })
    }
}

/// Fails if the workers' targets would get in each other's way.
pub fn check_room_for_several(target: &Target) -> Result<()> {
    let option = if target.listen.is_some() { "the socket of --listen" } else { "the file of -f" };
    ensure!(
        target.listen.is_none() && target.input_path.is_none()
            || Sandbox::new(target)?.kind() == SandboxKind::Namespaces,
        "without a sandbox that has namespaces, all workers would use {option}; leave out -j or --no-sandbox, and see ptfuzz doctor"
    );
    Ok(())
}

/// The user's cache if it works, so that in any case tables are built once and lie in memory once.
pub fn cache_for_several(folder: &Path) -> Cache {
    Some(Cache::of_user())
        .filter(Cache::is_writable)
        .unwrap_or_else(|| Cache::in_folder(folder.join(".cache")))
}

pub fn run(args: &Args, link: &'static Link) -> Result<ExitCode> {
    let ending = work(args, link).unwrap_or_else(|error| Ending::Failed(format!("{error:#}")));
    link.send(&Message::Ended(ending))?;
    Ok(ExitCode::SUCCESS)
}

fn work(args: &Args, link: &'static Link) -> Result<Ending> {
    let interrupted = signals::catch_stop()?;
    let (mut team, seat) = Team::join(link)?;
    let briefing: Briefing = link.receive()?;
    team.give_way()?;
    if interrupted.load(Ordering::Relaxed) {
        return Ok(Ending::Interrupted);
    }
    let mut config = args.config();
    (config.cpu, config.target.extension) = (Some(seat.core), briefing.extension);
    // Its slots would mean other edges than the others' do.
    ensure!(
        seat.serial < seat.workers as u64 || program_hash(&config.target)? == briefing.program_hash,
        "the target has changed during the campaign; the same command resumes with the new one"
    );
    let (mut folder, legacy) = OutputFolder::take_over(briefing.folder, seat.number, config.target.clone());
    config.cache = cache_for_several(folder.instance());
    if let Some(log) = team.slot_log() {
        config.cache = config.cache.with_log(log);
    }
    // A replacement must not retrace the steps that killed its predecessor.
    let random_seed = briefing.random_seed.wrapping_add(SEED_STRIDE.wrapping_mul(seat.serial));
    let search = args.search.clone().with_dictionary(&briefing.dictionary, random_seed)?;
    let seeds = briefing.seeds.into_iter().map(PathBuf::from).collect();
    let settings =
        Settings { repeatable: false, ..args.settings(&config, seeds, search, random_seed, &interrupted) };

    let fuzz = || {
        let mut runner = start_runner(&config, &settings)?;
        let checker = HeapChecker::for_campaign(&config)?.ok();
        let sources = Vec::from_iter((seat.number == 0).then(|| Box::new(link) as Box<dyn Source>));
        let mut campaign = Campaign::new(settings, &mut runner, &mut folder, legacy, team)
            .with_sources(sources)
            .with_heap_checker(checker);
        campaign.run()?;
        Ok(if campaign.is_out_of_runs() { Ending::OutOfRuns } else { Ending::Done })
    };
    match fuzz() {
        Ok(_) if interrupted.load(Ordering::Relaxed) => Ok(Ending::Interrupted),
        ending => ending,
    }
}
