//! The directory that holds an instance's input and temporary files.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, RawDir, chmod, openat, unlinkat};

use super::command::c_string;
use super::sys::ShortPath;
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
    let _ = remove(CWD, path, MAX_DEPTH);
}

fn remove(parent: BorrowedFd, name: &CStr, depth_left: usize) -> rustix::io::Result<()> {
    if unlinkat(parent, name, AtFlags::empty()).is_ok() || depth_left == 0 {
        return Ok(());
    }
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let handle = openat(parent, name, flags | OFlags::PATH, Mode::empty())?;
    chmod(ShortPath::of_descriptor(&handle).as_c_str(), Mode::RWXU)?;
    let directory = openat(handle, c".", flags, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 512];
    let mut entries = RawDir::new(&directory, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if ![c".", c".."].contains(&entry.file_name()) {
            let _ = remove(directory.as_fd(), entry.file_name(), depth_left - 1);
        }
    }
    unlinkat(parent, name, AtFlags::REMOVEDIR)
}
