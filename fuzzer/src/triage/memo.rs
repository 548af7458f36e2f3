//! Remembers which bug each input has, for as long as the target stays the same.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use forksrv::{Bug, Program, Target};
use serde::{Deserialize, Serialize};

use crate::{files, text};

const FILE: &str = "known.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Memo {
    target: String,
    /// By the input's [`digest`]. `None` if it has no bug.
    bugs: HashMap<String, Option<String>>,
}

pub fn digest(bytes: &[u8]) -> String {
    format!("{:032x}", twox_hash::XxHash3_128::oneshot(bytes))
}

/// Changes with the options, the program, its libraries, the files that its arguments name, and ptfuzz itself.
fn fingerprint(target: &Target) -> Result<String> {
    let program = Program::resolve(target)?;
    let path = program.root().on_host(program.path());
    let mut files = collafl_tables::needed_libraries(&path).unwrap_or_default();
    let values = target.env.iter().flat_map(|(_, value)| std::env::split_paths(value));
    files.extend(
        target.args.iter().map(PathBuf::from).chain(values).filter_map(|it| program.root().find(&it)),
    );
    // A folder in `LD_LIBRARY_PATH` stands for the libraries in it.
    let listed = files.iter().filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
    let libraries =
        Vec::from_iter(listed.map(|entry| entry.path()).filter(|it| text::path(it).contains(".so")));
    files.extend(libraries.into_iter().chain([path, "/proc/self/exe".into()]));
    let files = files.iter().filter_map(|file| file.metadata().ok()).filter(fs::Metadata::is_file);
    let mut versions = Vec::from_iter(files.map(|file| (file.len(), file.mtime(), file.mtime_nsec())));
    versions.sort_unstable();
    Ok(digest(format!("{target:?}{versions:?}").as_bytes()))
}

impl Memo {
    /// Empty if `folder` has none, or one for another target.
    pub fn load(folder: &Path, target: &Target) -> Result<Self> {
        let target = fingerprint(target)?;
        let saved =
            fs::read(folder.join(FILE)).ok().and_then(|bytes| serde_json::from_slice::<Self>(&bytes).ok());
        Ok(saved.filter(|memo| memo.target == target).unwrap_or(Self { target, bugs: HashMap::new() }))
    }

    pub fn save(&self, folder: &Path) -> io::Result<()> {
        files::replace(&folder.join(FILE), &serde_json::to_vec(self)?)
    }

    /// `None` if the input is unknown.
    pub fn bug_of(&self, digest: &str) -> Option<Option<Bug>> {
        self.bugs.get(digest).map(|bug| bug.clone().map(Bug))
    }

    pub fn note(&mut self, digest: String, bug: Option<Bug>) {
        self.bugs.insert(digest, bug.map(|bug| bug.0));
    }
}
