//! The hit-count buckets that no longer end a batch, kept where the agent can check its counters against them.

use memmap2::MmapMut;
use ptfuzz_abi::buckets::BUCKETS;

use super::bitmap::{Bitmap, NO_SLOT};

pub struct Seen {
    by_slot: Vec<u8>,
    by_counter: MmapMut,
    /// How many counters that is up to date for.
    published: usize,
}

impl Seen {
    pub fn new(by_counter: MmapMut) -> Self {
        Self { by_slot: Vec::new(), by_counter, published: 0 }
    }

    /// Adds the last run's buckets.
    pub fn mark(&mut self, bitmap: &Bitmap) {
        let known = |slot: u32| self.by_slot.get(slot as usize).copied().unwrap_or(0);
        if bitmap.hits.iter().fold(0, |new, hit| new | BUCKETS[usize::from(hit.count)] & !known(hit.slot))
            == 0
        {
            return;
        }
        for hit in &bitmap.hits {
            self.by_slot.resize(self.by_slot.len().max(hit.slot as usize + 1), 0);
            self.by_slot[hit.slot as usize] |= BUCKETS[usize::from(hit.count)];
        }
        self.published = 0;
        self.publish(bitmap);
    }

    /// For when the counters have been numbered anew.
    pub fn withdraw(&mut self) {
        self.published = 0;
    }

    /// Brings the agent's copy up to date with new counters.
    pub fn publish(&mut self, bitmap: &Bitmap) {
        // Counters that share an edge must be added up, which only the fuzzer does.
        let first = if bitmap.aliased { 0 } else { self.published };
        for (seen, &slot) in self.by_counter.iter_mut().zip(&bitmap.slots).skip(first) {
            *seen = match slot {
                NO_SLOT => u8::MAX,
                _ if bitmap.aliased => 0,
                _ => self.by_slot.get(slot as usize).copied().unwrap_or(0),
            };
        }
        self.published = bitmap.slots.len();
    }
}
