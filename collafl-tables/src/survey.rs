//! What lies around an edge: the static facts behind the seed policies.

use crate::recover::block_at;
use crate::table::Table;
use crate::{Edge, Location};

/// Bounds the work for one edge in code that calls much and branches little.
const MAX_BLOCKS: usize = 256;

/// What a run that takes an edge must have executed, and what it could have done instead.
#[derive(Clone, Debug)]
pub struct Survey<'a> {
    /// The edge itself.
    pub edge: Edge,
    /// The static edges of the same branch, this one included if it is one: the slot of each, and the number of
    /// paths that start at its destination.
    pub choices: Vec<(u32, u16)>,
    /// The branch's block, the destination's, and those that follow with no further edge: the start of each, and
    /// the number of its instructions that access memory.
    pub blocks: Vec<(Location, u16)>,
    /// The keywords and magic numbers that those blocks name.
    pub constants: Vec<&'a [u8]>,
}

impl<'a> Survey<'a> {
    /// `source` is the branch's table, whose slots start at `first_slot`.
    pub(crate) fn of(edge: Edge, source: &'a Table, first_slot: u32, destination: &'a Table) -> Option<Self> {
        let (from, to) = (edge.from.offset.try_into().ok()?, edge.to.offset.try_into().ok()?);
        let paths = |to| source.facts().get(block_at(source.blocks(), to)).map_or(1, |facts| facts.paths);
        let choices = source.edges_from(from).map(|(to, slot)| (first_slot + slot, paths(to))).collect();
        let mut survey = Self { edge, choices, blocks: Vec::new(), constants: Vec::new() };
        // Code that recovery has missed has no block.
        if !survey.choices.is_empty() {
            survey.add_block(edge.from, source, block_at(source.blocks(), from));
        }
        let mut blocks = Vec::from_iter(destination.blocks().binary_search(&to));
        let mut done = 0;
        while let Some(&block) = blocks.get(done).filter(|_| done < MAX_BLOCKS) {
            survey.add_block(edge.to, destination, block);
            let facts = destination.facts()[block];
            for next in facts.target().into_iter().chain(facts.goes_on().then_some(block + 1)) {
                if !blocks.contains(&next) {
                    blocks.push(next);
                }
            }
            done += 1;
        }
        Some(survey)
    }

    fn add_block(&mut self, neighbour: Location, table: &'a Table, block: usize) {
        let start = Location { offset: table.blocks()[block].into(), ..neighbour };
        if self.blocks.first().is_none_or(|first| first.0 != start) {
            self.blocks.push((start, table.facts()[block].memory()));
            self.constants.extend(table.constants_of(block));
        }
    }
}
