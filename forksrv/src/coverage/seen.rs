//! The hit-count buckets that no longer end a batch, kept where the agent can check its counters against them.

use memmap2::MmapMut;
use ptfuzz_abi::buckets::BUCKETS;

use super::bitmap::{Bitmap, NO_SLOT};

#[derive(Clone, Copy, Default)]
struct Slot {
    buckets: u8,
    /// Its counter, if it has one at present.
    counter: u32,
}

pub struct Seen {
    by_slot: Vec<Slot>,
    by_counter: MmapMut,
    /// How many counters that is up to date for.
    published: usize,
}

impl Seen {
    pub fn new(by_counter: MmapMut) -> Self {
        Self { by_slot: Vec::new(), by_counter, published: 0 }
    }

    fn slot(&mut self, slot: u32) -> &mut Slot {
        if slot as usize >= self.by_slot.len() {
            self.by_slot.resize(slot as usize + 1, Slot::default());
        }
        &mut self.by_slot[slot as usize]
    }

    /// Adds the last run's buckets.
    pub fn mark(&mut self, bitmap: &Bitmap) {
        for hit in &bitmap.hits {
            let (known, bucket) = (self.slot(hit.slot), BUCKETS[usize::from(hit.count)]);
            if known.buckets & bucket == 0 {
                known.buckets |= bucket;
                let (buckets, counter) = (known.buckets, known.counter as usize);
                if bitmap.slots.get(counter) == Some(&hit.slot) && !bitmap.aliased {
                    self.by_counter[counter] = buckets;
                }
            }
        }
    }

    /// For when the counters have been numbered anew.
    pub fn withdraw(&mut self) {
        self.published = 0;
    }

    /// Brings the agent's copy up to date with new counters.
    pub fn publish(&mut self, bitmap: &Bitmap) {
        // Counters that share an edge must be added up, which only the fuzzer does.
        let first = if bitmap.aliased { 0 } else { self.published };
        for (counter, &slot) in bitmap.slots.iter().enumerate().skip(first) {
            self.by_counter[counter] = match slot {
                NO_SLOT => u8::MAX,
                _ if bitmap.aliased => 0,
                _ => {
                    let known = self.slot(slot);
                    known.counter = counter as u32;
                    known.buckets
                }
            };
        }
        self.published = bitmap.slots.len();
    }
}
