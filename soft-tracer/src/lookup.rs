//! The two tables through which a [dispatch](crate::indirect) finds its landing.

use std::sync::atomic::{Ordering, fence};

use hashbrown::HashMap;
use memmap2::MmapMut;
use ptfuzz_abi::context::INDIRECT_EXIT;
use ptfuzz_abi::context::reg::{RAX, RCX, RSP};
use ptfuzz_abi::layout::LOOKUP;

use crate::asm::{Cell, Width};
use crate::cache::{Cache, Writer};

/// Each table is indexed by 16 bits, which `movzx` extracts without touching the flags.
const ENTRIES: usize = 1 << 16;
pub const RETURN_ENTRY: Cell = Cell::Element(LOOKUP.offset, RAX, 3);
pub const EDGE_ENTRY: Cell = Cell::Element(LOOKUP.offset + 8 * ENTRIES as u32, RCX, 3);

/// The two tables and the stubs that all dispatches share.
pub struct Lookup {
    tables: MmapMut,
    /// New entries by index, whose landings may not be written yet.
    unpublished: HashMap<usize, u64>,
    /// Starts a dispatch from the scratch area's `target` and `site`. The first code in the cache.
    pub enter: u64,
    /// Goes on from a return that landed in the wrong place.
    pub stray_return: u64,
    /// Ends every chain.
    unknown_edge: u64,
}

impl Lookup {
    pub fn new(tables: MmapMut) -> Self {
        Self { tables, unpublished: HashMap::new(), enter: 0, stray_return: 0, unknown_edge: 0 }
    }

    /// Emits the shared stubs into an empty cache.
    pub fn emit_stubs(&mut self, cache: &mut Cache) {
        let mut out = cache.code();
        let hash_and_jump = |out: &mut Writer| {
            out.add_cell(RCX, Cell::SITE);
            out.low_word(RCX, RCX);
            out.jump_through(EDGE_ENTRY);
        };
        self.enter = out.here();
        out.spill(RAX);
        out.spill(RCX);
        out.save_flags();
        out.load_cell(Width::Qword, RCX, Cell::TARGET);
        hash_and_jump(&mut out);

        self.stray_return = out.here();
        out.spill(RCX);
        out.load_cell(Width::Qword, RCX, Cell::TARGET);
        out.store(RSP, -8, RCX);
        hash_and_jump(&mut out);

        self.unknown_edge = out.here();
        out.restore_flags();
        out.reload(RAX);
        out.reload(RCX);
        out.set_cell(Cell::EXIT, INDIRECT_EXIT);
        out.jump_through(Cell::LINK_ENTRY);
    }

    pub fn clear(&mut self) {
        self.unpublished.clear();
        let (stray, unknown) = (self.stray_return.to_le_bytes(), self.unknown_edge.to_le_bytes());
        let (returns, edges) = self.entries().split_at_mut(ENTRIES);
        returns.fill(stray);
        edges.fill(unknown);
    }

    fn entries(&mut self) -> &mut [[u8; 8]] {
        self.tables.as_chunks_mut().0
    }

    fn entry(&mut self, index: usize) -> u64 {
        self.unpublished.get(&index).copied().unwrap_or_else(|| u64::from_le_bytes(self.entries()[index]))
    }

    /// Gives the entry for `address` to `landing`, unless another return address has it.
    pub fn claim_return(&mut self, address: u64, landing: u64) -> bool {
        let index = usize::from(address as u16);
        let free = self.entry(index) == self.stray_return;
        if free {
            self.unpublished.insert(index, landing);
        }
        free
    }

    /// Puts `landing` at the head of its chain and returns the rest.
    pub fn push_edge(&mut self, site: u32, to: u64, landing: u64) -> u64 {
        let index = ENTRIES + usize::from((to as u16).wrapping_add(site as u16));
        let rest = self.entry(index);
        self.unpublished.insert(index, landing);
        rest
    }

    /// Shows the new entries to the target. Call it only when their code is whole: while one process waits for a
    /// translation, its relatives run on.
    pub fn publish(&mut self) {
        fence(Ordering::Release);
        for (index, landing) in std::mem::take(&mut self.unpublished) {
            self.entries()[index] = landing.to_le_bytes();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_target_sees_no_landing_until_it_is_published() {
        let mut lookup = Lookup::new(MmapMut::map_anon(LOOKUP.len).unwrap());
        (lookup.stray_return, lookup.unknown_edge) = (1, 2);
        lookup.clear();
        let seen = |lookup: &mut Lookup| [7, ENTRIES + 7].map(|at| u64::from_le_bytes(lookup.entries()[at]));

        assert!(lookup.claim_return(7, 100) && !lookup.claim_return(0x1_0007, 200));
        assert_eq!([lookup.push_edge(3, 4, 300), lookup.push_edge(2, 5, 400)], [2, 300]);
        assert_eq!(seen(&mut lookup), [1, 2]);
        lookup.publish();
        assert_eq!(seen(&mut lookup), [100, 400]);

        assert_eq!(lookup.push_edge(3, 4, 500), 400);
        lookup.clear();
        lookup.publish();
        assert_eq!(seen(&mut lookup), [1, 2]);
    }
}
