//! Undoes what a run did to files.
//!
//! Each note saves what a path holds just before a call changes it. Undoing goes through the notes
//! backwards, so every path resolves, and is as writable, as when it was noted.

mod entry;
mod tree;

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use hashbrown::{HashMap, HashSet};
use nix::unistd::Pid;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::DupFlags;

use self::entry::{Content, Entry, Saved};
use self::tree::{FileId, Node, Place, Tree};
use crate::procfs::Region;

/// Past either bound, a new instance is cheaper than undoing.
const MAX_ENTRIES: usize = 1 << 16;
const MAX_SAVED_BYTES: u64 = 128 << 20;
/// Each of these takes one of the fuzzer's descriptors.
const MAX_NAMELESS: usize = 128;
/// As many symbolic links as the kernel follows.
const MAX_LINKS: usize = 40;

/// The files that the current run may have changed. It lives in the fuzzer, and so outlives the target.
pub struct Journal {
    tree: Tree,
    entries: Vec<Entry>,
    /// Files that only descriptors lead to, such as those of `tmpfile` and `memfd_create`.
    nameless: Vec<(Node, Saved)>,
    /// Files whose bytes an entry holds.
    seen: HashSet<FileId>,
    /// For each file that undoing had to make anew, the one that it stands for.
    stand_ins: HashMap<FileId, FileId>,
    budget: u64,
    incomplete: bool,
    input: Input,
}

struct Input {
    file: File,
    id: FileId,
    path: PathBuf,
    is_stdin: bool,
}

impl Journal {
    /// A journal for the view that `pid` has or, if it has the host's, for `host_scratch`.
    pub(crate) fn open(
        pid: Pid,
        host_scratch: Option<&Path>,
        input: &Path,
        is_stdin: bool,
    ) -> io::Result<Self> {
        let tree = Tree::open(pid, host_scratch)?;
        let path = tree.locate(input).ok_or(io::ErrorKind::NotFound)?;
        let node = tree.place(&path)?.node()?.ok_or(io::ErrorKind::NotFound)?;
        Ok(Self {
            input: Input { file: node.open(OFlags::RDWR)?, id: node.id(), path, is_stdin },
            tree,
            entries: Vec::new(),
            nameless: Vec::new(),
            seen: HashSet::new(),
            stand_ins: HashMap::new(),
            budget: MAX_SAVED_BYTES,
            incomplete: false,
        })
    }

    pub(crate) fn input_file(&self) -> &File {
        &self.input.file
    }

    /// Saves what `path` holds, before the waiting process `pid` (its id on the host) changes it.
    ///
    /// `dirfd` and `path` are as for `openat`, and an empty path means `dirfd` itself. Note the two names
    /// of a rename one straight after the other.
    pub fn note(&mut self, pid: Pid, dirfd: i32, path: &[u8]) {
        if path.is_empty() && self.save_if_nameless(pid, dirfd).is_some() {
            return;
        }
        let path = Path::new(OsStr::from_bytes(path));
        let mut next = match dirfd {
            _ if path.is_absolute() => Some(path.to_owned()),
            libc::AT_FDCWD => follow_process_link(pid, Path::new("cwd"), path),
            _ => follow_process_link(pid, format!("fd/{dirfd}").as_ref(), path),
        };
        // Some calls act on a symbolic link and some on what it leads to, so both are saved.
        let start = self.entries.len();
        for links in 0..MAX_LINKS {
            let Some(path) = next.and_then(|path| without_process_links(pid, path)) else { break };
            next = self.save(&path, links == 0).and_then(|to| Some(path.parent()?.join(to)));
        }
        // The name itself is undone first: a rename may have cut the way to the others.
        self.entries[start..].reverse();
    }

    /// Only a file that the target could write itself is ever written back.
    fn save_if_nameless(&mut self, pid: Pid, fd: i32) -> Option<()> {
        let link = &PathBuf::from(format!("/proc/{pid}/fd/{fd}"));
        let is_writable = fs::lstat(link).ok()?.st_mode & libc::S_IWUSR != 0;
        let node = Node::new(fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?).ok()?;
        if !is_writable || node.file_type() != FileType::RegularFile || node.stat.st_nlink != 0 {
            return None;
        }
        // Through a mapping, the run may have changed it already.
        let name = link.read_link().ok()?;
        let is_mapped =
            Region::all_of(pid).iter().any(|it| it.is_shared && it.is_writable && it.name == name);
        if is_mapped || self.nameless.len() == MAX_NAMELESS {
            self.incomplete = true;
        } else if self.nameless.iter().all(|(known, _)| known.id() != node.id()) {
            let saved = Saved::new(&node, true, &mut self.budget);
            self.nameless.push((node, saved));
        }
        Some(())
    }

    /// Adds an entry for `path`. If that is a symbolic link, gives its text.
    fn save(&mut self, path: &Path, named: bool) -> Option<PathBuf> {
        if self.entries.len() == MAX_ENTRIES {
            self.incomplete = true;
            return None;
        }
        let Some(path) = self.tree.locate(path) else { return path.read_link().ok() };
        let node = match self.tree.place(&path).and_then(|place| place.node()) {
            Ok(node) => node,
            Err(error) => {
                // A path that leads nowhere fails for the target too.
                let dead_ends = [libc::ENOENT, libc::ENOTDIR, libc::EACCES, libc::ELOOP, libc::ENAMETOOLONG];
                self.incomplete |= !error.raw_os_error().is_some_and(|errno| dead_ends.contains(&errno));
                return None;
            }
        };
        if node.as_ref().is_some_and(Node::is_read_only) {
            return None;
        }
        let saved = node.map(|node| {
            // An earlier entry serves only if it is sure to be for the same name.
            let needs_bytes = self.seen.insert(node.id()) || node.stat.st_nlink > 1;
            Saved::new(&node, needs_bytes, &mut self.budget)
        });
        let link = match &saved {
            Some(Saved { content: Content::Link(to), .. }) => Some(to.clone()),
            _ => None,
        };
        self.entries.push(Entry { path, named, saved });
        link
    }

    /// Puts back all that was noted since the last call. On `false` something is left, and only a new
    /// instance is fresh.
    #[must_use]
    pub fn undo(&mut self) -> bool {
        if self.entries.is_empty() && self.nameless.is_empty() {
            return !self.incomplete;
        }
        for (node, saved) in self.nameless.drain(..) {
            self.incomplete |= Node::new(node.handle).and_then(|now| saved.restore(&now)).is_err();
        }
        while let Some(entry) = self.entries.pop() {
            self.incomplete = self.incomplete || self.put_back(&entry).is_err();
        }
        if self.seen.contains(&self.input.id) {
            self.incomplete |= self.refresh_input().is_err();
        }
        self.seen.clear();
        self.stand_ins.clear();
        self.budget = MAX_SAVED_BYTES;
        !self.incomplete
    }

    /// The id under which the entries know `node`.
    fn noted_id(&self, node: Option<&Node>) -> Option<FileId> {
        node.map(|node| self.stand_ins.get(&node.id()).copied().unwrap_or(node.id()))
    }

    fn put_back(&mut self, entry: &Entry) -> io::Result<()> {
        let place = self.tree.place(&entry.path)?;
        let wanted = entry.saved.as_ref().map(|saved| saved.id);
        let mut node = place.node()?;
        if entry.named
            && self.noted_id(node.as_ref()) != wanted
            && self.reverse_rename(&place, node.as_ref(), wanted)?
        {
            node = place.node()?;
        }
        let is_wanted = self.noted_id(node.as_ref()) == wanted;
        if let Some(found) = &node {
            // An overlay may renumber a directory, so any directory will do for one.
            let is_directory = found.file_type() == FileType::Directory;
            match &entry.saved {
                Some(saved) if saved.file_type() == found.file_type() && (is_wanted || is_directory) => {
                    return saved.restore(found);
                }
                _ => {
                    let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                    fs::unlinkat(&place.directory, place.name, flags)?;
                }
            }
        }
        let Some(saved) = &entry.saved else { return Ok(()) };
        let node = saved.recreate(&place)?;
        self.stand_ins.insert(node.id(), saved.id);
        saved.restore(&node)
    }

    /// If a file has moved between `place` and the path noted just before it, moves it back. That keeps a
    /// directory's contents, and descriptors that are open on the file.
    fn reverse_rename(
        &self,
        place: &Place,
        here: Option<&Node>,
        wanted_here: Option<FileId>,
    ) -> io::Result<bool> {
        let Some(previous) = self.entries.iter().rfind(|entry| entry.named) else { return Ok(false) };
        let Ok(other) = self.tree.place(&previous.path) else { return Ok(false) };
        let wanted_there = previous.saved.as_ref().map(|saved| saved.id);
        let (here, there) = (self.noted_id(here), self.noted_id(other.node()?.as_ref()));
        let moved = here.is_some() && here == wanted_there || there.is_some() && there == wanted_here;
        if !moved || there == wanted_there {
            return Ok(false);
        }
        let (from, to) = if here.is_some() { (place, &other) } else { (&other, place) };
        let flags =
            if here.is_some() && there.is_some() { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
        fs::renameat_with(&from.directory, from.name, &to.directory, to.name, flags)?;
        Ok(true)
    }

    fn refresh_input(&mut self) -> io::Result<()> {
        let node = self.tree.place(&self.input.path)?.node()?.ok_or(io::ErrorKind::NotFound)?;
        if node.id() == self.input.id {
            return Ok(());
        }
        if self.input.is_stdin {
            return Err(io::Error::other("the target's stdin is still the old file"));
        }
        let fresh = node.open(OFlags::RDWR)?;
        let mut fd = std::mem::replace(&mut self.input.file, fresh).into();
        rustix::io::dup3(&self.input.file, &mut fd, DupFlags::CLOEXEC)?;
        (self.input.file, self.input.id) = (fd.into(), node.id());
        Ok(())
    }
}

/// Joins `rest` to the path behind `/proc/PID/link`. Pipes and the like have none.
fn follow_process_link(pid: Pid, link: &Path, rest: &Path) -> Option<PathBuf> {
    let base = Path::new(&format!("/proc/{pid}")).join(link).read_link().ok()?;
    base.is_absolute().then(|| base.components().chain(rest.components()).collect())
}

/// Resolves a leading `/proc/self/fd/N` or the like, which would mean something else to the fuzzer.
fn without_process_links(pid: Pid, path: PathBuf) -> Option<PathBuf> {
    let after = |prefix| path.strip_prefix(prefix).ok();
    if let Some(rest) = after("/proc/self/cwd") {
        return follow_process_link(pid, Path::new("cwd"), rest);
    }
    let Some(rest) = ["/proc/self/fd", "/proc/thread-self/fd", "/dev/fd"].into_iter().find_map(after) else {
        return Some(path);
    };
    let mut names = rest.iter();
    follow_process_link(pid, &Path::new("fd").join(names.next()?), names.as_path())
}
