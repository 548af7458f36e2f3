//! Which pages and mappings differ from the snapshot.
//!
//! The snapshot's writable memory is write-protected. The first write to a page saves it and makes it *hot*:
//! writable, and copied back after every run until it has stayed clean for a while. Mappings that a run
//! removes are *parked* out of the way with their page tables, and moved back afterwards.

use core::ops::Range;

use arrayvec::ArrayVec;
use linux_raw_sys::errno::EFAULT;
use linux_raw_sys::general::{
    __NR_mprotect, __NR_mremap, __NR_munmap, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_READ, PROT_WRITE,
};
use ptfuzz_abi::buckets::Avx2;
use ptfuzz_abi::layout::{PAGE, PRISTINE};

use super::heap::KeptHeap;
use super::regions::{Region, Regions};
use crate::machine::cpu::restore_page;
use crate::machine::fixed::Global;
use crate::machine::kernel::Stop;
use crate::machine::user;

const PAGE_LEN: u64 = PAGE as u64;
const MAX_HOT: usize = PRISTINE.len / PAGE;
const MAX_CHANGES: usize = 1024;

/// Copying a page back costs about a hundredth of protecting it and taking its fault again.
const COOLING_RUNS: u32 = 100;

/// The kernel moves a whole page table at once if both places are alike modulo this.
const TABLE_SPAN: u64 = 2 << 20;

static TRACKER: Global<Tracker> = Global::new(Tracker {
    regions: Regions::new(),
    active: false,
    avx2: None,
    heap: KeptHeap::NONE,
    hot: ArrayVec::new_const(),
    free_copies: ArrayVec::new_const(),
    added: ArrayVec::new_const(),
    parked: ArrayVec::new_const(),
    reprotected: ArrayVec::new_const(),
});

pub fn tracker() -> &'static mut Tracker {
    TRACKER.get()
}

struct Hot {
    page: u64,
    /// Where its contents at the snapshot are.
    copy: u64,
    /// Their first word, which shows when a wild write has run over the copy.
    first_word: u64,
    clean_runs: u32,
}

pub struct Tracker {
    pub regions: Regions,
    active: bool,
    avx2: Option<Avx2>,
    heap: KeptHeap,
    hot: ArrayVec<Hot, MAX_HOT>,
    free_copies: ArrayVec<u64, MAX_HOT>,
    /// Address ranges in which this run has mapped something.
    added: ArrayVec<Range<u64>, MAX_CHANGES>,
    /// Parts of the snapshot that this run has removed, and where they are kept.
    parked: ArrayVec<(Range<u64>, u64), MAX_CHANGES>,
    /// Parts of the snapshot that this run has given another protection; the last entry counts.
    reprotected: ArrayVec<(Range<u64>, u32), MAX_CHANGES>,
}

impl Tracker {
    pub fn is_active(&self) -> bool {
        self.active
    }

    pub fn start(&mut self, avx2: Option<Avx2>) {
        self.active = true;
        self.avx2 = avx2;
        self.each_piece(0..u64::MAX, |tracker, piece| {
            if piece.protection & PROT_WRITE != 0
                && !protect(piece.start..piece.end, watched(piece.protection))
            {
                tracker.stop();
            }
        });
    }

    pub fn stop(&mut self) {
        self.each_piece(0..u64::MAX, |_, piece| {
            if piece.protection & PROT_WRITE != 0 {
                protect(piece.start..piece.end, piece.protection);
            }
        });
        self.heap.give_up();
        self.active = false;
    }

    /// The first stretch in `range` that still belongs to the snapshot and has one protection, as the target
    /// sees it.
    pub fn piece(&self, mut range: Range<u64>) -> Option<Region> {
        if !self.active {
            return None;
        }
        loop {
            let mut piece = self.regions.from(range.start)?;
            (piece.start, piece.end) = (piece.start.max(range.start), piece.end.min(range.end));
            if piece.start >= piece.end {
                return None;
            }
            if let Some((gone, _)) = self.parked.iter().find(|(gone, _)| gone.contains(&piece.start)) {
                range.start = gone.end;
                continue;
            }
            for (changed, protection) in &self.reprotected {
                if changed.contains(&piece.start) {
                    piece.protection = *protection;
                }
            }
            let changes =
                self.parked.iter().map(|(gone, _)| gone).chain(self.reprotected.iter().map(|(at, _)| at));
            for border in changes.flat_map(|change| [change.start, change.end]).filter(|&at| at > piece.start)
            {
                piece.end = piece.end.min(border);
            }
            return Some(piece);
        }
    }

    pub fn each_piece(&mut self, mut range: Range<u64>, mut visit: impl FnMut(&mut Self, Region)) {
        while let Some(piece) = self.piece(range.clone()) {
            range.start = piece.end;
            visit(self, piece);
        }
    }

    pub fn on_write_fault(&mut self, address: u64) -> bool {
        let page = address & !(PAGE_LEN - 1);
        let range = page..page.saturating_add(PAGE_LEN);
        let Some(piece) = self.piece(range.clone()).filter(|piece| piece.protection & PROT_WRITE != 0) else {
            return false;
        };
        // Only a change of protection makes a hot page fault again.
        let saved = self.was_reprotected(page) && self.hot.iter().any(|hot| hot.page == page);
        if !(saved || self.save(page)) || !protect(range, piece.protection) {
            self.stop();
        }
        true
    }

    fn save(&mut self, page: u64) -> bool {
        let copy = self.free_copies.pop().unwrap_or(PRISTINE.address() + PAGE_LEN * self.hot.len() as u64);
        !self.hot.is_full()
            && user::copy(copy, page, PAGE).is_ok()
            && self.hot.try_push(Hot { page, copy, first_word: first_word(copy), clean_runs: 0 }).is_ok()
    }

    fn was_reprotected(&self, page: u64) -> bool {
        self.reprotected.iter().any(|(changed, _)| changed.contains(&page))
    }

    /// Tries [`KeptHeap::resize`], and otherwise leaves the heap to the caller.
    pub fn resize_heap(&mut self, floor: u64, old: u64, new: u64) -> bool {
        let is_done = self.active && self.heap.resize(floor, old, new);
        if !is_done {
            self.before_changing(&(0..u64::MAX));
        }
        is_done
    }

    /// Called before the target maps, unmaps or protects `range`, which must then be as it believes.
    pub fn before_changing(&mut self, range: &Range<u64>) {
        if self.heap.overlaps(range)
            && let lent = self.heap.give_up()
            && !lent.is_empty()
        {
            self.add(lent);
        }
    }

    /// Notes a new mapping.
    pub fn add(&mut self, range: Range<u64>) {
        if !self.active {
            return;
        }
        let touches = |known: &&mut Range<u64>| known.start <= range.end && range.start <= known.end;
        if let Some(known) = self.added.iter_mut().rev().find(touches) {
            *known = known.start.min(range.start)..known.end.max(range.end);
        } else if self.added.try_push(range).is_err() {
            self.stop();
        }
    }

    /// Notes that the kernel has given `range` a new protection, and goes on watching it.
    pub fn reprotect(&mut self, range: Range<u64>, protection: u32) {
        let mut complete = true;
        self.each_piece(range, |tracker, piece| {
            let changed = piece.start..piece.end;
            tracker.reprotected.retain(|(known, _)| *known != changed);
            complete &= tracker.reprotected.try_push((changed.clone(), protection)).is_ok()
                && (protection & PROT_WRITE == 0 || protect(changed, watched(protection)));
        });
        if !complete {
            self.stop();
        }
    }

    /// Moves a piece of the snapshot to the attic, and returns where it is. `None` if tracking has ended.
    pub fn park(&mut self, piece: Range<u64>) -> Option<u64> {
        let attic = self.regions.attic();
        let free = self.parked.last().map_or(attic.start, |(gone, at)| at + (gone.end - gone.start));
        let place = free + (piece.start.wrapping_sub(free) % TABLE_SPAN);
        if place + (piece.end - piece.start) > attic.end || !self.park_at(piece, place) {
            self.stop();
        }
        self.active.then_some(place)
    }

    fn park_at(&mut self, range: Range<u64>, place: u64) -> bool {
        let len = range.end - range.start;
        match if self.parked.is_full() { Err(Stop::Block) } else { relocate(range.start, len, place) } {
            Ok(_) => self.parked.try_push((range, place)).is_ok(),
            // Older kernels move one mapping at a time, and hot pages have split this one.
            Err(Stop::Errno(EFAULT)) if len > PAGE_LEN => {
                let half = len / PAGE_LEN / 2 * PAGE_LEN;
                self.park_at(range.start..range.start + half, place)
                    && self.park_at(range.start + half..range.end, place + half)
            }
            Err(_) => false,
        }
    }

    pub fn restore(&mut self) -> bool {
        let mut complete = self.heap.restore();
        for range in self.added.drain(..) {
            complete &= syscall!(__NR_munmap, range.start, range.end - range.start).is_ok();
        }
        for (range, place) in self.parked.drain(..) {
            complete &= relocate(place, range.end - range.start, range.start).is_ok();
        }
        if !complete {
            return false;
        }

        let mut index = 0;
        while let Some(&Hot { page, copy, first_word: expected, clean_runs }) = self.hot.get(index) {
            complete &= first_word(copy) == expected;
            let reprotected = self.was_reprotected(page);
            if reprotected && !protect(page..page + PAGE_LEN, PROT_READ | PROT_WRITE) {
                return false;
            }
            let clean_runs = if restore_page(page, copy, self.avx2) { 0 } else { clean_runs + 1 };
            if reprotected || clean_runs > COOLING_RUNS {
                complete &= self.watch_again(page..page + PAGE_LEN);
                self.hot.swap_remove(index);
                self.free_copies.push(copy);
            } else {
                self.hot[index].clean_runs = clean_runs;
                index += 1;
            }
        }
        while let Some((range, _)) = self.reprotected.pop() {
            complete &= self.watch_again(range);
        }
        complete
    }

    /// Gives part of one region the protection that runs start with.
    fn watch_again(&self, range: Range<u64>) -> bool {
        self.regions.from(range.start).is_some_and(|region| protect(range, watched(region.protection)))
    }
}

fn first_word(copy: u64) -> u64 {
    // SAFETY: a copy is a page of the agent's own area.
    unsafe { (copy as *const u64).read() }
}

/// The protection under which the first write faults.
fn watched(protection: u32) -> u32 {
    if protection & PROT_WRITE == 0 { protection } else { protection & !PROT_WRITE | PROT_READ }
}

pub fn protect(range: Range<u64>, protection: u32) -> bool {
    syscall!(__NR_mprotect, range.start, range.end - range.start, protection).is_ok()
}

fn relocate(from: u64, len: u64, to: u64) -> Result<u64, Stop> {
    syscall!(__NR_mremap, from, len, len, MREMAP_MAYMOVE | MREMAP_FIXED, to)
}
