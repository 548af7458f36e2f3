//! Inputs from the other fuzzers in the output folder, and from the folders that `-F` names.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tracing::warn;

use super::gaps::Gaps;
use super::read_shared;
use super::watcher::{Changes, Watcher};
use crate::campaign::{Parcel, Source};
use crate::output::{OutputFolder, Shelf, id_of, peer_of, plain_name};
use crate::text;

/// AFL++'s secondaries read only the queues of instances that have this file.
const MAIN_MARKER: &str = "is_main_node";
/// Holds, for each peer, the next id that is wanted from it.
const CURSORS: &str = ".synced";
const PARCEL_INPUTS: usize = 256;
const PARCEL_BYTES: usize = 4 << 20;

pub struct Neighbours {
    instance: PathBuf,
    /// Watches the folder of each of `peers`, in order.
    watcher: Watcher,
    peers: Vec<Peer>,
    /// The names in the output folder that are among them, and our own.
    siblings: HashSet<OsString>,
    /// The peer that the last parcel came from, and the id after its last.
    last: (usize, u32),
    /// Our own queue, once somebody may read it.
    own: Option<(Watcher, Gaps)>,
}

struct Peer {
    name: String,
    folder: PathBuf,
    /// A sibling has one. The files of a `-F` folder have no order, so each session runs them all.
    cursor_file: Option<PathBuf>,
    cursor: u32,
    is_first_look: bool,
    waiting: VecDeque<(u32, OsString)>,
}

impl Neighbours {
    /// `is_named` says that the user expects company.
    pub fn join(
        folder: &mut OutputFolder,
        is_main: bool,
        is_named: bool,
        foreign: &[PathBuf],
    ) -> Result<Self> {
        let instance = folder.instance().to_owned();
        let marker = instance.join(MAIN_MARKER);
        if is_main {
            fs::write(&marker, "").with_context(|| format!("cannot write {}", text::path(&marker)))?;
        } else {
            let _ = fs::remove_file(marker);
        }
        let siblings = instance.file_name().map(Into::into).into_iter().collect();
        let mut it = Self {
            instance,
            watcher: Watcher::default(),
            peers: Vec::new(),
            siblings,
            last: (0, 0),
            own: None,
        };
        for (index, path) in foreign.iter().enumerate() {
            if !path.exists() {
                warn!("-F {} does not exist yet", text::path(path));
            }
            let name = format!("{}_{index}", plain_name(path.file_name().unwrap_or_default()));
            it.add(name, path.clone(), None);
        }
        it.find_siblings();
        if is_named || it.siblings.len() > 1 {
            // If the queue's last files were pruned, a reader is already past their ids.
            let own_cursor = Path::new(CURSORS).join(it.instance.file_name().unwrap_or_default());
            let cursors = it.siblings.iter().map(|name| it.instance.with_file_name(name).join(&own_cursor));
            let read_up_to = cursors.map(|file| read_cursor(&file)).max().unwrap_or(0);
            folder.skip_ids_below(it.close_gaps(read_up_to));
        }
        Ok(it)
    }

    fn add(&mut self, name: String, folder: PathBuf, cursor_file: Option<PathBuf>) {
        self.watcher.add(folder.clone());
        let cursor = cursor_file.as_deref().map_or(0, read_cursor);
        self.peers.push(Peer {
            name,
            folder,
            cursor_file,
            cursor,
            is_first_look: true,
            waiting: VecDeque::new(),
        });
    }

    fn find_siblings(&mut self) {
        for entry in fs::read_dir(self.instance.with_file_name(".")).into_iter().flatten().flatten() {
            let (name, queue) = (entry.file_name(), entry.path().join(Shelf::Queue.name()));
            if !self.siblings.contains(&name) && !name.as_encoded_bytes().starts_with(b".") && queue.is_dir()
            {
                self.add(plain_name(&name), queue, Some(self.instance.join(CURSORS).join(&name)));
                self.siblings.insert(name);
            }
        }
    }

    /// Returns the first id that no file has.
    fn close_gaps(&mut self, least_end: u32) -> u32 {
        let (watcher, gaps) = self.own.get_or_insert_with(|| {
            let (queue, mut watcher) = (self.instance.join(Shelf::Queue.name()), Watcher::default());
            watcher.add(queue.clone());
            (watcher, Gaps::new(queue))
        });
        gaps.close(&watcher.poll()[0], least_end);
        gaps.end
    }

    fn look_around(&mut self) {
        self.find_siblings();
        if self.own.is_some() || self.siblings.len() > 1 {
            self.close_gaps(0);
        }
        let own_name = plain_name(self.instance.file_name().unwrap_or_default());
        for (peer, changes) in self.peers.iter_mut().zip(self.watcher.poll()) {
            peer.note(changes, &own_name);
        }
    }
}

impl Source for Neighbours {
    fn fetch(&mut self) -> Result<Option<Parcel>> {
        self.look_around();
        // In turns, so that a busy peer does not starve the others.
        let mut turns = (1..=self.peers.len()).map(|step| (self.last.0 + step) % self.peers.len());
        let Some(index) = turns.find(|&index| !self.peers[index].waiting.is_empty()) else { return Ok(None) };
        let peer = &mut self.peers[index];
        let mut parcel =
            Parcel { peer: peer.name.clone(), ids: Vec::new(), inputs: Vec::new(), are_seeds: false };
        let (mut bytes, mut next_id) = (0, peer.cursor);
        while parcel.inputs.len() < PARCEL_INPUTS
            && bytes < PARCEL_BYTES
            && let Some((id, name)) = peer.waiting.pop_front()
        {
            next_id = next_id.max(id.saturating_add(1));
            if let Some(input) = read_shared(&peer.folder.join(name)) {
                bytes += input.len();
                parcel.ids.push(id);
                parcel.inputs.push(input);
            }
        }
        self.last = (index, next_id);
        Ok(Some(parcel))
    }

    fn acknowledge(&mut self) {
        let peer = &mut self.peers[self.last.0];
        if let Some(file) = &peer.cursor_file {
            peer.cursor = self.last.1;
            // Without it the next session only repeats some runs.
            let _ = fs::create_dir_all(self.instance.join(CURSORS));
            let _ = fs::write(file, peer.cursor.to_ne_bytes());
        }
    }
}

impl Drop for Neighbours {
    fn drop(&mut self) {
        if self.own.is_some() {
            self.close_gaps(0);
        }
        let _ = fs::remove_file(self.instance.join(MAIN_MARKER));
    }
}

impl Peer {
    fn note(&mut self, changes: Changes, own_name: &str) {
        let names = changes.into_iter().filter_map(|(name, is_there)| is_there.then_some(name));
        if self.cursor_file.is_none() {
            for name in names {
                self.waiting.push_back((id_of(name.as_ref()).unwrap_or(self.cursor), name));
                self.cursor += 1;
            }
            return;
        }
        let mut files: Vec<_> = names.filter_map(|name| Some((id_of(name.as_ref())?, name))).collect();
        files.sort();
        if std::mem::take(&mut self.is_first_look) {
            // A queue that ends before the cursor has been started afresh.
            if files.last().is_none_or(|(id, _)| id + 1 < self.cursor) {
                self.cursor = 0;
            }
            files.retain(|(id, _)| *id >= self.cursor);
        }
        self.waiting.extend(files.into_iter().filter(|(_, name)| peer_of(name.as_ref()) != Some(own_name)));
    }
}

fn read_cursor(file: &Path) -> u32 {
    read_shared(file).and_then(|bytes| bytes.try_into().ok()).map_or(0, u32::from_ne_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(root: &Path, files: &[&str]) {
        for file in files.iter().map(|file| root.join(file)) {
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, "x")).unwrap();
        }
    }

    fn open(root: &Path) -> (OutputFolder, Neighbours) {
        let mut folder = OutputFolder::open(root, "me", Vec::new()).unwrap();
        let neighbours = Neighbours::join(&mut folder, true, true, &[]).unwrap();
        (folder, neighbours)
    }

    fn next_ids(neighbours: &mut Neighbours) -> Option<Vec<u32>> {
        neighbours.fetch().unwrap().map(|parcel| parcel.ids)
    }

    #[test]
    fn a_siblings_files_come_until_they_are_acknowledged() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let (folder, mut neighbours) = open(root);
        put(root, &["afl/queue/id:000000", "afl/queue/id:000002,sync:me,src:000001", "afl/queue/id:000003"]);
        nix::unistd::mkfifo(&root.join("afl/queue/id:000001"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert_eq!(next_ids(&mut neighbours), Some(vec![0, 3]));
        neighbours.acknowledge();
        put(root, &["afl/queue/id:000004"]);
        assert_eq!([next_ids(&mut neighbours), next_ids(&mut neighbours)], [Some(vec![4]), None]);
        assert!(root.join("me/is_main_node").exists());
        drop((folder, neighbours));
        assert!(!root.join("me/is_main_node").exists());
        assert_eq!(next_ids(&mut open(root).1), Some(vec![4]));

        fs::remove_dir_all(root.join("afl")).unwrap();
        put(root, &["afl/queue/id:000000"]);
        assert_eq!(next_ids(&mut open(root).1), Some(vec![0]));
    }

    #[test]
    fn every_id_that_a_reader_may_wait_for_has_one_file() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        drop(open(root));
        put(root, &["me/queue/id:000001", "me/queue/id:000002", "afl/queue/id:000000", "afl/.synced/me"]);
        fs::write(root.join("afl/.synced/me"), 4u32.to_ne_bytes()).unwrap();
        let (folder, mut neighbours) = open(root);
        assert_eq!((folder.count(Shelf::Queue), folder.files(Shelf::Queue).unwrap().len()), (2, 2));

        fs::remove_file(root.join("me/queue/id:000002")).unwrap();
        put(root, &["me/queue/id:000000"]);
        neighbours.fetch().unwrap();
        let names = fs::read_dir(root.join("me/queue")).unwrap().map(|entry| entry.unwrap().file_name());
        let names = Vec::from_iter(std::collections::BTreeSet::from_iter(names));
        assert_eq!(names, ["id:000000", "id:000001", "id:000002,pruned", "id:000003,pruned"]);
    }
}
