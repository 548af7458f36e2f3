//! Shares finds with other fuzzers. `docs/fleet.md` describes it for users.

mod gaps;
mod neighbours;
mod store;
mod watcher;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use forksrv::MAX_INPUT_LEN;
use neighbours::Neighbours;
use nix::sched::CpuSet;
use store::{Address, Description, Plan};
pub use store::{Store, Survey};

use crate::campaign::{Settings, Source};
use crate::output::{INSTANCE, OutputFolder, Recipe};
use crate::{cpu, files, text};

const MAX_NAME: usize = 50;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Sharing finds")]
pub struct SyncOptions {
    /// Run in OUT/NAME as the main instance, whose queue AFL++'s secondaries read
    #[arg(short = 'M', value_name = "NAME", value_parser = parse_name, conflicts_with = "secondary")]
    main: Option<String>,
    /// Run in OUT/NAME as a secondary instance
    #[arg(short = 'S', value_name = "NAME", value_parser = parse_name)]
    secondary: Option<String>,
    /// Also take in the files that appear in another fuzzer's corpus (repeatable)
    #[arg(short = 'F', value_name = "DIR")]
    foreign: Vec<PathBuf>,
    /// Share inputs and findings with other hosts, through s3://BUCKET/PREFIX, gs://…, az://… or a folder
    // Not parsed here, since clap would print a bad value with the credentials in it.
    #[arg(long = "sync", value_name = "URL")]
    store: Option<OsString>,
    /// The time between two syncs with the store; a finding goes up within a tenth of it
    #[arg(long = "sync-every", value_name = "SECONDS", default_value = "60", value_parser = parse_period)]
    #[arg(requires = "store")]
    period: Duration,
}

fn parse_name(name: &str) -> Result<String, String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    let is_valid = (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(is_allowed);
    is_valid.then(|| name.into()).ok_or(format!("expected up to {MAX_NAME} letters, digits, _ and -"))
}

fn parse_period(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected from 0.1 to 86400 seconds")
}

type Sources = Vec<Box<dyn Source>>;

/// With whom a campaign shares its finds.
pub struct Sharing {
    options: SyncOptions,
    address: Option<Address>,
    /// As they were before the campaign pinned itself.
    allowed_cores: CpuSet,
}

impl Sharing {
    /// This wipes a store's credentials from the process, so it comes before any thread or target is started.
    pub fn prepare(mut options: SyncOptions) -> Result<Self> {
        let address = options.store.take().map(|url| Address::take(&url)).transpose()?;
        for path in &options.foreign {
            ensure!(path.is_dir() || !path.exists(), "-F {} is not a folder", text::path(path));
        }
        Ok(Self { options, address, allowed_cores: cpu::allowed() })
    }

    fn name(&self) -> Option<&str> {
        self.options.main.as_deref().or(self.options.secondary.as_deref())
    }

    /// The name of the campaign's folder within the output folder.
    pub fn instance(&self) -> &str {
        self.name().unwrap_or(INSTANCE)
    }

    /// Returns the campaign's sources, and the store to finish after it. What goes out is whatever appears in
    /// `folder`, whoever saves it, so of several workers there only one calls this.
    pub fn start(
        &self,
        folder: &mut OutputFolder,
        recipe: &Recipe,
        settings: &Settings,
    ) -> Result<(Sources, Option<Store>)> {
        let SyncOptions { main, foreign, period, .. } = &self.options;
        let neighbours = Box::new(Neighbours::join(folder, main.is_some(), self.name().is_some(), foreign)?);
        let Some(address) = self.address.clone() else { return Ok((vec![neighbours], None)) };
        // If that leaves no core, the kernel refuses, and the thread stays on ours.
        let mut cores = self.allowed_cores;
        settings.cpu.map(|own| cores.unset(own)).transpose()?;
        let plan = Plan {
            instance: folder.instance().into(),
            seeds: settings.seeds.clone(),
            description: Description::new(folder, recipe, settings.time_limit.ceiling()),
            period: *period,
            cores,
        };
        let (store, inbox) = Store::start(address, plan)?;
        Ok((vec![neighbours, Box::new(inbox)], Some(store)))
    }
}

/// A file that somebody else may be changing. `None` unless it is a regular file of a size that an input can have.
fn read_shared(path: &Path) -> Option<Vec<u8>> {
    let (bytes, len) = files::read_start(path, MAX_INPUT_LEN).ok()?;
    (!bytes.is_empty() && len <= MAX_INPUT_LEN as u64).then_some(bytes)
}
