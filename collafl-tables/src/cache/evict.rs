//! Keeps the cache bounded by removing what was used longest ago.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::log::LOG_FILE;

/// What one shelf of the cache may hold before a new entry is added.
#[derive(Clone, Copy)]
pub struct Limits {
    bytes: u64,
    /// Also bounds the time that looking through the shelf takes.
    entries: usize,
}

pub const TABLE_LIMITS: Limits = Limits { bytes: 512 << 20, entries: 2048 };
pub const PROGRAM_LIMITS: Limits = Limits { bytes: 256 << 20, entries: 2048 };

struct Entry {
    path: PathBuf,
    bytes: u64,
    used: SystemTime,
}

impl Entry {
    /// An entry is a table's file or a program's folder.
    fn read(entry: fs::DirEntry) -> io::Result<Self> {
        let (path, metadata) = (entry.path(), entry.metadata()?);
        let log_size = || fs::metadata(path.join(LOG_FILE)).map_or(0, |log| log.len());
        let bytes = if metadata.is_dir() { log_size() } else { metadata.len() };
        Ok(Self { path, bytes, used: metadata.modified()? })
    }

    fn remove_unless_in_use(&self) -> io::Result<()> {
        if !self.path.is_dir() {
            // Whoever has a table mapped keeps it.
            return fs::remove_file(&self.path);
        }
        let folder = File::open(&self.path)?;
        folder.try_lock()?;
        fs::remove_dir_all(&self.path)
    }
}

/// Removes the oldest entries beyond the limits, those of other versions and abandoned temporary files included.
pub fn make_room(shelf: &Path, limits: Limits) {
    let Ok(listing) = fs::read_dir(shelf) else { return };
    let mut entries: Vec<_> = listing.flatten().flat_map(Entry::read).collect();
    entries.sort_by_key(|entry| Reverse(entry.used));
    let mut bytes = 0u64;
    for (newer, entry) in entries.iter().enumerate() {
        bytes = bytes.saturating_add(entry.bytes);
        if bytes > limits.bytes || newer >= limits.entries {
            // What cannot go now is tried again next time.
            let _ = entry.remove_unless_in_use();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::Log;
    use super::*;

    fn set_age(path: &Path, hours: u64) {
        File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_hours(hours)).unwrap();
    }

    #[test]
    fn the_oldest_tables_go_when_either_limit_is_passed() {
        for limits in [Limits { bytes: 25, entries: 9 }, Limits { bytes: 999, entries: 2 }] {
            let shelf = tempfile::tempdir().unwrap();
            let paths = [3, 1, 4, 2].map(|hours| {
                let path = shelf.path().join(hours.to_string());
                fs::write(&path, [0; 10]).unwrap();
                set_age(&path, hours);
                path
            });
            make_room(shelf.path(), limits);
            assert_eq!(paths.map(|path| path.exists()), [false, true, false, true]);
        }
    }

    #[test]
    fn a_log_in_use_stays() {
        let shelf = tempfile::tempdir().unwrap();
        let [used, idle] = ["used", "idle"].map(|name| shelf.path().join(name));
        let _log = Log::open(&used).unwrap();
        drop(Log::open(&idle).unwrap());
        make_room(shelf.path(), Limits { bytes: 0, entries: 0 });
        assert_eq!((used.exists(), idle.exists()), (true, false));
    }
}
