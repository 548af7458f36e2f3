//! What one path held at one moment, and how to put that back.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, Stat, Timespec, Timestamps};

use super::tree::{FileId, Node, Place};
use crate::sandbox::ShortPath;

pub(super) struct Entry {
    pub path: PathBuf,
    /// Whether the call gave this path, and not a symbolic link to it.
    pub named: bool,
    /// `None` if there was nothing.
    pub saved: Option<Saved>,
}

pub(super) struct Saved {
    pub id: FileId,
    stat: Stat,
    pub content: Content,
}

pub(super) enum Content {
    /// It has none, or an earlier entry holds it.
    NotNeeded,
    Bytes(Vec<u8>),
    Link(PathBuf),
    /// Too large or not readable, so it can be put back only if it is left alone.
    Unknown,
}

fn read(node: &Node) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; node.stat.st_size as usize];
    if !bytes.is_empty() {
        node.open(OFlags::RDONLY)?.read_exact(&mut bytes)?;
    }
    Ok(bytes)
}

fn modified(stat: &Stat) -> Timespec {
    Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as i64 }
}

impl Saved {
    /// Saves `node`, and a regular file's bytes if `needs_bytes` and they fit in what is left of `budget`.
    pub(super) fn new(node: &Node, needs_bytes: bool, budget: &mut u64) -> Self {
        let content = match node.file_type() {
            FileType::RegularFile if needs_bytes => {
                budget.checked_sub(node.stat.st_size as u64).and_then(|left| {
                    *budget = left;
                    read(node).ok().map(Content::Bytes)
                })
            }
            FileType::Symlink => fs::readlinkat(&node.handle, c"", Vec::new())
                .ok()
                .map(|to| Content::Link(OsString::from_vec(to.into_bytes()).into())),
            _ => Some(Content::NotNeeded),
        };
        Self { id: node.id(), stat: node.stat, content: content.unwrap_or(Content::Unknown) }
    }

    pub(super) fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    /// Makes an empty file of the saved type at `place`.
    pub(super) fn recreate(&self, place: &Place) -> io::Result<Node> {
        let (directory, name) = (&place.directory, place.name);
        match (self.file_type(), &self.content) {
            (_, Content::Link(to)) => fs::symlinkat(to, directory, name)?,
            (FileType::Directory, _) => fs::mkdirat(directory, name, Mode::RWXU)?,
            (kind @ (FileType::RegularFile | FileType::Fifo), Content::NotNeeded | Content::Bytes(_)) => {
                fs::mknodat(directory, name, kind, Mode::RUSR | Mode::WUSR, 0)?;
            }
            // Nobody would be listening on a socket made here.
            _ => return Err(io::ErrorKind::Unsupported.into()),
        }
        let node = place.node()?.ok_or(io::ErrorKind::NotFound)?;
        if (node.stat.st_uid, node.stat.st_gid) != (self.stat.st_uid, self.stat.st_gid) {
            let (user, group) = (fs::Uid::from_raw(self.stat.st_uid), fs::Gid::from_raw(self.stat.st_gid));
            fs::chownat(&node.handle, c"", Some(user), Some(group), AtFlags::EMPTY_PATH)?;
        }
        Ok(node)
    }

    /// Gives `node` the saved bytes, mode and time. What already matches is left alone, because the call that
    /// was noted may have been refused.
    pub(super) fn restore(&self, node: &Node) -> io::Result<()> {
        if node.file_type() == FileType::Symlink {
            return Ok(());
        }
        let same_len = node.stat.st_size == self.stat.st_size;
        let mut same_time = modified(&node.stat) == modified(&self.stat);
        let mut mode = node.stat.st_mode;
        match &self.content {
            Content::Unknown if !(same_len && same_time) => return Err(io::ErrorKind::FileTooLarge.into()),
            Content::Bytes(bytes) if !(same_len && read(node).is_ok_and(|now| now == *bytes)) => {
                let file = node.open(OFlags::WRONLY).or_else(|_| {
                    mode |= 0o200;
                    node.set_mode(mode).and_then(|()| node.open(OFlags::WRONLY))
                })?;
                file.set_len(bytes.len() as u64)?;
                file.write_all_at(bytes, 0)?;
                same_time = false;
            }
            _ => {}
        }
        if mode != self.stat.st_mode {
            node.set_mode(self.stat.st_mode)?;
        }
        if !same_time {
            let last_access =
                Timespec { tv_sec: self.stat.st_atime, tv_nsec: self.stat.st_atime_nsec as i64 };
            let times = Timestamps { last_access, last_modification: modified(&self.stat) };
            fs::utimensat(CWD, ShortPath::of_descriptor(&node.handle).as_c_str(), &times, AtFlags::empty())?;
        }
        Ok(())
    }
}
