//! The folders in which a campaign keeps inputs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{FILLER_SUFFIX, id_of};
use crate::text;

/// A folder of numbered inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shelf {
    Queue,
    Crashes,
    /// Crashed under the fuzzer, but not in a new process.
    Unconfirmed,
    Hangs,
    /// Ended by `SIGKILL`: took too much of the machine, or took the fork server with it.
    Killed,
    /// Have a heap error under the guarded allocator, and do not crash without it.
    MemoryErrors,
}

impl Shelf {
    pub const ALL: [Self; 6] =
        [Self::Queue, Self::Crashes, Self::MemoryErrors, Self::Unconfirmed, Self::Hangs, Self::Killed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Queue => "queue",
            Self::Crashes => "crashes",
            Self::Unconfirmed => "unconfirmed",
            Self::Hangs => "hangs",
            Self::Killed => "killed",
            Self::MemoryErrors => "memory-errors",
        }
    }

    pub(super) fn capacity(self) -> usize {
        match self {
            Self::Queue => usize::MAX,
            Self::Crashes | Self::MemoryErrors => 10_000,
            Self::Unconfirmed | Self::Hangs | Self::Killed => 500,
        }
    }

    /// Its inputs in the folder `instance`: those with no id, then the others by id.
    pub(super) fn files_in(self, instance: &Path) -> Result<Vec<PathBuf>> {
        let folder = instance.join(self.name());
        let unreadable = || format!("cannot read {}", text::path(&folder));
        let mut files = Vec::new();
        for entry in fs::read_dir(&folder).with_context(unreadable)? {
            let entry = entry.with_context(unreadable)?;
            let (name, path) = (entry.file_name(), entry.path());
            // The listing gives the type, so only a link costs a system call.
            let is_file = entry.file_type().is_ok_and(|kind| kind.is_file()) || path.is_file();
            if is_file && name != "README.txt" && !name.as_encoded_bytes().ends_with(FILLER_SUFFIX.as_bytes())
            {
                files.push((id_of(name.as_ref()), path));
            }
        }
        files.sort_unstable();
        Ok(files.into_iter().map(|(_, path)| path).collect())
    }
}
