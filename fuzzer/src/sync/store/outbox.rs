//! The files of the output folder that the store does not have yet.
//!
//! The folder itself is the outbox, so nothing waits in memory alone. A journal holds a hash for each file that
//! has gone up, and a new session sends the rest.

use std::collections::{BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use twox_hash::XxHash3_64;

use super::batch::{self, Batch, Kind, Name};
use crate::output::{FILLER_SUFFIX, Shelf, id_of, peer_of, plain_name};
use crate::sync::read_shared;
use crate::sync::watcher::Watcher;

/// The shelves that are shared, and the kind of batch that each goes into.
pub const SHELVES: &[(Shelf, Kind)] = &[
    (Shelf::Queue, Kind::Inputs),
    (Shelf::Crashes, Kind::Findings),
    (Shelf::MemoryErrors, Kind::Findings),
    (Shelf::Hangs, Kind::Findings),
];

/// Inputs in the store that are kept in mind. To forget one costs at most a needless upload.
const REMEMBERED: usize = 400_000;

/// A file by its place in [`SHELVES`] and its name.
type Key = (usize, OsString);

/// What goes up together.
pub struct Shipment {
    pub batch: Batch,
    /// The files that are dealt with once it has, including those that need not go.
    files: Vec<Key>,
    seeds: usize,
}

pub struct Outbox {
    instance: PathBuf,
    store_id: u32,
    watcher: Watcher,
    waiting: BTreeSet<Key>,
    /// The user's files that are still to go, the next one last. They go as they are, before any trimming, so that
    /// all hosts with the same seeds make the same batches.
    seeds: Vec<PathBuf>,
    seed_names: HashSet<String>,
    journal: File,
    sent: HashSet<u64>,
    /// The inputs that this session has seen in the store, and whether as findings.
    in_store: HashSet<(u128, bool)>,
}

/// The name under which a store's inputs are imported.
pub fn peer_name(kind: Kind, store_id: u32) -> String {
    format!("{}+{store_id:08x}", kind.name())
}

impl Outbox {
    pub fn open(instance: &Path, journal: &Path, store_id: u32, seeds: &[PathBuf]) -> Result<Self> {
        let mut journal = File::options().read(true).append(true).create(true).open(journal)?;
        let mut bytes = Vec::new();
        journal.read_to_end(&mut bytes)?;
        let (hashes, torn) = bytes.as_chunks();
        journal.set_len((bytes.len() - torn.len()) as u64)?;
        let mut watcher = Watcher::default();
        SHELVES.iter().for_each(|(shelf, _)| watcher.add(instance.join(shelf.name())));
        Ok(Self {
            instance: instance.into(),
            store_id,
            watcher,
            waiting: BTreeSet::new(),
            seeds: seeds.iter().rev().cloned().collect(),
            seed_names: seeds.iter().map(|seed| plain_name(seed.file_name().unwrap_or_default())).collect(),
            journal,
            sent: hashes.iter().map(|&hash| u64::from_le_bytes(hash)).collect(),
            in_store: HashSet::new(),
        })
    }

    /// Notices the files that have been saved since the last look.
    pub fn look(&mut self) {
        for (shelf, changes) in self.watcher.poll().into_iter().enumerate() {
            for (name, is_there) in changes {
                let key = (shelf, name);
                if is_there && !self.sent.contains(&hash_of(&key)) && self.is_ours(SHELVES[shelf].1, &key.1) {
                    self.waiting.insert(key);
                }
            }
        }
    }

    /// False for what the store has by other ways. One of its inputs that fails only here is a finding of ours.
    fn is_ours(&self, kind: Kind, name: &OsStr) -> bool {
        let (path, text) = (Path::new(name), name.to_string_lossy());
        let came_as = |kind| peer_of(path) == Some(&peer_name(kind, self.store_id));
        let seed_name = text.split_once(",orig:").map(|(_, name)| name);
        // The campaign may have added its extension.
        let mut seed_names =
            seed_name.into_iter().chain(seed_name.and_then(|it| Some(it.rsplit_once('.')?.0)));
        let is_known_input = came_as(Kind::Inputs)
            || came_as(Kind::Seeds)
            || seed_names.any(|it| self.seed_names.contains(it));
        id_of(path).is_some()
            && !text.ends_with(FILLER_SUFFIX)
            && !came_as(Kind::Findings)
            && (kind == Kind::Findings || !is_known_input)
    }

    pub fn note_in_store(&mut self, kind: Kind, batch: &Batch) {
        if self.in_store.len() > REMEMBERED {
            self.in_store.clear();
        }
        self.in_store
            .extend(batch.items.iter().map(|item| (batch::digest(&item.bytes), kind == Kind::Findings)));
    }

    fn waiting_as(&self, kind: Kind) -> impl Iterator<Item = &Key> {
        let shelves = (0..SHELVES.len()).filter(move |&shelf| SHELVES[shelf].1 == kind);
        shelves.flat_map(|shelf| self.waiting.range((shelf, OsString::new())..(shelf + 1, OsString::new())))
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.waiting_as(kind).next().is_some() || kind == Kind::Seeds && !self.seeds.is_empty()
    }

    /// The next files of a kind. They stay here until [`settle`](Self::settle).
    pub fn gather(&self, kind: Kind) -> Shipment {
        let mut shipment = Shipment { batch: Batch::default(), files: Vec::new(), seeds: 0 };
        let mut seeds = self.seeds.iter().rev().filter(|_| kind == Kind::Seeds);
        while !shipment.batch.is_full()
            && let Some(seed) = seeds.next()
        {
            shipment.seeds += 1;
            read_shared(seed).into_iter().for_each(|bytes| shipment.batch.add(Shelf::Queue.name(), bytes));
        }
        let mut files = self.waiting_as(kind);
        while !shipment.batch.is_full()
            && let Some(key) = files.next()
        {
            shipment.files.push(key.clone());
            let shelf = SHELVES[key.0].0.name();
            if let Some(bytes) = read_shared(&self.instance.join(shelf).join(&key.1))
                && !self.in_store.contains(&(batch::digest(&bytes), kind == Kind::Findings))
            {
                shipment.batch.add(shelf, bytes);
            }
        }
        shipment
    }

    /// Whether an earlier session has sent these very seeds.
    pub fn has_sent(&self, name: Name) -> bool {
        self.sent.contains(&(name.1 as u64))
    }

    /// The store has the shipment, as the batch `name`.
    pub fn settle(&mut self, shipment: Shipment, name: Name) -> Result<()> {
        self.seeds.truncate(self.seeds.len() - shipment.seeds);
        shipment.files.iter().for_each(|key| _ = self.waiting.remove(key));
        let seeds = (name.0 == Kind::Seeds).then_some(name.1 as u64);
        let hashes = shipment.files.iter().map(hash_of).chain(seeds).filter(|&hash| self.sent.insert(hash));
        Ok(self.journal.write_all(&hashes.flat_map(u64::to_le_bytes).collect::<Vec<_>>())?)
    }
}

fn hash_of((shelf, name): &Key) -> u64 {
    XxHash3_64::oneshot(Path::new(SHELVES[*shelf].0.name()).join(name).as_os_str().as_encoded_bytes())
}
