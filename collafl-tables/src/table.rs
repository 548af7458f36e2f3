//! One module's edges and slots, in a flat form that is used straight from the cache file.
//!
//! The formulas are evaluated when the table is built: a tracer asks for a slot only once for each edge, so a binary
//! search is fast enough, and processes that map the same file share its memory.

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use memmap2::Mmap;
use twox_hash::{XxHash3_64, XxHash3_128};

use crate::Counts;
use crate::recover::{Graph, block_at};
use crate::solver::{Formula, Link, Solution};

// The header, in 32-bit words. After it come the edges as sorted (branch, destination) pairs, the slot of each
// edge, the edge of each slot, and the starts of the blocks.
const CHECKSUM_WORDS: usize = 2;
const BLOCKS: usize = 2;
const EDGES: usize = 3;
const FMUL_EDGES: usize = 4;
const FHASH_EDGES: usize = 5;
const HEADER_WORDS: usize = 6;

/// Names a module by its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContentHash(pub u128);

impl ContentHash {
    pub fn of(bytes: &[u8]) -> Self {
        Self(XxHash3_128::oneshot(bytes))
    }

    /// The file name of what the cache keeps for this content.
    pub fn file_name(self) -> String {
        format!("{:032x}", self.0)
    }
}

enum Storage {
    Built(Vec<u32>),
    Mapped(Mmap),
}

/// The static edges of a module, on the slots `0..edge_count()`.
pub struct Table(Storage);

impl Table {
    pub fn build(graph: &Graph, content: ContentHash) -> Self {
        let block = |offset| block_at(&graph.blocks, offset) as u32;
        let links: Vec<_> =
            graph.edges.iter().map(|&(from, to)| Link { from: block(from), to: block(to) }).collect();
        let solution = Solution::find(graph.blocks.len(), &links);

        let mut words = Vec::with_capacity(HEADER_WORDS + 4 * links.len() + graph.blocks.len());
        words.resize(HEADER_WORDS, 0);
        words[BLOCKS] = graph.blocks.len() as u32;
        words[EDGES] = links.len() as u32;
        words.extend(graph.edges.iter().flat_map(|&(from, to)| [from, to]));
        let mut edge_of_slot = vec![0; links.len()];
        for (&link, index) in links.iter().zip(0..) {
            let slot = solution.slot(link);
            words.push(slot);
            edge_of_slot[slot as usize] = index;
            match solution.formulas[link.to as usize] {
                Some(Formula::Fmul { .. }) => words[FMUL_EDGES] += 1,
                Some(Formula::Fhash) => words[FHASH_EDGES] += 1,
                _ => {}
            }
        }
        words.extend(edge_of_slot);
        words.extend(&graph.blocks);
        let checksum = checksum(&words, content);
        cast_slice_mut(&mut words[..CHECKSUM_WORDS]).copy_from_slice(&checksum.to_ne_bytes());
        Self(Storage::Built(words))
    }

    /// Takes a cache file if it is whole and was built for `content`.
    pub fn from_file(file: Mmap, content: ContentHash) -> Option<Self> {
        let words: &[u32] = bytemuck::try_cast_slice(&file).ok()?;
        let header = words.get(..HEADER_WORDS)?;
        let is_whole = words.len() == HEADER_WORDS + 4 * header[EDGES] as usize + header[BLOCKS] as usize
            && checksum(words, content) == pod_read_unaligned(cast_slice(&header[..CHECKSUM_WORDS]));
        is_whole.then_some(Self(Storage::Mapped(file)))
    }

    pub fn bytes(&self) -> &[u8] {
        cast_slice(self.words())
    }

    /// Differs between tables of different modules, and between different tables of one.
    pub fn fingerprint(&self) -> u64 {
        pod_read_unaligned(cast_slice(&self.words()[..CHECKSUM_WORDS]))
    }

    pub fn edge_count(&self) -> u32 {
        self.words()[EDGES]
    }

    pub fn counts(&self) -> Counts {
        let [blocks, edges, fmul, fhash] =
            [BLOCKS, EDGES, FMUL_EDGES, FHASH_EDGES].map(|field| self.words()[field] as usize);
        Counts { blocks, edges, fmul, fhash, fsingle: edges - fmul - fhash }
    }

    /// (branch, destination) offsets, ascending.
    pub fn edges(&self) -> &[[u32; 2]] {
        self.after_columns(0)[..2 * self.edge_count() as usize].as_chunks().0
    }

    /// Where blocks start, ascending.
    pub fn blocks(&self) -> &[u32] {
        self.after_columns(4)
    }

    pub fn slot(&self, from: u64, to: u64) -> Option<u32> {
        let edge = [from.try_into().ok()?, to.try_into().ok()?];
        Some(self.after_columns(2)[self.edges().binary_search(&edge).ok()?])
    }

    /// The edge on a slot below [`Self::edge_count`].
    pub fn edge(&self, slot: u32) -> Option<[u32; 2]> {
        self.edges().get(*self.after_columns(3).get(slot as usize)? as usize).copied()
    }

    /// What follows the header and so many words for each edge.
    fn after_columns(&self, columns: usize) -> &[u32] {
        &self.words()[HEADER_WORDS + columns * self.edge_count() as usize..]
    }

    fn words(&self) -> &[u32] {
        match &self.0 {
            Storage::Built(words) => words,
            Storage::Mapped(file) => cast_slice(file),
        }
    }
}

fn checksum(words: &[u32], content: ContentHash) -> u64 {
    XxHash3_64::oneshot_with_seed(content.0 as u64, cast_slice(&words[CHECKSUM_WORDS..]))
}
