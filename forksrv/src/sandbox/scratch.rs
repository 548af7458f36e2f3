//! The directory that holds an instance's input and temporary files.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, chmod, fstat, openat, renameat, unlinkat};

use super::command::c_string;
use super::sys::{ShortPath, each_entry};
use crate::Error;

/// The path reaches the target's stack, so it is the same in every campaign.
pub(super) const IN_VIEW: &str = "/ptfuzz-scratch";
/// Bounds the stack and the descriptors that removing a tree takes.
pub(super) const MAX_DEPTH: usize = 200;
/// The most that a target can write to the layer, and again to its scratch space.
pub(super) const WRITABLE_BYTES: usize = 256 << 20;
pub(super) const WRITABLE_FILES: usize = 1 << 16;
pub(super) const SCRATCH_BYTES: usize = WRITABLE_BYTES + crate::MAX_INPUT_LEN;

pub(super) enum Scratch {
    /// A tmpfs in the instance's mount namespace.
    InView,
    /// A directory of the host, with a name of fixed length. It is removed on drop.
    OnHost(PathBuf),
}

impl Scratch {
    /// Makes a directory with an empty file called `input` in it.
    pub(super) fn on_host(input: &Path) -> Result<Self, Error> {
        let create = || -> io::Result<Self> {
            let mut builder = tempfile::Builder::new();
            builder.prefix("ptfuzz-").permissions(fs::Permissions::from_mode(0o700));
            let directory = builder.tempdir_in("/dev/shm").or_else(|_| builder.tempdir())?;
            let scratch = Self::OnHost(directory.keep().canonicalize()?);
            fs::create_dir(scratch.temporary())?;
            fs::File::create_new(scratch.path().join(input))?;
            Ok(scratch)
        };
        create().map_err(Error::setup("make a scratch directory in /dev/shm or TMPDIR"))
    }

    pub(super) fn path(&self) -> &Path {
        match self {
            Self::InView => Path::new(IN_VIEW),
            Self::OnHost(path) => path,
        }
    }

    pub(super) fn host_path(&self) -> Option<&Path> {
        matches!(self, Self::OnHost(_)).then(|| self.path())
    }

    /// The target's `TMPDIR`.
    pub(super) fn temporary(&self) -> PathBuf {
        self.path().join("tmp.d")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(Ok(path)) = self.host_path().map(c_string) {
            remove_tree(&path);
        }
    }
}

/// Removes all that it can, whatever the modes, and follows no link. Init calls it, so it does not allocate.
pub(super) fn remove_tree(path: &CStr) {
    while remove(CWD, path, None, MAX_DEPTH) == Ok(true) {}
}

/// A directory that lies too deep is moved up to `top`, for another pass. Tells whether one was.
fn remove(
    parent: BorrowedFd,
    name: &CStr,
    top: Option<BorrowedFd>,
    depth_left: usize,
) -> rustix::io::Result<bool> {
    if unlinkat(parent, name, AtFlags::empty()).is_ok() {
        return Ok(false);
    }
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let handle = openat(parent, name, flags | OFlags::PATH, Mode::empty())?;
    chmod(ShortPath::of_descriptor(&handle).as_c_str(), Mode::RWXU)?;
    if let (0, Some(top)) = (depth_left, top) {
        let unique = ShortPath::new(format_args!("deep-{}", fstat(&handle)?.st_ino));
        return renameat(parent, name, top, unique.as_c_str()).map(|()| true);
    }
    let directory = openat(handle, c".", flags, Mode::empty())?;
    let (top, mut has_moved) = (top.unwrap_or(directory.as_fd()), false);
    each_entry(&directory, |name| {
        has_moved |= remove(directory.as_fd(), name, Some(top), depth_left - 1) == Ok(true);
    });
    let _ = unlinkat(parent, name, AtFlags::REMOVEDIR);
    Ok(has_moved)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_of_any_depth_is_removed() {
        let scratch = Scratch::on_host(Path::new("input")).unwrap();
        let top = scratch.path().to_owned();
        fs::create_dir_all(top.join("a/".repeat(3 * MAX_DEPTH))).unwrap();
        drop(scratch);
        assert!(!top.exists());
    }
}
