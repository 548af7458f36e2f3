//! What the guarded allocator and the native runner agree on. `docs/heap-checking.md` has the design.

use core::mem::offset_of;
use core::ops::Range;

use crate::layout::{ATTIC, PAGE};

const PAGE_LEN: u64 = PAGE as u64;

/// What every block is aligned to, as by any x86-64 `malloc`.
pub const ALIGNMENT: u64 = 16;
/// The bytes next to a block. It is neither text nor the end of a string.
pub const CANARY: u8 = 0xb7;
/// A zone's blocks are numbered with so many bits.
pub const INDEX_BITS: u32 = 22;

/// A stretch of addresses that is handed out once, from the bottom up, and the table of its blocks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Zone {
    /// Its lowest address.
    pub start: u64,
    /// Its size in bytes.
    pub len: u64,
    /// How many bytes on each side of a block are canaries, where the page has room for them.
    canary_len: u64,
}

/// Each block has pages of its own between unmapped gaps, and loses them when it is freed.
pub const PAGED: Zone = Zone { start: ATTIC.start - (2 << 40), len: 1 << 40, canary_len: 128 };
/// For small blocks once the process nears the kernel's limit on mappings. They have only canaries.
pub const PACKED: Zone =
    Zone { start: PAGED.start + PAGED.len + (1 << 30), len: 1 << 30, canary_len: ALIGNMENT };

/// An entry of a zone's table. Entries are in the order of their addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Block {
    /// Where the addresses that belong to it begin. They end at the next block's.
    pub slot: u64,
    /// What the program was given.
    pub start: u64,
    /// What it asked for.
    pub size: u64,
    /// The return address of that call.
    pub allocated_by: u64,
    /// The return address of the call that freed it, or zero.
    pub freed_by: u64,
}

impl Zone {
    /// Bytes from [`cursor`](Self::cursor) to the end of the table.
    pub const TABLE_LEN: u64 = PAGE_LEN + ((size_of::<Block>() as u64) << INDEX_BITS);

    /// The zone that `address` lies in.
    pub fn of(address: u64) -> Option<Self> {
        [PAGED, PACKED].into_iter().find(|zone| address.wrapping_sub(zone.start) < zone.len)
    }

    /// The address of the word that [`unpack`](Self::unpack) reads.
    pub const fn cursor(self) -> u64 {
        self.start - (1 << 29)
    }

    /// How many blocks there have been, and the first address that is no block's.
    pub const fn unpack(self, cursor: u64) -> (u64, u64) {
        (cursor & ((1 << INDEX_BITS) - 1), self.start + (cursor >> INDEX_BITS))
    }

    /// The address of a block's entry, which also serves as the block's name.
    pub const fn entry(self, index: u64) -> u64 {
        self.cursor() + PAGE_LEN + index * size_of::<Block>() as u64
    }

    /// The entry of the block that `address` belongs to. `word` reads the target's memory.
    pub fn find(self, address: u64, mut word: impl FnMut(u64) -> u64) -> Option<u64> {
        let (count, end) = self.unpack(word(self.cursor()));
        let (mut low, mut high) = (0, count);
        while high - low > 1 {
            let middle = low + (high - low) / 2;
            *(if word(self.entry(middle)) <= address { &mut low } else { &mut high }) = middle;
        }
        (count > 0 && address < end).then(|| self.entry(low))
    }

    /// The same in any zone, with the block, if that is ready.
    pub fn block_around(address: u64, mut word: impl FnMut(u64) -> u64) -> Option<(u64, Block)> {
        let entry = Self::of(address)?.find(address, &mut word)?;
        let mut field = |offset: usize| word(entry + offset as u64);
        let block = Block {
            slot: field(offset_of!(Block, slot)),
            start: field(offset_of!(Block, start)),
            size: field(offset_of!(Block, size)),
            allocated_by: field(offset_of!(Block, allocated_by)),
            freed_by: field(offset_of!(Block, freed_by)),
        };
        (block.start != 0).then_some((entry, block))
    }

    /// The canaries before a block and after it.
    pub fn canaries(self, block: &Block) -> [Range<u64>; 2] {
        let room = if self == PAGED { block.pages() } else { 0..u64::MAX };
        [
            (block.start - self.canary_len).max(room.start)..block.start,
            block.end()..(block.end() + self.canary_len).min(room.end),
        ]
    }
}

/// In [`Block::freed_by`] while the canaries of a live block are read.
pub const BEING_CHECKED: u64 = 1;

impl Block {
    /// Whether it has been freed.
    pub fn is_freed(&self) -> bool {
        self.freed_by > BEING_CHECKED
    }

    /// The first address after it.
    pub fn end(&self) -> u64 {
        self.start.wrapping_add(self.size)
    }

    /// The pages that it touches.
    pub fn pages(&self) -> Range<u64> {
        self.start & !(PAGE_LEN - 1)..self.end().wrapping_add(PAGE_LEN - 1) & !(PAGE_LEN - 1)
    }
}

/// The name under which the allocator's image exports its [`Settings`].
pub const SETTINGS_SYMBOL: &str = "ptfuzz_guard_settings";

/// Written into the allocator's image before the target starts.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Settings {
    /// Not zero if a block starts with its first page, rather than ends with its last.
    pub guards_start: u64,
    /// Larger requests fail.
    pub largest: u64,
    /// The entry of a block whose allocation and release are announced.
    pub watched: u64,
}

/// What the allocator tells its tracer, in RAX, with an address in RDI. An error is a `ud2`, the others an `int3`.
pub mod notice {
    const BASE: u64 = u64::from_be_bytes(*b"ptguard\0");

    /// The watched block is ready.
    pub const ALLOCATED: u64 = BASE;
    /// The watched block has been freed.
    pub const FREED: u64 = BASE + 1;
    /// The canary at this address has changed.
    pub const OVERWRITTEN: u64 = BASE + 2;
    /// This address was given to `free` or `realloc`, and is not that of a live block.
    pub const BAD_FREE: u64 = BASE + 3;
}
