//! The folder that a target sees as `/`.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};

use crate::printable::printable_path;
use crate::sandbox::ShortPath;
use crate::{Error, Target};

/// The host's own root, or the folder given with `--rootfs`.
#[derive(Clone, Debug)]
pub struct Root(PathBuf);

impl Root {
    pub(crate) fn of(target: &Target) -> Result<Self, Error> {
        let given = target.rootfs.as_deref().unwrap_or(Path::new("/"));
        let folder = given.canonicalize().ok().filter(|folder| folder.is_dir());
        folder.map(Self).ok_or_else(|| Error::BadRootfs(printable_path(given)))
    }

    pub(crate) fn is_hosts(&self) -> bool {
        self.0 == Path::new("/")
    }

    /// Where the host has the target's `path`, which must be absolute and free of symbolic links.
    pub fn on_host(&self, path: &Path) -> PathBuf {
        self.0.components().chain(path.components().skip(1)).collect()
    }

    /// The target's name for the host's `path`, if that lies within.
    pub fn inside(&self, path: &Path) -> Option<PathBuf> {
        path.strip_prefix(&self.0)
            .ok()
            .map(|rest| Path::new("/").components().chain(rest.components()).collect())
    }

    /// The target's `path` made absolute, with links followed as the target would follow them.
    pub(crate) fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        if self.is_hosts() {
            return path.canonicalize();
        }
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let file =
            openat2(open(&self.0, flags, Mode::empty())?, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
        let on_host = std::fs::read_link(&*ShortPath::of_descriptor(&file).as_c_str().to_string_lossy())?;
        self.inside(&on_host).ok_or(io::ErrorKind::NotFound.into())
    }

    /// As [`Self::resolve`], for a file that the view may add: only the part of its directory that exists is
    /// resolved. `None` if that is no directory, or one that the view fills itself.
    pub(crate) fn resolve_new(&self, path: &Path) -> Option<PathBuf> {
        let path = if self.is_hosts() { std::path::absolute(path).ok()? } else { Path::new("/").join(path) };
        let is_directory = |path: &Path| self.find(path).is_some_and(|found| found.is_dir());
        let exists = |part: &&Path| self.on_host(part).symlink_metadata().is_ok() || is_directory(part);
        let existing = path.ancestors().skip(1).find(exists).filter(|part| is_directory(part))?;
        let rest = path.strip_prefix(existing).ok().filter(|rest| rest.iter().all(|name| name != ".."))?;
        let path = self.resolve(existing).ok()?.join(rest);
        let reserved = ["/proc", "/sys", "/dev"].iter().any(|top| path.starts_with(top));
        (!reserved || path.starts_with("/dev/shm")).then_some(path)
    }

    /// Where the host has what the target finds at any `path`.
    pub fn find(&self, path: &Path) -> Option<PathBuf> {
        self.resolve(path).ok().map(|path| self.on_host(&path))
    }
}
