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
    pub(crate) fn inside(&self, path: &Path) -> Option<PathBuf> {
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

    /// Where the host has what the target finds at any `path`.
    pub(crate) fn find(&self, path: &Path) -> Option<PathBuf> {
        self.resolve(path).ok().map(|path| self.on_host(&path))
    }
}
