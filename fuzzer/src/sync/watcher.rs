//! Tells which files have come and gone in some folders, at a cost that does not depend on how many they hold.
//!
//! inotify does the work. A folder is listed only at first, and when its time stamp shows a change that inotify
//! did not report: on a network file system, or past the user's limit of watches.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// What has happened in one folder: each name, and whether it is there now. A file that is written again, or was
/// not finished when first seen, comes again. Hidden files are left out.
pub type Changes = BTreeMap<OsString, bool>;

#[derive(Default)]
pub struct Watcher {
    inotify: Option<OwnedFd>,
    folders: Vec<Folder>,
}

#[derive(Default)]
struct Folder {
    path: PathBuf,
    watch: Option<i32>,
    /// As of the last poll.
    stamp: Option<Stamp>,
    known: HashSet<OsString>,
    /// Found by the last listing, and perhaps half written then.
    unsettled: Vec<OsString>,
    had_events: bool,
    changes: Changes,
}

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: u64,
    changed: (i64, i64),
}

impl Watcher {
    /// The folder need not exist yet. The next poll reports all that it holds.
    pub fn add(&mut self, path: PathBuf) {
        if self.inotify.is_none() {
            self.inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        }
        self.folders.push(Folder { path, ..Folder::default() });
    }

    /// The changes since the last poll, for each folder in the order in which they were added.
    pub fn poll(&mut self) -> Vec<Changes> {
        // Before the events, so that these explain every local change that a stamp shows.
        let stamps: Vec<_> = self.folders.iter().map(Folder::read_stamp).collect();
        let has_lost_events = self.read_events();
        for (folder, stamp) in self.folders.iter_mut().zip(stamps) {
            let is_another = stamp.map(|it| it.inode) != folder.stamp.map(|it| it.inode);
            let is_unexplained = !std::mem::take(&mut folder.had_events) && stamp != folder.stamp;
            folder.stamp = stamp;
            if is_another {
                folder.start_afresh(self.inotify.as_ref());
            } else if has_lost_events || is_unexplained || !folder.unsettled.is_empty() {
                let found = folder.list();
                let settled = std::mem::replace(&mut folder.unsettled, found);
                let settled = settled.into_iter().filter(|name| folder.known.contains(name));
                folder.changes.extend(settled.map(|name| (name, true)));
            }
        }
        self.folders.iter_mut().map(|folder| std::mem::take(&mut folder.changes)).collect()
    }

    /// True if the kernel has dropped some.
    fn read_events(&mut self) -> bool {
        let Some(inotify) = &self.inotify else { return false };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut reader, mut has_lost) = (inotify::Reader::new(inotify, &mut buffer), false);
        while let Ok(event) = reader.next() {
            has_lost |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            for folder in self.folders.iter_mut().filter(|folder| folder.watch == Some(event.wd())) {
                folder.had_events = true;
                if let Some(name) = event.file_name() {
                    let is_there = !event.events().intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM);
                    folder.note(OsStr::from_bytes(name.to_bytes()).to_owned(), is_there);
                } else if event.events().contains(ReadFlags::IGNORED) {
                    // The folder was deleted, and a new one may have its inode.
                    (folder.watch, folder.stamp) = (None, None);
                }
            }
        }
        has_lost
    }
}

impl Folder {
    fn read_stamp(&self) -> Option<Stamp> {
        let status = fs::metadata(&self.path).ok()?;
        Some(Stamp { inode: status.ino(), changed: (status.mtime(), status.mtime_nsec()) })
    }

    fn note(&mut self, name: OsString, is_there: bool) {
        if is_hidden(&name) {
            return;
        }
        if is_there {
            self.known.insert(name.clone());
        } else {
            self.known.remove(&name);
        }
        self.changes.insert(name, is_there);
    }

    fn start_afresh(&mut self, inotify: Option<&OwnedFd>) {
        let arrivals = WatchFlags::CREATE | WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO;
        let events = arrivals | WatchFlags::DELETE | WatchFlags::MOVED_FROM;
        self.watch = inotify.and_then(|inotify| inotify::add_watch(inotify, &self.path, events).ok());
        self.changes.extend(self.known.drain().map(|name| (name, false)));
        self.unsettled.clear();
        self.list();
    }

    /// Notes how the folder differs from what is known, and returns the new names.
    fn list(&mut self) -> Vec<OsString> {
        let Ok(entries) = fs::read_dir(&self.path) else { return Vec::new() };
        let names = entries.flatten().map(|entry| entry.file_name());
        let present: HashSet<_> = names.filter(|name| !is_hidden(name)).collect();
        let new: Vec<_> = present.difference(&self.known).cloned().collect();
        self.changes.extend(self.known.difference(&present).map(|name| (name.clone(), false)));
        self.changes.extend(new.iter().map(|name| (name.clone(), true)));
        self.known = present;
        new
    }
}

fn is_hidden(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b".")
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    fn poll(watcher: &mut Watcher) -> String {
        let sign = |is_there| if is_there { '+' } else { '-' };
        watcher
            .poll()
            .remove(0)
            .into_iter()
            .map(|(name, it)| format!("{}{}", sign(it), name.display()))
            .collect()
    }

    #[test]
    fn changes_come_once_even_if_the_folder_is_replaced() {
        let root = tempfile::tempdir().unwrap();
        let (path, mut watcher) = (root.path().join("queue"), Watcher::default());
        watcher.add(path.clone());
        assert_eq!(poll(&mut watcher), "");
        fs::create_dir(&path).and_then(|()| fs::write(path.join("a"), "x")).unwrap();
        assert_eq!([poll(&mut watcher), poll(&mut watcher)], ["+a", ""]);

        // A listing would report this as gone.
        watcher.folders[0].known.insert("proof".into());
        fs::write(path.join(".b"), "x").and_then(|()| fs::rename(path.join(".b"), path.join("b"))).unwrap();
        fs::remove_file(path.join("a")).unwrap();
        assert_eq!([poll(&mut watcher), poll(&mut watcher)], ["-a+b", ""]);

        fs::remove_dir_all(&path).and_then(|()| fs::create_dir(&path)).unwrap();
        fs::write(path.join("c"), "x").unwrap();
        assert_eq!(poll(&mut watcher), "-b+c-proof");
    }

    #[test]
    fn without_inotify_a_changed_folder_is_listed_and_new_files_come_twice() {
        let (root, mut watcher) = (tempfile::tempdir().unwrap(), Watcher::default());
        fs::write(root.path().join("a"), "x").unwrap();
        fs::File::open(&root).unwrap().set_modified(SystemTime::now() - Duration::from_secs(9)).unwrap();
        watcher.add(root.path().into());
        watcher.inotify = None;
        assert_eq!(poll(&mut watcher), "+a");
        fs::rename(root.path().join("a"), root.path().join("b")).unwrap();
        assert_eq!([(); 3].map(|()| poll(&mut watcher)), ["-a+b", "+b", ""]);
    }
}
