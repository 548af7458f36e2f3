//! From a path to a table, through the cache.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, panic, thread};

use memmap2::Mmap;

use crate::elf::Image;
use crate::mapped::map_file;
use crate::recover::recover;
use crate::table::{ContentHash, Table};
use crate::{Cache, Error};

/// A module that this process has read.
pub struct Loaded {
    pub path: PathBuf,
    pub name: String,
    pub content: ContentHash,
    pub table: Table,
}

pub fn map_module(path: &Path) -> Result<Mmap, Error> {
    map_file(path).map_err(|cause| Error::Unreadable { path: path.into(), cause })
}

pub fn parse_module<'a>(path: &Path, file: &'a [u8]) -> Result<Image<'a>, Error> {
    Image::parse(file).map_err(|flaw| Error::Unusable { path: path.into(), flaw })
}

pub fn load(path: &Path, cache: &Cache) -> Result<Loaded, Error> {
    let file = map_module(path)?;
    let image = parse_module(path, &file)?;
    let content = ContentHash::of(&file);
    let table = cache.table(content).unwrap_or_else(|| {
        let table = Table::build(&recover(&image), content);
        cache.store_table(content, &table);
        // The mapped copy is shared with other processes, and its unused pages cost nothing.
        cache.table(content).unwrap_or(table)
    });
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Ok(Loaded { path: path.into(), name, content, table })
}

/// Loads modules on all cores. Every thread has ended on return, so the caller may fork.
pub fn load_all(paths: &[&Path], cache: &Cache) -> Result<Vec<Loaded>, Error> {
    // The largest first, so that no core is left alone with it at the end.
    let mut order: Vec<_> = (0..paths.len()).collect();
    order.sort_by_cached_key(|&index| Reverse(fs::metadata(paths[index]).map_or(0, |file| file.len())));
    let next = AtomicUsize::new(0);
    let work = || -> Vec<_> {
        let claimed = std::iter::from_fn(|| order.get(next.fetch_add(1, Ordering::Relaxed)));
        claimed.map(|&index| (index, load(paths[index], cache))).collect()
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(paths.len());
    let mut results = thread::scope(|scope| {
        // A thread that cannot be started leaves its share to the others.
        let others: Vec<_> =
            (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)).collect();
        let mut results = work();
        for other in others {
            results.extend(other.join().unwrap_or_else(|payload| panic::resume_unwind(payload)));
        }
        results
    });
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}
