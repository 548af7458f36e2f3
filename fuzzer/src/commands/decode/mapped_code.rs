//! Code that is read from files when the decoder asks for it.

use std::collections::HashMap;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pt_decoder::Code;

use super::open_regular_file;
use crate::text;

const PAGE_LEN: u64 = 4096;
const MAX_CACHED_PAGES: usize = 8192;

/// Part of a file, in memory from `start` to `end`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    pub path: PathBuf,
}

impl Mapping {
    fn offset_of(&self, address: u64) -> u64 {
        self.file_offset.wrapping_add(address - self.start)
    }
}

/// A stretch that a recording has mappings for.
struct Region {
    mapping: Mapping,
    /// Different code was here at different times or in different processes. The trace does not say which
    /// ran, and a guess could invent edges.
    ambiguous: bool,
}

pub struct MappedCode {
    /// From the command line. These come before `recorded`, and later ones before earlier ones.
    placed: Vec<Mapping>,
    /// Sorted and apart.
    recorded: Vec<Region>,
    /// The code from an address to the end of its page or mapping.
    pages: HashMap<u64, Vec<u8>>,
}

impl MappedCode {
    pub fn new(mut mappings: Vec<Mapping>) -> Self {
        mappings.sort_unstable();
        let mut recorded: Vec<Region> = Vec::new();
        for mapping in mappings {
            match recorded.last_mut().filter(|last| mapping.start < last.mapping.end) {
                Some(Region { mapping: last, ambiguous }) => {
                    *ambiguous |=
                        last.path != mapping.path || last.offset_of(mapping.start) != mapping.file_offset;
                    last.end = last.end.max(mapping.end);
                }
                None => recorded.push(Region { mapping, ambiguous: false }),
            }
        }
        Self { placed: Vec::new(), recorded, pages: HashMap::new() }
    }

    /// Puts a whole file at `start`.
    pub fn place(&mut self, path: &Path, start: u64) -> Result<()> {
        let (_, len) = open_regular_file(path)?;
        self.placed.push(Mapping {
            start,
            end: start.saturating_add(len),
            file_offset: 0,
            path: path.into(),
        });
        Ok(())
    }

    /// The end of a sentence that says that `address` has no code: why not, and what to do.
    pub fn explain_absence(&self, address: u64) -> String {
        let Some(Region { mapping, ambiguous }) = self.region_at(address) else {
            return "; add it with --code, or give the recording's filter with --range".into();
        };
        let (path, base) = (text::path(&mapping.path), mapping.start.wrapping_sub(mapping.file_offset));
        if *ambiguous {
            format!("; the recording has both {path} and other code there, so choose one with --code")
        } else {
            format!("; it is in {path}, which cannot be read here, so pass a copy with --code FILE@{base:#x}")
        }
    }

    fn region_at(&self, address: u64) -> Option<&Region> {
        let index = self.recorded.partition_point(|region| region.mapping.end <= address);
        self.recorded.get(index).filter(|region| region.mapping.start <= address)
    }

    /// The mapping that holds `address`, and the largest stretch around it that is all in that mapping and
    /// in one page.
    fn stretch_at(&self, address: u64) -> Option<(&Mapping, u64, u64)> {
        let recorded =
            self.region_at(address).filter(|region| !region.ambiguous).map(|region| &region.mapping);
        let (mut start, mut end) = (address & !(PAGE_LEN - 1), (address | (PAGE_LEN - 1)).saturating_add(1));
        for mapping in self.placed.iter().rev().chain(recorded) {
            if mapping.end <= address {
                start = start.max(mapping.end);
            } else if mapping.start > address {
                end = end.min(mapping.start);
            } else {
                return Some((mapping, start.max(mapping.start), end.min(mapping.end)));
            }
        }
        None
    }
}

fn read_stretch(mapping: &Mapping, start: u64, end: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; (end - start) as usize];
    let len = open_regular_file(&mapping.path)?.0.read_at(&mut bytes, mapping.offset_of(start))?;
    bytes.truncate(len);
    Ok(bytes)
}

impl Code for MappedCode {
    fn read(&mut self, address: u64, into: &mut [u8]) -> usize {
        let Some((mapping, start, end)) = self.stretch_at(address) else { return 0 };
        if !self.pages.contains_key(&start) {
            let bytes = read_stretch(mapping, start, end).unwrap_or_default();
            if self.pages.len() == MAX_CACHED_PAGES {
                self.pages.clear();
            }
            self.pages.insert(start, bytes);
        }
        let rest = self.pages[&start].get((address - start) as usize..).unwrap_or_default();
        let len = rest.len().min(into.len());
        into[..len].copy_from_slice(&rest[..len]);
        len
    }
}
