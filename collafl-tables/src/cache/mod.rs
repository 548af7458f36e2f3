//! The disk cache: a table for each module, and a log for each program.
//!
//! Nothing here can fail a campaign. What cannot be read is built again, and what cannot be written stays in memory.

mod evict;
mod log;
mod record;

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

pub(crate) use self::log::Log;
pub(crate) use self::record::Record;
use crate::mapped::map_file;
use crate::table::{ContentHash, Table};

/// Part of every entry's name. Raise it when a format changes, or what recovery or the solver makes of a file.
const VERSION: u32 = 3;
const TABLES: &str = "tables";
const PROGRAMS: &str = "programs";

/// Where tables and run-time edges are kept between processes.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: Option<PathBuf>,
    private_log: Option<PathBuf>,
}

impl Default for Cache {
    fn default() -> Self {
        Self::of_user()
    }
}

impl Cache {
    /// The user's cache: `$XDG_CACHE_HOME/ptfuzz`, or else `~/.cache/ptfuzz`.
    pub fn of_user() -> Self {
        let configured =
            std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let parent = configured.or_else(|| Some(std::env::home_dir()?.join(".cache")));
        Self { folder: parent.map(|parent| parent.join("ptfuzz")), private_log: None }
    }

    /// A cache in `folder`, which is created when needed.
    pub fn in_folder(folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), private_log: None }
    }

    /// Keeps run-time edges in `file`, which exists and serves one program. Maps that share it agree on their slots
    /// whatever becomes of the folder, but not with others.
    pub fn with_log(self, file: PathBuf) -> Self {
        Self { private_log: Some(file), ..self }
    }

    /// Whether tables can be stored.
    pub fn is_writable(&self) -> bool {
        self.shelf(TABLES).and_then(tempfile::tempfile_in).is_ok()
    }

    pub(crate) fn table(&self, content: ContentHash) -> Option<Table> {
        let path = self.folder.as_ref()?.join(TABLES).join(entry_name(content));
        let table = Table::from_file(map_file(&path).ok()?, content)?;
        if let Ok(file) = File::open(&path) {
            mark_used(&file);
        }
        Some(table)
    }

    pub(crate) fn store_table(&self, content: ContentHash, table: &Table) {
        let stored = self.shelf(TABLES).and_then(|shelf| {
            evict::make_room(&shelf, evict::TABLE_LIMITS);
            // No fsync: the checksum exposes a file that a power cut left incomplete.
            let mut file = tempfile::NamedTempFile::new_in(&shelf)?;
            file.write_all(table.bytes())?;
            file.persist(shelf.join(entry_name(content)))?;
            Ok(())
        });
        if let Err(error) = stored {
            tracing::debug!("a table is not cached and will be built again next time: {error}");
        }
    }

    /// The log of the program that `program` names, or `None` after a warning.
    pub(crate) fn log(&self, program: ContentHash) -> Option<Log> {
        let in_folder = || {
            self.shelf(PROGRAMS).and_then(|shelf| {
                let folder = shelf.join(entry_name(program));
                if !folder.exists() {
                    evict::make_room(&shelf, evict::PROGRAM_LIMITS);
                }
                Log::open(&folder)
            })
        };
        let opened = self.private_log.as_deref().map_or_else(in_folder, Log::open_file);
        opened.inspect_err(|error| self.warn_unshared(error)).ok()
    }

    pub(crate) fn warn_unshared(&self, error: &io::Error) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if HAS_WARNED.swap(true, Ordering::Relaxed) {
            return;
        }
        let folder = self.folder.as_deref().unwrap_or(Path::new("~/.cache/ptfuzz"));
        tracing::warn!(
            "cannot use the cache in {folder:?}: {error}; carrying on in memory, so slot numbers may differ from \
             those of other ptfuzz processes. XDG_CACHE_HOME chooses another folder"
        );
    }

    fn shelf(&self, name: &str) -> io::Result<PathBuf> {
        let shelf =
            self.folder.as_ref().ok_or_else(|| io::Error::other("there is no home folder"))?.join(name);
        create_private(&shelf)?;
        Ok(shelf)
    }
}

fn entry_name(content: ContentHash) -> String {
    format!("v{VERSION}-{}", content.file_name())
}

fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Eviction goes by modification time, as access times are often switched off.
fn mark_used(entry: &File) {
    // A read-only cache refuses this, and evicts nothing either.
    let _ = entry.set_modified(SystemTime::now());
}
