//! What runs have covered so far, and whether a run adds to it.
//!
//! Everything here costs in proportion to a run's hits, never to the size of the map, and accepts any slot:
//! the map can grow during a campaign.

mod colliding;
mod paths;
mod virgin;

pub use colliding::CollidingMap;
use forksrv::BUCKETS;
pub use paths::PathSet;
pub use virgin::{Novelty, VirginMap, differences};

/// AFL's bucket for a non-zero hit count, from 1 to 8.
pub const fn bucket(count: u8) -> u8 {
    BUCKETS[count as usize].trailing_zeros() as u8 + 1
}

/// The cell for `slot` in a table that grows on demand.
pub fn cell<T: Clone>(table: &mut Vec<T>, slot: u32, blank: T) -> &mut T {
    let slot = slot as usize;
    if slot >= table.len() {
        table.resize(slot + 1, blank);
    }
    &mut table[slot]
}
