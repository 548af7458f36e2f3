//! From a tracer's own numbers for edges to slots, and the hits of a run.

use collafl_tables::{Edge, SlotMap};
use hashbrown::HashSet;

use crate::Hit;

/// The slot of a number that stands for no covered edge.
pub const NO_SLOT: u32 = u32::MAX;

/// ((n − 1) mod 255) + 1, for n from 1 up.
pub fn fold(hits: u64) -> u8 {
    ((hits - 1) % 255 + 1) as u8
}

#[derive(Default)]
pub struct Bitmap {
    /// By the tracer's number.
    pub slots: Vec<u32>,
    /// Numbered edges that have no slot yet.
    waiting: Vec<(Edge, usize)>,
    taken: HashSet<u32>,
    /// Whether two numbers share an edge, as when a library has been loaded at two addresses.
    pub aliased: bool,
    pub hits: Vec<Hit>,
}

impl Bitmap {
    /// For when the tracer numbers its edges anew.
    pub fn forget_numbers(&mut self) {
        self.slots.clear();
        self.waiting.clear();
        self.taken.clear();
        self.aliased = false;
    }

    /// Says what the next number stands for.
    pub fn number(&mut self, edge: Option<Edge>) {
        self.waiting.extend(edge.map(|edge| (edge, self.slots.len())));
        self.slots.push(NO_SLOT);
    }

    /// Looks up the slots of new edges. In sorted order, so that every tracer hands out free slots alike.
    pub fn assign_slots(&mut self, map: &mut SlotMap) {
        self.waiting.sort_unstable();
        for (edge, number) in self.waiting.drain(..) {
            self.slots[number] = map.slot(edge);
            self.aliased |= !self.taken.insert(self.slots[number]);
        }
    }

    /// Takes the slots from these numbers, so that those which follow them are no aliases.
    pub fn retire(&mut self, numbers: &[u32]) {
        numbers.iter().for_each(|&number| self.slots[number as usize] = NO_SLOT);
        let slots = self.slots.iter().copied().filter(|&slot| slot != NO_SLOT);
        self.taken.clear();
        self.taken.extend(slots.clone());
        self.aliased = self.taken.len() < slots.count();
    }

    /// Adds up the hits of numbers that share an edge.
    pub fn merge_aliases(&mut self) {
        if self.aliased {
            self.merge_hits();
        }
    }

    /// Leaves one hit for each slot.
    pub fn merge_hits(&mut self) {
        self.hits.sort_unstable();
        self.hits.dedup_by(|next, kept| {
            let same = next.slot == kept.slot;
            if same {
                kept.count = fold(u64::from(kept.count) + u64::from(next.count));
            }
            same
        });
    }
}
