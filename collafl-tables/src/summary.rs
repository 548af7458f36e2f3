//! Figures about a program's tables, and what AFL's hash would make of the same edges.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::layout::map_size;
use crate::recover::block_at;
use crate::table::Table;

/// The size of the static control-flow graph, and how many of its edges each formula serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Basic blocks. A call ends one too.
    pub blocks: usize,
    /// Edges of conditional branches and jump tables: the sum of the three classes.
    pub edges: usize,
    /// Edges into a block with several predecessors, computed from the two keys.
    pub fmul: usize,
    /// Edges into a block with several predecessors, looked up in a table.
    pub fhash: usize,
    /// Edges into a block with one predecessor.
    pub fsingle: usize,
}

/// What [`crate::SlotMap::summary`] reports.
#[derive(Clone, Debug)]
pub struct Summary {
    /// One entry for each start module, in order.
    pub modules: Vec<Counts>,
    /// The sum over the modules.
    pub total: Counts,
    /// The bitmap's size in slots before the first run.
    pub map_size: usize,
    /// Static edges that would share their slot with another under AFL's hash.
    pub afl_colliding_edges: usize,
}

impl Summary {
    pub(crate) fn of(tables: &[&Table]) -> Self {
        let modules: Vec<_> = tables.iter().map(|table| table.counts()).collect();
        let sum = |field: fn(&Counts) -> usize| modules.iter().map(field).sum();
        let total = Counts {
            blocks: sum(|counts| counts.blocks),
            edges: sum(|counts| counts.edges),
            fmul: sum(|counts| counts.fmul),
            fhash: sum(|counts| counts.fhash),
            fsingle: sum(|counts| counts.fsingle),
        };
        Self {
            modules,
            total,
            map_size: map_size(total.edges),
            afl_colliding_edges: afl_colliding_edges(tables),
        }
    }
}

/// Gives each block a random 16-bit id and each edge the slot `(prev >> 1) ^ cur`, as AFL does.
fn afl_colliding_edges(tables: &[&Table]) -> usize {
    // A fixed seed makes the report repeatable.
    let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
    let mut edges_on_slot = vec![0usize; 1 << u16::BITS];
    for table in tables {
        let ids: Vec<u16> = table.blocks().iter().map(|_| random.random()).collect();
        for edge in table.edges() {
            let [prev, cur] = edge.map(|offset| ids[block_at(table.blocks(), offset)]);
            edges_on_slot[usize::from((prev >> 1) ^ cur)] += 1;
        }
    }
    edges_on_slot.into_iter().filter(|&edges| edges > 1).sum()
}
