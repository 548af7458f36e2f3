//! Control-flow recovery: the blocks of a module and the edges that can be known without running it.

mod code;
mod constants;
mod explorer;
mod facts;
mod guess;
mod jump_table;
mod trail;

use std::ops::Range;

pub use self::code::Flow;
use self::code::{BLOCK, Code, INSTRUCTION};
pub use self::constants::{Constants, read_list};
use self::explorer::Explorer;
pub use self::facts::BlockFacts;
use crate::elf::{Image, Pointers};

/// A module's blocks and static edges, as offsets.
pub struct Graph {
    /// Where blocks start, ascending. Each holds at most one branch with edges.
    pub blocks: Vec<u32>,
    /// (branch, start of the destination block), ascending and distinct.
    pub edges: Vec<(u32, u32)>,
    /// One for each block.
    pub facts: Vec<BlockFacts>,
    pub constants: Constants,
}

/// The index of the block that holds `offset`, which must not lie before the first block.
pub fn block_at(blocks: &[u32], offset: u32) -> usize {
    blocks.partition_point(|&start| start <= offset).saturating_sub(1)
}

/// Recovers the graph, going from the surest evidence to the weakest. The result depends on the file alone.
pub fn recover(image: &Image) -> Graph {
    let frames = without_overlaps(image.frames());
    let sections = image.code_sections();
    // Without section headers only a frame description tells code from the constants in the same segment.
    let (pieces, all_code) = if sections.is_empty() {
        (image.code_segments(), frames.clone())
    } else {
        let ranges = sections.iter().map(|section| section.range()).collect();
        (sections, ranges)
    };
    let pointers = Pointers::of(image);
    let mut explorer = Explorer::new(Code::new(image, pieces), &pointers, &frames);

    for start in frames.iter().map(|frame| frame.start).chain(image.declared_functions()) {
        explorer.add_function(start);
    }
    explorer.explore();

    for target in pointers.targets() {
        guess::try_pointer(&mut explorer, target);
    }
    // Exploring one reference can add more.
    let mut tried = 0;
    while let Some(&reference) = explorer.references.get(tried) {
        guess::try_pointer(&mut explorer, reference);
        tried += 1;
    }
    for range in all_code {
        guess::sweep(&mut explorer, range);
    }
    explorer.references.extend(pointers.targets());
    explorer.close_open_tables();
    let constants = Constants::gather(image, &pointers, &explorer.mentions, &explorer.references);
    into_graph(explorer, constants)
}

fn without_overlaps(mut ranges: Vec<Range<u32>>) -> Vec<Range<u32>> {
    ranges.sort_by_key(|range| range.start);
    let mut end = 0;
    ranges.retain(|range| {
        let is_clear = range.start >= end && !range.is_empty();
        if is_clear {
            end = range.end;
        }
        is_clear
    });
    ranges
}

fn into_graph(Explorer { mut code, mut edges, transfers, .. }: Explorer, constants: Constants) -> Graph {
    edges.retain(|&(_, to)| code.marks_at(to).is_some_and(|marks| marks & INSTRUCTION != 0));
    edges.sort_unstable();
    edges.dedup();
    // Where instructions overlap, two branches can follow one block start; the second gets a block of its own.
    for pair in edges.windows(2) {
        let (earlier, later) = (pair[0].0, pair[1].0);
        let starts_block = |at| code.marks_at(at).is_some_and(|marks| !marks & (BLOCK | INSTRUCTION) == 0);
        if earlier != later && !(earlier + 1..=later).any(starts_block) {
            code.mark(later, BLOCK);
        }
    }
    let blocks = code.blocks();
    Graph { facts: facts::gather(&code, &blocks, &edges, &transfers), blocks, edges, constants }
}
