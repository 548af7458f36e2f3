//! One module's edges and slots, in a flat form that is used straight from the cache file.
//!
//! The formulas are evaluated when the table is built: a tracer asks for a slot only once for each edge, so a binary
//! search is fast enough, and processes that map the same file share its memory.

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use memmap2::Mmap;
use twox_hash::{XxHash3_64, XxHash3_128};

use crate::Counts;
use crate::recover::{BlockFacts, Graph, block_at, read_list};
use crate::solver::{Formula, Link, Solution};

// The header, in 32-bit words. After it come the edges as sorted (branch, destination) pairs, the slot of each
// edge, the edge of each slot, the starts of the blocks, their facts, and the uses and lists of constants.
const CHECKSUM_WORDS: usize = 2;
const BLOCKS: usize = 2;
const EDGES: usize = 3;
const FMUL_EDGES: usize = 4;
const FHASH_EDGES: usize = 5;
const USES: usize = 6;
const LIST_WORDS: usize = 7;
const HEADER_WORDS: usize = 8;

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

        let mut words = vec![0; HEADER_WORDS];
        words[BLOCKS] = graph.blocks.len() as u32;
        words[EDGES] = links.len() as u32;
        words[USES] = graph.constants.uses.len() as u32;
        words[LIST_WORDS] = graph.constants.lists.len().div_ceil(4) as u32;
        let len = word_count(&words);
        words.reserve_exact(len - HEADER_WORDS);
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
        words.extend(cast_slice::<_, u32>(&graph.facts));
        words.extend(graph.constants.uses.as_flattened());
        let lists = words.len();
        words.resize(len, 0);
        cast_slice_mut(&mut words[lists..])[..graph.constants.lists.len()]
            .copy_from_slice(&graph.constants.lists);
        let checksum = checksum(&words, content);
        cast_slice_mut(&mut words[..CHECKSUM_WORDS]).copy_from_slice(&checksum.to_ne_bytes());
        Self(Storage::Built(words))
    }

    /// Takes a cache file if it is whole and was built for `content`.
    pub fn from_file(file: Mmap, content: ContentHash) -> Option<Self> {
        let words: &[u32] = bytemuck::try_cast_slice(&file).ok()?;
        let header = words.get(..HEADER_WORDS)?;
        let is_whole = words.len() == word_count(header)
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
        &self.after_columns(4)[..self.words()[BLOCKS] as usize]
    }

    /// One for each block.
    pub fn facts(&self) -> &[BlockFacts] {
        let blocks = self.blocks().len();
        cast_slice(&self.after_columns(4)[blocks..3 * blocks])
    }

    /// The constants that a block's instructions name.
    pub fn constants_of(&self, block: usize) -> impl Iterator<Item = &[u8]> {
        let blocks = self.blocks();
        let (uses, lists) =
            self.after_columns(4)[3 * blocks.len()..].split_at(2 * self.words()[USES] as usize);
        let (uses, lists): (&[[u32; 2]], &[u8]) = (uses.as_chunks().0, cast_slice(lists));
        let end = blocks.get(block + 1).map_or(u32::MAX, |&next| next);
        let own = uses[uses.partition_point(|&[at, _]| at < blocks[block])..].iter();
        own.take_while(move |&&[at, _]| at < end).flat_map(|&[_, list]| read_list(&lists[list as usize..]))
    }

    /// The destination and the slot of each edge of a branch.
    pub fn edges_from(&self, branch: u32) -> impl Iterator<Item = (u32, u32)> {
        let first = self.edges().partition_point(|&[from, _]| from < branch);
        let edges = self.edges()[first..].iter().zip(&self.after_columns(2)[first..]);
        edges.map_while(move |(&[from, to], &slot)| (from == branch).then_some((to, slot)))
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

fn word_count(header: &[u32]) -> usize {
    let sizes = [(EDGES, 4), (BLOCKS, 3), (USES, 2), (LIST_WORDS, 1)];
    HEADER_WORDS + sizes.iter().map(|&(field, words)| header[field] as usize * words).sum::<usize>()
}

fn checksum(words: &[u32], content: ContentHash) -> u64 {
    XxHash3_64::oneshot_with_seed(content.0 as u64, cast_slice(&words[CHECKSUM_WORDS..]))
}
