//! The two tables through which a [dispatch](crate::indirect) finds its landing.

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
    /// Starts a dispatch from the scratch area's `target` and `site`. The first code in the cache.
    pub enter: u64,
    /// Goes on from a return that landed in the wrong place.
    pub stray_return: u64,
    /// Ends every chain.
    unknown_edge: u64,
}

impl Lookup {
    pub fn new(tables: MmapMut) -> Self {
        Self { tables, enter: 0, stray_return: 0, unknown_edge: 0 }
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
        let (stray, unknown) = (self.stray_return.to_le_bytes(), self.unknown_edge.to_le_bytes());
        let (returns, edges) = self.entries().split_at_mut(ENTRIES);
        returns.fill(stray);
        edges.fill(unknown);
    }

    fn entries(&mut self) -> &mut [[u8; 8]] {
        self.tables.as_chunks_mut().0
    }

    /// Gives the entry for `address` to `landing`, unless another return address has it.
    pub fn claim_return(&mut self, address: u64, landing: u64) -> bool {
        let unclaimed = self.stray_return.to_le_bytes();
        let entry = &mut self.entries()[usize::from(address as u16)];
        let free = *entry == unclaimed;
        if free {
            *entry = landing.to_le_bytes();
        }
        free
    }

    /// Puts `landing` at the head of its chain and returns the rest.
    pub fn push_edge(&mut self, site: u32, to: u64, landing: u64) -> u64 {
        let entry = &mut self.entries()[ENTRIES + usize::from((to as u16).wrapping_add(site as u16))];
        u64::from_le_bytes(std::mem::replace(entry, landing.to_le_bytes()))
    }
}
