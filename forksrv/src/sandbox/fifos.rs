//! Keeps a target under Landlock from draining the host's FIFOs.
//!
//! Landlock cannot tell a FIFO from a file, so the rules for reading are laid around those that are found.

use std::collections::{BTreeSet, VecDeque};
use std::fs::DirEntry;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

/// Where programs usually put them.
const USUAL_PLACES: [&str; 5] = ["/run", "/tmp", "/var/tmp", "/var/spool", "/dev/shm"];
/// The most entries that are looked at below one place, the shallowest first.
const MAX_ENTRIES: usize = 4096;

fn entries(directory: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    directory.read_dir().into_iter().flatten().flatten()
}

/// Trees and files that hold all but `/dev` and the FIFOs near `places` and the usual ones.
pub(super) fn readable_paths(places: &[PathBuf]) -> Vec<PathBuf> {
    let places: BTreeSet<_> = USUAL_PLACES.iter().map(PathBuf::from).chain(places.iter().cloned()).collect();
    let barred: BTreeSet<_> = places.into_iter().flat_map(fifos_below).chain(["/dev".into()]).collect();
    let on_the_way: BTreeSet<_> = barred.iter().flat_map(|path| path.ancestors()).collect();
    let split = on_the_way.iter().filter(|directory| !barred.contains(**directory));
    // A rule for a symbolic link would be for all that it leads to.
    let beside = split.flat_map(|directory| entries(directory));
    let paths = beside.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_file()));
    let paths = paths.map(|entry| entry.path()).chain(["/dev/shm".into()]);
    paths.filter(|path| !on_the_way.contains(&**path)).collect()
}

fn fifos_below(place: PathBuf) -> Vec<PathBuf> {
    let (mut waiting, mut fifos, mut budget) = (VecDeque::from([place]), Vec::new(), MAX_ENTRIES);
    while let Some(directory) = waiting.pop_front().filter(|_| budget > 0) {
        for entry in entries(&directory) {
            budget = budget.saturating_sub(1);
            match entry.file_type() {
                Ok(kind) if kind.is_fifo() => fifos.push(entry.path()),
                Ok(kind) if kind.is_dir() => waiting.push_back(entry.path()),
                _ => {}
            }
        }
    }
    fifos
}
