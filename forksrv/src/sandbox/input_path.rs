//! An input file at a path of the user's choice (`-f`), which must never be the host's own file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::command;
use crate::printable::printable_path;
use crate::{Error, Root, Target};

/// `path` made absolute, with the part of its directory that exists resolved.
pub(super) fn resolve(root: &Root, path: &Path) -> Result<PathBuf, Error> {
    let resolved = root.resolve_new(path).filter(|_| !root.find(path).is_some_and(|found| found.is_dir()));
    resolved.ok_or_else(|| Error::BadInputPath(printable_path(path)))
}

/// Without a mount namespace, a fixed path would be the host's own file. Points the arguments that name it
/// at the scratch directory instead, and gives the file's name there.
pub(super) fn redirect(target: &mut Target, path: &Path) -> Result<PathBuf, Error> {
    let name = path.file_name().ok_or_else(|| Error::BadInputPath(printable_path(path)))?;
    for arg in target.args.iter_mut().filter(|arg| command::path_in(arg) == path) {
        let option = &arg.as_bytes()[..arg.len() - command::path_in(arg).as_os_str().len()];
        *arg = OsString::from_iter([OsStr::from_bytes(option), OsStr::new("@@")]);
    }
    if target.has_placeholder() {
        Ok(name.into())
    } else {
        Err(Error::InputPathNeedsNamespaces(printable_path(path)))
    }
}
