//! The files that a journal may touch, reached so that no link or race leads anywhere else.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags, Stat, StatVfsMountFlags};
use rustix::io::Errno;

use crate::sandbox::ShortPath;

/// A file's device and inode numbers.
pub(super) type FileId = (u64, u64);

/// An instance's whole view, or without namespaces its scratch directory.
pub(super) struct Tree {
    root: OwnedFd,
    /// Where the root is on the host, if the target sees the host's own files.
    host_path: Option<PathBuf>,
}

/// A name in a directory of the tree.
pub(super) struct Place<'a> {
    pub directory: OwnedFd,
    pub name: &'a OsStr,
}

/// A file of any type, held without being opened.
pub(super) struct Node {
    pub handle: OwnedFd,
    pub stat: Stat,
}

impl Tree {
    pub(super) fn open(pid: Pid, host_path: Option<&Path>) -> io::Result<Self> {
        let path = host_path.map_or_else(|| format!("/proc/{pid}/root").into(), Path::to_owned);
        let root = fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { root, host_path: host_path.map(Path::to_owned) })
    }

    /// The path in the tree for an absolute path of the target's, if it has one.
    pub(super) fn locate(&self, path: &Path) -> Option<PathBuf> {
        let Some(top) = &self.host_path else { return Some(path.to_owned()) };
        if path.parent() == Some(top) {
            return Some(Path::new("/").join(path.file_name()?));
        }
        let resolved = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        Some(Path::new("/").join(resolved.strip_prefix(top).ok()?))
    }

    pub(super) fn place<'a>(&self, path: &'a Path) -> io::Result<Place<'a>> {
        // A path that ends in no name is a directory, which "." then stands for.
        let (parent, name) = path.parent().zip(path.file_name()).unwrap_or((path, OsStr::new(".")));
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let open = || fs::openat2(&self.root, parent, flags, Mode::empty(), resolve);
        // A rename anywhere on the machine makes the kernel give up on a path with ".." in it.
        let settled = (0..16).map(|_| open()).find(|result| !matches!(result, Err(Errno::AGAIN)));
        Ok(Place { directory: settled.unwrap_or(Err(Errno::AGAIN))?, name })
    }
}

impl Place<'_> {
    /// What has this name now. A symbolic link is not followed.
    pub(super) fn node(&self) -> io::Result<Option<Node>> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match fs::openat(&self.directory, self.name, flags, Mode::empty()) {
            Ok(handle) => Ok(Some(Node::new(handle)?)),
            Err(Errno::NOENT) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl Node {
    pub(super) fn new(handle: OwnedFd) -> io::Result<Self> {
        Ok(Self { stat: fs::fstat(&handle)?, handle })
    }

    pub(super) fn id(&self) -> FileId {
        (self.stat.st_dev, self.stat.st_ino)
    }

    pub(super) fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    /// True of all that the view shows of the host directly, `/proc` and the devices included.
    pub(super) fn is_read_only(&self) -> bool {
        fs::fstatvfs(&self.handle).map_or(true, |mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY))
    }

    /// Opens a regular file, and nothing that could block or be the host's.
    pub(super) fn open(&self, access: OFlags) -> io::Result<File> {
        if self.file_type() != FileType::RegularFile || self.is_read_only() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // Without NONBLOCK, a lease that the target holds would stall the fuzzer.
        let flags = access | OFlags::CLOEXEC | OFlags::NONBLOCK;
        Ok(fs::open(ShortPath::of_descriptor(&self.handle).as_c_str(), flags, Mode::empty())?.into())
    }

    pub(super) fn set_mode(&self, mode: u32) -> io::Result<()> {
        Ok(fs::chmod(ShortPath::of_descriptor(&self.handle).as_c_str(), Mode::from_raw_mode(mode))?)
    }
}
