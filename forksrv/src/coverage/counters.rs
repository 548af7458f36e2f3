//! Turning the translator's counters into hits, which happens after every run.

use std::arch::x86_64::*;

use memmap2::MmapMut;

use super::bitmap::{NO_SLOT, fold};
use crate::Hit;

const LANES: usize = 16;

pub struct Counters(pub MmapMut);

impl Counters {
    pub fn first(&mut self, len: usize) -> &mut [u32] {
        // SAFETY: the mapping is page-aligned, and any bytes make integers.
        let (_, counters, _) = unsafe { self.0.align_to_mut() };
        &mut counters[..len]
    }

    /// Zeroes the counters, and lists those that were not zero and have a slot. Returns the sum of those.
    pub fn harvest(&mut self, slots: &[u32], hits: &mut Vec<Hit>) -> u64 {
        let counters = self.first(slots.len());
        hits.clear();
        let (mut done, mut sum) = (0, 0);
        if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("popcnt") {
            // SAFETY: the features have just been detected.
            (done, sum) = unsafe { harvest_avx512(counters, slots, hits) };
        }
        sum + harvest_portable(&mut counters[done..], &slots[done..], hits)
    }
}

fn harvest_portable(counters: &mut [u32], slots: &[u32], hits: &mut Vec<Hit>) -> u64 {
    let mut sum = 0;
    for (counters, slots) in counters.chunks_mut(LANES).zip(slots.chunks(LANES)) {
        // Most of a fuzzer's runs leave most counters alone.
        if counters.iter().fold(0, |any, counter| any | counter) == 0 {
            continue;
        }
        let mut found = [Hit { slot: 0, count: 0 }; LANES];
        let mut len = 0;
        for (counter, &slot) in counters.iter_mut().zip(slots) {
            let count = std::mem::take(counter);
            found[len % LANES] = Hit { slot, count: fold(count.max(1).into()) };
            len += usize::from(count != 0 && slot != NO_SLOT);
            sum += u64::from(count) * u64::from(slot != NO_SLOT);
        }
        hits.extend_from_slice(&found[..len]);
    }
    sum
}

/// Does whole vectors, and returns how many counters those were, and the sum.
#[target_feature(enable = "avx512f,popcnt")]
fn harvest_avx512(counters: &mut [u32], slots: &[u32], hits: &mut Vec<Hit>) -> (usize, u64) {
    hits.reserve(slots.len() + LANES);
    let (out, mut len, mut sums) = (hits.as_mut_ptr(), 0, _mm512_setzero_si512());
    // Interleaving slots and counts gives the layout of `Hit`.
    let first_half = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let second_half = _mm512_add_epi32(first_half, _mm512_set1_epi32(8));
    for (counters, slots) in counters.as_chunks_mut::<LANES>().0.iter_mut().zip(slots.as_chunks::<LANES>().0)
    {
        // SAFETY: both arrays are one vector long.
        let (mut counts, slots) = unsafe { (_mm512_loadu_epi32(counters.as_ptr().cast()), slots.as_ptr()) };
        let counted = _mm512_test_epi32_mask(counts, counts);
        if counted == 0 {
            continue;
        }
        *counters = [0; LANES];
        // SAFETY: as above.
        let slots = unsafe { _mm512_loadu_epi32(slots.cast()) };
        let wanted = _mm512_mask_cmpneq_epi32_mask(counted, slots, _mm512_set1_epi32(NO_SLOT as i32));
        counts = _mm512_maskz_mov_epi32(wanted, counts);
        let (even, odd) = (_mm512_maskz_mov_epi32(0x5555, counts), _mm512_srli_epi64::<32>(counts));
        sums = _mm512_add_epi64(sums, _mm512_add_epi64(even, odd));
        // Adding the bytes of a number keeps it the same modulo 255, and never makes it zero.
        counts = _mm512_add_epi32(
            _mm512_srli_epi32::<16>(counts),
            _mm512_and_si512(counts, _mm512_set1_epi32(0xffff)),
        );
        for _ in 0..3 {
            counts = _mm512_add_epi32(
                _mm512_srli_epi32::<8>(counts),
                _mm512_and_si512(counts, _mm512_set1_epi32(0xff)),
            );
        }
        let [slots, counts] = [slots, counts].map(|lanes| _mm512_maskz_compress_epi32(wanted, lanes));
        // SAFETY: there is room for a hit for each counter so far and a whole vector more.
        unsafe {
            _mm512_storeu_epi32(out.add(len).cast(), _mm512_permutex2var_epi32(slots, first_half, counts));
            _mm512_storeu_epi32(
                out.add(len + 8).cast(),
                _mm512_permutex2var_epi32(slots, second_half, counts),
            );
        }
        len += wanted.count_ones() as usize;
    }
    // SAFETY: that many have been written.
    unsafe { hits.set_len(len) };
    (slots.len() / LANES * LANES, _mm512_reduce_add_epi64(sums) as u64)
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn both_harvests_list_each_counted_slot_and_clear_all() {
        let mut rng = SmallRng::seed_from_u64(1);
        let mut counters = Counters(MmapMut::map_anon(4096).unwrap());
        for len in 0..200 {
            let slots: Vec<u32> =
                (0..len).map(|slot| if rng.random_ratio(1, 5) { NO_SLOT } else { slot }).collect();
            let edge_cases = [0, 0, 0, 1, 255, 256, 510, 65_535, 65_536, u32::MAX];
            let mut counts: Vec<u32> = (0..len)
                .map(|_| edge_cases.get(rng.random_range(0..13)).copied().unwrap_or(rng.random()))
                .collect();
            let expected: Vec<Hit> = std::iter::zip(&slots, &counts)
                .filter(|&(&slot, &count)| slot != NO_SLOT && count != 0)
                .map(|(&slot, &count)| Hit {
                    slot,
                    count: if count % 255 == 0 { 255 } else { (count % 255) as u8 },
                })
                .collect();

            let (mut fastest, mut portable) = (Vec::new(), Vec::new());
            counters.first(slots.len()).copy_from_slice(&counts);
            let covered = std::iter::zip(&slots, &counts).filter(|&(&slot, _)| slot != NO_SLOT);
            let sum: u64 = covered.map(|(_, &count)| u64::from(count)).sum();
            assert_eq!(counters.harvest(&slots, &mut fastest), sum);
            assert_eq!(harvest_portable(&mut counts, &slots, &mut portable), sum);
            assert_eq!((&fastest, &portable), (&expected, &expected));
            assert!(counts.iter().chain(&*counters.first(slots.len())).all(|&count| count == 0));
        }
    }
}
