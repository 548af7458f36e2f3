//! What the seed policies need to know about each block.

use bytemuck::{Pod, Zeroable};

use super::block_at;
use super::code::{Code, INSTRUCTION, LAST, MEMORY};

const NO_BLOCK: u32 = u32::MAX;
const GOES_ON: u16 = 1 << 15;

/// One block's facts, as the table stores them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct BlockFacts {
    /// The index of the block that it jumps to or calls directly.
    target: u32,
    /// How many paths start here and end with the function. Cycles are cut, and the count saturates.
    pub paths: u16,
    /// Its instructions that access memory, and [`GOES_ON`].
    memory_and_flag: u16,
}

// SAFETY: the fields are integers, and `repr(C)` leaves no padding between or after them.
unsafe impl Zeroable for BlockFacts {}
// SAFETY: as above.
unsafe impl Pod for BlockFacts {}

impl BlockFacts {
    pub fn memory(self) -> u16 {
        self.memory_and_flag & !GOES_ON
    }

    pub fn target(self) -> Option<usize> {
        (self.target != NO_BLOCK).then_some(self.target as usize)
    }

    /// Whether the next block follows with no edge, at once or after a call.
    pub fn goes_on(self) -> bool {
        self.memory_and_flag & GOES_ON != 0
    }
}

/// The facts of each of `blocks`. `edges` are sorted, and `transfers` are the direct jumps and calls.
pub fn gather(
    code: &Code,
    blocks: &[u32],
    edges: &[(u32, u32)],
    transfers: &[(u32, u32)],
) -> Vec<BlockFacts> {
    let mut facts: Vec<_> = (0..blocks.len()).map(|index| read_marks(code, blocks, index)).collect();
    for &(from, to) in transfers {
        if let Ok(target) = blocks.binary_search(&to) {
            facts[block_at(blocks, from)].target = target as u32;
        }
    }
    count_paths(&mut facts, blocks, edges);
    facts
}

fn read_marks(code: &Code, blocks: &[u32], index: usize) -> BlockFacts {
    let len = blocks.get(index + 1).map_or(usize::MAX, |next| (next - blocks[index]) as usize);
    let marks = code.locate(blocks[index]).map_or(&[][..], |(piece, at)| &code.marks[piece][at..]);
    let (mut memory, mut goes_on) = (0, len < marks.len());
    for &marks in marks.iter().take(len).filter(|&&marks| marks & INSTRUCTION != 0) {
        memory = (memory + u16::from(marks & MEMORY != 0)).min(!GOES_ON);
        goes_on &= marks & LAST == 0;
    }
    BlockFacts { target: NO_BLOCK, paths: 0, memory_and_flag: memory | if goes_on { GOES_ON } else { 0 } }
}

/// Depth first, with a stack of its own since paths can be long. A step to a block on the stack is cut.
fn count_paths(facts: &mut [BlockFacts], blocks: &[u32], edges: &[(u32, u32)]) {
    let mut first_edges = Vec::with_capacity(blocks.len() + 1);
    let mut edge = 0;
    for &start in blocks {
        edge += edges[edge..].iter().take_while(|edge| edge.0 < start).count();
        first_edges.push(edge as u32);
    }
    first_edges.push(edges.len() as u32);
    let successor = |block: usize, own: BlockFacts, number: usize| match &edges
        [first_edges[block] as usize..first_edges[block + 1] as usize]
    {
        [] if number > 0 => None,
        [] if own.goes_on() => Some(block + 1),
        [] => own.target(),
        edges => Some(block_at(blocks, edges.get(number)?.1)),
    };

    let mut entered = vec![false; blocks.len()];
    // Each block on the way, the number of its next successor, and the paths through the earlier ones.
    let mut stack: Vec<(usize, usize, u16)> = Vec::new();
    for root in 0..blocks.len() {
        if !std::mem::replace(&mut entered[root], true) {
            stack.push((root, 0, 0));
        }
        while let Some((block, number, sum)) = stack.pop() {
            match successor(block, facts[block], number) {
                None => facts[block].paths = sum.max(1),
                Some(next) if !std::mem::replace(&mut entered[next], true) => {
                    stack.extend([(block, number, sum), (next, 0, 0)]);
                }
                Some(next) => stack.push((block, number + 1, sum.saturating_add(facts[next].paths))),
            }
        }
    }
}
