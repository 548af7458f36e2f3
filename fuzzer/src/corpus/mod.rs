//! The queue in memory: its entries, which of them are favoured, and whose turn it is.

mod favourites;
mod lottery;
mod policy;
mod rarity;
mod schedule;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use forksrv::MAX_INPUT_LEN;

pub use favourites::Favourites;
pub use policy::Policy;
pub use schedule::{Schedule, Turn};

use crate::output::peer_of;

use crate::inputs::{self, Form};

/// Inputs beyond this many bytes in all are read from their files when needed.
const CACHE_LIMIT: usize = 64 << 20;
/// The same for each of several workers. The kernel's cache of the files is common to all.
const WORKER_CACHE_LIMIT: usize = 2 << 20;

/// Nanoseconds: measured, or in a repeatable campaign estimated from coverage and length.
pub type Cost = u64;

/// What is known about one queued input.
#[derive(Default)]
pub struct Entry {
    /// The number in its file name.
    pub id: u32,
    pub path: PathBuf,
    /// What one run costs.
    pub cost: Cost,
    /// The first and the last offset at which a find differs from its parent.
    pub changed: Option<[usize; 2]>,
    /// 1 for a seed or an import, and one more than its parent's for a find.
    pub depth: u32,
    /// Its runs differed from each other.
    pub variable: bool,
    pub trimmed: bool,
}

/// The entries and their inputs. An entry's index never changes.
#[derive(Default)]
pub struct Corpus {
    form: Form,
    is_one_of_several: bool,
    entries: Vec<Entry>,
    cache: Vec<Option<Box<[u8]>>>,
    totals: Totals,
}

/// Running sums over all entries.
#[derive(Default)]
pub struct Totals {
    pub found: usize,
    pub imported: usize,
    pub variable: usize,
    pub max_depth: u32,
    pub cached: usize,
    pub cached_bytes: usize,
    log_cost: f64,
}

impl Corpus {
    pub fn new(form: Form, is_one_of_several: bool) -> Self {
        Self { form, is_one_of_several, ..Self::default() }
    }

    /// Returns the entry's index.
    pub fn add(&mut self, entry: Entry, input: &[u8]) -> usize {
        let totals = &mut self.totals;
        totals.found += usize::from(entry.depth > 1);
        totals.imported += usize::from(peer_of(&entry.path).is_some());
        totals.variable += usize::from(entry.variable);
        totals.max_depth = totals.max_depth.max(entry.depth);
        totals.log_cost += (entry.cost.max(1) as f64).ln();
        let limit = if self.is_one_of_several { WORKER_CACHE_LIMIT } else { CACHE_LIMIT };
        let fits = totals.cached_bytes + input.len() <= limit;
        if fits {
            totals.cached += 1;
            totals.cached_bytes += input.len();
        }
        self.cache.push(fits.then(|| input.into()));
        self.entries.push(entry);
        self.entries.len() - 1
    }

    /// Where `input` differs from an entry's, if that can be read.
    pub fn difference(&self, index: usize, input: &[u8]) -> Option<[usize; 2]> {
        let mut old = Vec::new();
        self.load(index, &mut old).ok()?;
        let first = input.iter().zip(&old).take_while(|(new, old)| new == old).count();
        let tail =
            input[first..].iter().rev().zip(old[first..].iter().rev()).take_while(|(new, old)| new == old);
        Some([first, (input.len() - tail.count()).saturating_sub(1).max(first)])
    }

    /// Keeps an entry's offsets true when trimming takes `len` bytes out at `at`.
    pub fn note_cut(&mut self, index: usize, at: usize, len: usize) {
        for offset in self.entries[index].changed.iter_mut().flatten().filter(|offset| **offset > at) {
            *offset = at.max(offset.saturating_sub(len));
        }
    }

    /// Records what trimming left of an entry's input, if it took anything. Its file must hold `input` already.
    pub fn set_trimmed(&mut self, index: usize, changed: Option<[usize; 2]>, input: Option<&[u8]>) {
        (self.entries[index].trimmed, self.entries[index].changed) = (true, changed);
        if let Some((cached, input)) = self.cache[index].as_mut().zip(input) {
            self.totals.cached_bytes = self.totals.cached_bytes - cached.len() + input.len();
            *cached = input.into();
        }
    }

    /// Copies an entry's input to `buffer`. This fails if the user has taken its file away.
    pub fn load(&self, index: usize, buffer: &mut Vec<u8>) -> Result<()> {
        match &self.cache[index] {
            Some(cached) => cached[..].clone_into(buffer),
            None => *buffer = inputs::read(&self.entries[index].path, MAX_INPUT_LEN, self.form)?,
        }
        ensure!(!buffer.is_empty(), "the file is empty");
        Ok(())
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    /// The geometric mean, which a few very slow entries do not drag up.
    pub fn typical_cost(&self) -> f64 {
        (self.totals.log_cost / self.entries.len() as f64).exp()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inputs_beyond_the_cache_come_from_their_files() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "on disk").unwrap();
        let mut corpus = Corpus::default();
        corpus.add(Entry::default(), &vec![0; CACHE_LIMIT]);
        let index = corpus.add(Entry { path: file.path().into(), ..Entry::default() }, b"on disk");
        assert_eq!(corpus.totals().cached_bytes, CACHE_LIMIT);

        let mut input = Vec::new();
        corpus.load(index, &mut input).unwrap();
        assert_eq!(input, b"on disk");
        drop(file);
        assert!(corpus.load(index, &mut input).is_err());
    }
}
