//! AFL's hit-count buckets: 1, 2, 3, 4–7, 8–15, 16–31, 32–127 and 128–255, one bit each.

/// The bucket of every count; none for zero.
pub const BUCKETS: [u8; 256] = {
    let mut table = [0; 256];
    let mut count = 1;
    while count < 256 {
        table[count] = match count {
            1 => 1,
            2 => 2,
            3 => 4,
            4..=7 => 8,
            8..=15 => 16,
            16..=31 => 32,
            32..=127 => 64,
            _ => 128,
        };
        count += 1;
    }
    table
};

/// Whether some counter is in a bucket that its byte of `seen` lacks. Without AVX2 the answer is always yes.
///
/// Both slices must be a whole number of [`STEP`]s long.
pub fn any_unseen(counters: &[u32], seen: &[u8], avx2: Option<Avx2>) -> bool {
    // SAFETY: an `Avx2` exists only where the processor has it.
    avx2.is_none() || unsafe { any_unseen_avx2(counters, seen) }
}

/// How many counters are checked at a time.
pub const STEP: usize = 32;

/// Proof that AVX2 can be used.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    /// Asks the processor, which is slow in a virtual machine.
    pub fn detect() -> Option<Self> {
        use core::arch::x86_64::{__cpuid, __cpuid_count, _xgetbv};
        let os_saves_vectors = __cpuid(1).ecx & 1 << 27 != 0;
        // SAFETY: that bit says that `xgetbv` works.
        let usable = os_saves_vectors && unsafe { _xgetbv(0) } & 6 == 6;
        (usable && __cpuid_count(7, 0).ebx & 1 << 5 != 0).then_some(Self(()))
    }
}

#[target_feature(enable = "avx2")]
fn any_unseen_avx2(counters: &[u32], seen: &[u8]) -> bool {
    use core::arch::x86_64::*;

    // SAFETY: any 32 bytes are a vector.
    let vector = |bytes: [u8; 32]| unsafe { core::mem::transmute::<[u8; 32], __m256i>(bytes) };
    // From 16 up, the high half of a count decides its bucket, and below that the low half.
    let by_low = vector(core::array::from_fn(|index| BUCKETS[index % 16]));
    let by_high = vector(core::array::from_fn(|index| BUCKETS[index % 16 * 16]));
    let (byte, nibble) = (_mm256_set1_epi32(0xff), _mm256_set1_epi8(0xf));
    // Packing works within each half of a vector.
    let unpack = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);

    let mut unseen = _mm256_setzero_si256();
    for (counters, &seen) in counters.as_chunks::<STEP>().0.iter().zip(seen.as_chunks::<STEP>().0) {
        // SAFETY: any 32 bytes are a vector.
        let mut counts = unsafe { core::mem::transmute::<[u32; STEP], [__m256i; 4]>(*counters) };
        let any = |[a, b, c, d]: [__m256i; 4]| _mm256_or_si256(_mm256_or_si256(a, b), _mm256_or_si256(c, d));
        // Adding the bytes of a number keeps it the same modulo 255, and never makes it zero.
        while _mm256_testc_si256(byte, any(counts)) == 0 {
            for count in &mut counts {
                *count = _mm256_add_epi32(_mm256_srli_epi32::<8>(*count), _mm256_and_si256(*count, byte));
            }
        }
        let [a, b, c, d] = counts;
        let packed = _mm256_packus_epi16(_mm256_packus_epi32(a, b), _mm256_packus_epi32(c, d));
        let counts = _mm256_permutevar8x32_epi32(packed, unpack);
        let high = _mm256_shuffle_epi8(by_high, _mm256_and_si256(_mm256_srli_epi16::<4>(counts), nibble));
        let buckets = _mm256_max_epu8(high, _mm256_shuffle_epi8(by_low, _mm256_and_si256(counts, nibble)));
        unseen = _mm256_or_si256(unseen, _mm256_andnot_si256(vector(seen), buckets));
    }
    _mm256_testz_si256(unseen, unseen) == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_missing_bucket_is_unseen() {
        let Some(avx2) = Avx2::detect() else { return assert!(any_unseen(&[0; STEP], &[0; STEP], None)) };
        for (turn, hits) in (1..1100).chain([65_535, 65_536, 1 << 24, u32::MAX]).enumerate() {
            let (mut counters, mut seen) = ([0; 2 * STEP], [0; 2 * STEP]);
            let at = turn % counters.len();
            counters[at] = hits;
            let bucket = [1, 2, 3, 4, 8, 16, 32, 128]
                .iter()
                .rposition(|&least| (hits - 1) % 255 + 1 >= least)
                .unwrap();
            seen[at] = 1 << bucket;
            assert!(!any_unseen(&counters, &seen, Some(avx2)), "{hits}");
            seen = seen.map(|buckets| !buckets);
            assert!(any_unseen(&counters, &seen, Some(avx2)), "{hits}");
        }
    }
}
