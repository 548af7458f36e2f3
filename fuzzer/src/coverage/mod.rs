//! What runs have covered so far, and whether a run adds to it.

/// AFL's bucket for a non-zero hit count, from 1 to 8.
pub const fn bucket(count: u8) -> u8 {
    match count {
        0..=3 => count,
        4..=7 => 4,
        8..=15 => 5,
        16..=31 => 6,
        32..=127 => 7,
        128.. => 8,
    }
}
