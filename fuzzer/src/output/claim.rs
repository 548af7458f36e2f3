//! Decides whether a folder may be used, and locks it.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::{INSTANCE, TEMPORARY, write_atomically};
use crate::text;

pub const FORMAT_FILE: &str = "ptfuzz_format";
const FORMAT: &str = "1\n";
/// A killed fuzzer's children can hold its lock a moment longer than it lived.
const LOCK_ATTEMPTS: u32 = 25;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

/// Makes `instance`, a folder in `root`, ours until the returned file is closed.
pub fn claim(root: &Path, instance: &Path) -> Result<File> {
    let name = text::path(instance);
    if !instance.exists() {
        ensure!(
            !root.join(FORMAT_FILE).exists(),
            "{} is the inside of an output folder; to resume that campaign, give -o the folder above it",
            text::path(root),
        );
        // Beside a named instance, other fuzzers may be starting that have no queue yet.
        let has_name = !instance.ends_with(INSTANCE);
        let is_instance = |path: &Path| path.join("queue").is_dir() || has_name && path.is_dir();
        let is_stranger = |path: &Path| !is_instance(path) && !path.ends_with("lost+found");
        let is_hidden = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
        let entries = fs::read_dir(root).into_iter().flatten().flatten();
        let mut paths = entries.filter(|entry| !is_hidden(entry)).map(|entry| entry.path());
        // A second fuzzer may be creating the instance just now; the lock settles that.
        if let Some(stranger) = paths.find(|path| path != instance && is_stranger(path)) {
            return occupied(root, &stranger);
        }
    }
    let lock = fs::create_dir_all(instance)
        .and_then(|()| File::open(instance))
        .with_context(|| format!("cannot create {name}; choose another folder with -o"))?;
    for attempt in 1.. {
        match lock.try_lock() {
            Ok(()) => break,
            Err(TryLockError::WouldBlock) if attempt < LOCK_ATTEMPTS => std::thread::sleep(LOCK_PAUSE),
            Err(TryLockError::WouldBlock) => {
                bail!(
                    "another fuzzer is running in {name}; stop it, or choose another folder with -o or name with -S"
                )
            }
            Err(TryLockError::Error(error)) => {
                return Err(error).context(format!("cannot lock {name}; choose a local folder with -o"));
            }
        }
    }

    let format_file = instance.join(FORMAT_FILE);
    if let Ok(format) = fs::read(&format_file) {
        ensure!(
            format == FORMAT.as_bytes(),
            "{name} was written by another version of ptfuzz; pass its queue to -i, and a new folder to -o"
        );
    } else if let Some(entry) = fs::read_dir(instance)?.flatten().find(|entry| entry.file_name() != TEMPORARY)
    {
        return occupied(instance, &entry.path());
    } else {
        write_atomically(&instance.join(TEMPORARY), &format_file, FORMAT.as_bytes(), true)?;
    }
    Ok(lock)
}

fn occupied(folder: &Path, stranger: &Path) -> Result<File> {
    bail!(
        "{} holds something other than a ptfuzz campaign ({}) and was left as it is; \
         choose a new or empty folder with -o",
        text::path(folder),
        text::path(stranger.file_name().unwrap_or_default()),
    )
}
