//! Places blocks, and checks them when they are freed. Addresses are plain numbers, and zero is failure.

use core::mem::offset_of;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64};

use linux_raw_sys::errno::EEXIST;
use linux_raw_sys::general::{MAP_NORESERVE, MAP_POPULATE};
use ptfuzz_abi::heap::{ALIGNMENT, BEING_CHECKED, Block, CANARY, INDEX_BITS, PACKED, PAGED, Zone, notice};

use crate::machine::{self, settings};

const PAGE: u64 = ptfuzz_abi::layout::PAGE as u64;
/// Unmapped bytes before a block's pages, and after them, where a stride may take a program further.
const GAP_BEFORE: u64 = PAGE;
const GAP_AFTER: u64 = 4 * PAGE;
/// Each live block is a mapping, and the kernel allows a process 65,530.
const MAX_PAGED: u64 = 30_000;
/// A program that the target executes gets no more in all. An interpreter would take many seconds to start.
const MAX_PAGED_IN_HELPER: u64 = 2_000;
/// A larger block gets pages in any case.
const MAX_PACKED_SIZE: u64 = 16 * PAGE;
/// From this size on, an ordinary `malloc` could have failed too.
const HUGE: u64 = 1 << 30;

static HAS_TABLES: AtomicBool = AtomicBool::new(false);
static IS_HELPER: AtomicBool = AtomicBool::new(false);
static LIVE_PAGED: AtomicU64 = AtomicU64::new(0);

/// Ends a run that has outgrown the allocator. Failing an ordinary request instead could lead to a false report.
fn give_up() -> ! {
    machine::exit(0)
}

fn map_tables() {
    if HAS_TABLES.load(Acquire) {
        return;
    }
    let table = |zone: Zone| zone.cursor()..zone.cursor() + Zone::TABLE_LEN;
    for range in [table(PAGED), table(PACKED), PACKED.start..PACKED.start + PACKED.len] {
        // Another thread may have been first.
        if !matches!(machine::map(range, MAP_NORESERVE), Ok(()) | Err(EEXIST)) {
            give_up();
        }
    }
    IS_HELPER.store(!machine::leads_session(), Relaxed);
    HAS_TABLES.store(true, Release);
}

/// A word of the tables.
fn word(address: u64) -> &'static AtomicU64 {
    // SAFETY: the tables stay mapped, and are only reached through this function.
    unsafe { AtomicU64::from_ptr(address as *mut u64) }
}

macro_rules! field {
    ($entry:expr, $name:ident) => {
        word($entry + offset_of!(Block, $name) as u64)
    };
}

/// Where the block lies. Its start is zero until it is ready.
fn extent(entry: u64) -> Block {
    Block {
        start: field!(entry, start).load(Acquire),
        size: field!(entry, size).load(Relaxed),
        ..Block::default()
    }
}

/// Takes the zone's next entry, and its next `len` addresses.
fn reserve(zone: Zone, len: u64) -> (u64, u64) {
    let cursor = word(zone.cursor());
    loop {
        let seen = cursor.load(Acquire);
        let (index, slot) = zone.unpack(seen);
        if index + 1 == 1 << INDEX_BITS || slot + len > zone.start + zone.len {
            give_up();
        }
        // Every rival for this entry stores the same, so the table is in order before it grows.
        field!(zone.entry(index), slot).store(slot, Relaxed);
        if cursor.compare_exchange(seen, seen + 1 + (len << INDEX_BITS), AcqRel, Relaxed).is_ok() {
            return (zone.entry(index), slot);
        }
    }
}

/// A block of zeroes. `alignment` is a power of two.
pub fn allocate(size: u64, alignment: u64, caller: u64) -> u64 {
    let (settings, alignment) = (settings(), alignment.max(ALIGNMENT));
    if size.max(alignment) > settings.largest.min(PAGED.len / 16) {
        return 0;
    }
    map_tables();
    let ever_paged = || PAGED.unpack(word(PAGED.cursor()).load(Relaxed)).0;
    let is_out_of_pages = LIVE_PAGED.load(Relaxed) >= MAX_PAGED
        || IS_HELPER.load(Relaxed) && ever_paged() >= MAX_PAGED_IN_HELPER;
    let is_packed = is_out_of_pages && size + alignment <= MAX_PACKED_SIZE;
    let zone = if is_packed { PACKED } else { PAGED };
    let (entry, start) = if is_packed {
        let (entry, slot) = reserve(zone, alignment + size.next_multiple_of(ALIGNMENT) + ALIGNMENT);
        (entry, (slot + ALIGNMENT).next_multiple_of(alignment))
    } else {
        let len = size.next_multiple_of(PAGE);
        let (entry, slot) = reserve(zone, GAP_BEFORE + alignment.saturating_sub(PAGE) + len + GAP_AFTER);
        let first = (slot + GAP_BEFORE).next_multiple_of(alignment);
        // The canaries would fault a single page in at once anyway.
        if len != 0 && machine::map(first..first + len, if len == PAGE { MAP_POPULATE } else { 0 }).is_err() {
            return if size >= HUGE { 0 } else { give_up() };
        }
        LIVE_PAGED.fetch_add(1, Relaxed);
        (entry, if settings.guards_start != 0 { first } else { (first + len - size) & !(alignment - 1) })
    };
    for canaries in zone.canaries(&Block { start, size, ..Block::default() }) {
        for address in canaries {
            // SAFETY: canaries lie in the block's own pages or slot.
            unsafe { (address as *mut u8).write(CANARY) };
        }
    }
    field!(entry, size).store(size, Relaxed);
    field!(entry, allocated_by).store(caller, Relaxed);
    field!(entry, start).store(start, Release);
    if entry == settings.watched {
        machine::announce(notice::ALLOCATED, start);
    }
    start
}

fn check_canaries(zone: Zone, block: &Block) {
    // SAFETY: the caller has claimed the block, so its pages stay.
    let is_changed = |&address: &u64| unsafe { (address as *const u8).read_volatile() } != CANARY;
    let [before, mut after] = zone.canaries(block);
    if let Some(address) = after.find(is_changed).or_else(|| before.rev().find(is_changed)) {
        machine::report(notice::OVERWRITTEN, address);
    }
}

/// The entry of the block that starts at `address`, freed or not.
fn entry_at(zone: Zone, address: u64) -> Option<u64> {
    map_tables();
    zone.find(address, |at| word(at).load(Acquire)).filter(|&entry| extent(entry).start == address)
}

/// The size of a block that glibc's own `malloc` made, as it does for a library loaded with `RTLD_DEEPBIND`.
fn foreign_size(address: u64) -> Option<u64> {
    const FLAGS: u64 = 7;
    const IS_MAPPED: u64 = 2;
    // SAFETY: an ordinary `free` reads the same word, and would fault as this does.
    let header =
        address.is_multiple_of(ALIGNMENT).then(|| unsafe { ((address - 8) as *const u64).read() })?;
    let size = header & !FLAGS;
    (size.is_multiple_of(ALIGNMENT) && (32..4 * HUGE).contains(&size))
        .then(|| size - if header & IS_MAPPED != 0 { 16 } else { 8 })
}

/// `None` unless a live block starts at `address`.
pub fn size_of_block(address: u64) -> Option<u64> {
    let Some(zone) = Zone::of(address) else { return foreign_size(address) };
    let entry = entry_at(zone, address)?;
    (field!(entry, freed_by).load(Acquire) <= BEING_CHECKED).then(|| extent(entry).size)
}

/// Frees the block at `address`, which is not zero. Its addresses are never used again.
pub fn release(address: u64, caller: u64) {
    let refuse = || machine::report(notice::BAD_FREE, address);
    let Some(zone) = Zone::of(address) else {
        // Another allocator's block is left to leak.
        return foreign_size(address).map_or_else(refuse, drop);
    };
    let Some(entry) = entry_at(zone, address) else { return refuse() };
    while let Err(state) = field!(entry, freed_by).compare_exchange(0, caller, AcqRel, Acquire) {
        if state != BEING_CHECKED {
            refuse();
        }
        machine::yield_now();
    }
    let block = extent(entry);
    check_canaries(zone, &block);
    if entry == settings().watched {
        machine::announce(notice::FREED, address);
    }
    if zone == PAGED {
        LIVE_PAGED.fetch_sub(1, Relaxed);
        // SAFETY: only this call has claimed the block.
        unsafe { machine::unmap(block.pages()) };
    }
}

/// Always moves the block, so that a pointer to the old one faults.
pub fn reallocate(address: u64, size: u64, caller: u64) -> u64 {
    let old_size = size_of_block(address).unwrap_or_else(|| machine::report(notice::BAD_FREE, address));
    let moved = allocate(size, ALIGNMENT, caller);
    if moved != 0 {
        // SAFETY: both blocks are live, and at least that long.
        unsafe { machine::copy(moved, address, size.min(old_size)) };
        release(address, caller);
    }
    moved
}

/// Checks the blocks that were never freed, while other threads may still be freeing them.
pub fn check_all() {
    if !HAS_TABLES.load(Acquire) {
        return;
    }
    for zone in [PAGED, PACKED] {
        let (count, _) = zone.unpack(word(zone.cursor()).load(Acquire));
        for entry in (0..count).map(|index| zone.entry(index)) {
            let (block, state) = (extent(entry), field!(entry, freed_by));
            let claim = || state.compare_exchange(0, BEING_CHECKED, AcqRel, Relaxed).is_ok();
            // Even a claim that fails would write, and so copy the page of a forked process.
            if block.start != 0 && state.load(Relaxed) == 0 && claim() {
                check_canaries(zone, &block);
                state.store(0, Release);
            }
        }
    }
}
