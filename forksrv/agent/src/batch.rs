//! Going from one input to the next without the fuzzer.
//!
//! A switch to the fuzzer and back costs more than a small run, and nearly every run finds nothing.

use core::sync::atomic::Ordering::Relaxed;

use ptfuzz_abi::buckets::{Avx2, STEP, any_unseen};
use ptfuzz_abi::mailbox::{MAX_BATCH, Order};

use crate::machine::fixed::{counters, inputs, mailbox};

#[derive(Default)]
pub struct Batch {
    position: usize,
    counters: usize,
}

impl Batch {
    pub fn accept(&mut self, order: Order) {
        *self = Self { position: 0, counters: order.counters.next_multiple_of(STEP) };
    }

    /// The current input.
    pub fn input(&self) -> &'static [u8] {
        let end = |index: usize| mailbox().input_ends.get(index).map_or(0, |end| end.load(Relaxed));
        inputs()
            .get(end(self.position.wrapping_sub(1)) as usize..end(self.position) as usize)
            .unwrap_or_default()
    }

    /// Moves on, unless this was the last input or the fuzzer must see its counters.
    pub fn advance(&mut self, code_cache: u64, avx2: Option<Avx2>) -> bool {
        let mailbox = mailbox();
        let more = self.position + 1 < MAX_BATCH.min(mailbox.batch_len.load(Relaxed) as usize);
        if !more || code_cache == 0 || mailbox.stop.load(Relaxed) != 0 {
            return false;
        }
        let (counters, seen) = counters(code_cache, self.counters);
        if any_unseen(counters, seen, avx2) {
            return false;
        }
        counters.fill(0);
        self.position += 1;
        mailbox.position.store(self.position as u32, Relaxed);
        true
    }
}
