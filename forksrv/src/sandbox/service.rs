//! What the view changes for a daemon: it may write where services do, and meets no trace of the real one.

use std::collections::{BTreeSet, VecDeque};
use std::fs::FileType;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::command::path_in;
use crate::{Program, Root, Target};

const RUNTIME: &str = "/run";
const LOGS: &str = "/var/log";
/// Where services write, each with how many levels of directories beneath it are theirs too.
const PLACES: [(&str, usize); 6] =
    [(RUNTIME, 2), (LOGS, 2), ("/var/lib", 2), ("/var/cache", 2), ("/var/spool", 2), ("/tmp", 0)];
/// The most entries that are looked at in one directory.
const MAX_ENTRIES: usize = 4096;
/// The most directories that are entered below one place, the shallowest first. Each may cost every launch a step.
const MAX_DIRECTORIES: usize = 256;

/// Paths of the target's, absolute and free of symbolic links. Empty for a target that is no daemon.
#[derive(Clone, Debug, Default)]
pub(super) struct ServiceFiles {
    /// Directories that the target may write to, whether or not the user may, and whether or not they exist.
    pub writable: BTreeSet<PathBuf>,
    /// Those of them that the user cannot enter. They appear empty.
    pub closed: BTreeSet<PathBuf>,
    /// Files that the target does not see, and so can make anew.
    pub hidden: BTreeSet<PathBuf>,
}

impl ServiceFiles {
    pub(super) fn survey(target: &Target, program: &Program) -> Self {
        let mut files = Self::default();
        let Some(listen) = &target.listen else { return files };
        let root = program.root();
        for (place, depth) in PLACES {
            files.survey_place(root, place, depth);
        }
        // The service manager would have made these: /run/redis for redis-server.
        let name = Path::new(&target.program).file_name().unwrap_or_default().to_string_lossy();
        for name in [&name, name.split('-').next().unwrap_or_default()] {
            files.writable.extend(
                root.resolve_new(&Path::new(RUNTIME).join(name)).filter(|path| {
                    root.on_host(path).symlink_metadata().map_or(true, |found| found.is_dir())
                }),
            );
        }
        let pid_files = target.args.iter().map(|arg| path_in(arg)).filter(|path| is_pid_file(path));
        for path in pid_files.filter(|path| path.is_absolute()).chain(listen.file()) {
            let Some(path) = root.resolve_new(path) else { continue };
            files.writable.extend(path.parent().map(Path::to_owned));
            if root.on_host(&path).symlink_metadata().is_ok_and(|found| !found.is_dir()) {
                files.hidden.insert(path);
            }
        }
        files
    }

    fn survey_place(&mut self, root: &Root, place: &str, depth: usize) {
        let top = root.resolve(place.as_ref()).ok().or_else(|| root.resolve_new(place.as_ref()));
        let mut waiting = VecDeque::from_iter(top.map(|path| (path, depth)));
        for _ in 0..MAX_DIRECTORIES {
            let Some((directory, depth)) = waiting.pop_front() else { return };
            let real = root.on_host(&directory);
            // Root's target can write everywhere as it is, and finds each directory with its real owner.
            if !rustix::process::geteuid().is_root() || !real.exists() {
                self.writable.insert(directory.clone());
            }
            if access(&real, Access::READ_OK | Access::EXEC_OK) == Err(rustix::io::Errno::ACCESS) {
                self.closed.insert(directory);
                continue;
            }
            for entry in real.read_dir().into_iter().flatten().flatten().take(MAX_ENTRIES) {
                let path = directory.join(entry.file_name());
                match entry.file_type() {
                    Ok(kind) if kind.is_dir() && depth > 0 => waiting.push_back((path, depth - 1)),
                    Ok(kind) if is_in_the_way(place, &entry.path(), kind) => drop(self.hidden.insert(path)),
                    _ => {}
                }
            }
        }
    }
}

fn is_pid_file(path: &Path) -> bool {
    path.extension().or(path.file_name()).is_some_and(|ending| ending == "pid")
}

/// Whether the host's file `real` could keep a daemon from starting.
fn is_in_the_way(place: &str, real: &Path, kind: FileType) -> bool {
    let is_claim = is_pid_file(real) || place == RUNTIME && real.extension().is_some_and(|end| end == "lock");
    let is_closed_log = || place == LOGS && access(real, Access::WRITE_OK).is_err();
    kind.is_socket() || kind.is_file() && (is_claim || is_closed_log())
}
