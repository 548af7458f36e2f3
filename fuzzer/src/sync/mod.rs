//! Shares finds with other fuzzers. `docs/fleet.md` describes it for users.

mod gaps;
mod neighbours;
mod watcher;

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use forksrv::MAX_INPUT_LEN;

use crate::campaign::Source;
use crate::output::{INSTANCE, OutputFolder};
use crate::text;

const MAX_NAME: usize = 50;

#[derive(clap::Args)]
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
}

fn parse_name(name: &str) -> Result<String, String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    let is_valid = (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(is_allowed);
    is_valid.then(|| name.into()).ok_or(format!("expected up to {MAX_NAME} letters, digits, _ and -"))
}

impl SyncOptions {
    fn name(&self) -> Option<&str> {
        self.main.as_deref().or(self.secondary.as_deref())
    }

    /// The name of the campaign's folder within the output folder.
    pub fn instance(&self) -> &str {
        self.name().unwrap_or(INSTANCE)
    }

    /// The fuzzers on this machine. Of several workers in one folder, only one may call this.
    pub fn neighbours(&self, folder: &mut OutputFolder) -> Result<Box<dyn Source>> {
        for path in &self.foreign {
            ensure!(path.is_dir() || !path.exists(), "-F {} is not a folder", text::path(path));
        }
        let (is_main, is_named) = (self.main.is_some(), self.name().is_some());
        Ok(Box::new(neighbours::Neighbours::join(folder, is_main, is_named, &self.foreign)?))
    }
}

/// A file that somebody else may be changing. `None` unless it is a regular file of a size that an input can have.
fn read_shared(path: &Path) -> Option<Vec<u8>> {
    // A FIFO must not hold us up.
    let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path).ok()?;
    file.metadata().ok().filter(|status| status.is_file() && status.len() <= MAX_INPUT_LEN as u64)?;
    let mut bytes = Vec::new();
    file.take(MAX_INPUT_LEN as u64).read_to_end(&mut bytes).ok().filter(|&len| len > 0).map(|_| bytes)
}
