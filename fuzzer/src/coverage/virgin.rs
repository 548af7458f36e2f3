//! The buckets that no queued input has reached.

use forksrv::{BUCKETS, Hit};

use super::{bucket, cell};

const UNTOUCHED: u8 = 0xff;

/// What a run added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Novelty {
    Nothing,
    /// A known edge, a new number of times.
    Count,
    Edge,
}

/// For each slot, a set bit for every bucket that is still unseen.
#[derive(Default)]
pub struct VirginMap {
    unseen: Vec<u8>,
    unstable: Vec<bool>,
    edges: usize,
    unstable_edges: usize,
}

impl VirginMap {
    /// Whether `hits` hold an unseen bucket. There is no early exit, since the answer is nearly always no.
    pub fn is_new(&self, hits: &[Hit]) -> bool {
        let unseen = |hit: &Hit| self.unseen.get(hit.slot as usize).copied().unwrap_or(UNTOUCHED);
        hits.iter().fold(0, |new, hit| new | unseen(hit) & BUCKETS[usize::from(hit.count)]) != 0
    }

    /// Marks `hits` as seen.
    pub fn merge(&mut self, hits: &[Hit]) -> Novelty {
        let mut novelty = Novelty::Nothing;
        for hit in hits {
            let unseen = cell(&mut self.unseen, hit.slot, UNTOUCHED);
            let bit = BUCKETS[usize::from(hit.count)];
            if *unseen & bit == 0 {
                continue;
            }
            let is_new_edge = *unseen == UNTOUCHED;
            self.edges += usize::from(is_new_edge);
            novelty = novelty.max(if is_new_edge { Novelty::Edge } else { Novelty::Count });
            *unseen &= !bit;
        }
        novelty
    }

    /// Whether `hits` hold an edge that has not been seen at all.
    pub fn has_new_edge(&self, hits: &[Hit]) -> bool {
        hits.iter().any(|hit| self.unseen.get(hit.slot as usize).is_none_or(|&unseen| unseen == UNTOUCHED))
    }

    /// Masks the [`differences`] between two runs of one input, and says whether there are any.
    pub fn mask_differences(&mut self, first: &[Hit], second: &[Hit]) -> bool {
        let slots = differences(first, second);
        slots.iter().for_each(|&slot| self.mask(slot));
        !slots.is_empty()
    }

    /// Ignores a slot from now on.
    pub fn mask(&mut self, slot: u32) {
        let unseen = std::mem::take(cell(&mut self.unseen, slot, UNTOUCHED));
        self.edges += usize::from(unseen == UNTOUCHED);
        let was_unstable = std::mem::replace(cell(&mut self.unstable, slot, false), true);
        self.unstable_edges += usize::from(!was_unstable);
    }

    /// Whether the slot has always repeated.
    pub fn is_stable(&self, slot: u32) -> bool {
        self.unstable.get(slot as usize) != Some(&true)
    }

    /// A hash of the stable buckets in `hits` that ignores their order.
    pub fn signature(&self, hits: &[Hit]) -> u64 {
        let scramble = |value: u64| {
            let product = u128::from(value ^ 0x5555_5555_5555_5555) * 0x9e37_79b9_7f4a_7c15;
            (product >> 64) as u64 ^ product as u64
        };
        hits.iter()
            .filter(|hit| self.is_stable(hit.slot))
            .map(|hit| scramble(u64::from(hit.slot) << 8 | u64::from(BUCKETS[usize::from(hit.count)])))
            .fold(0, u64::wrapping_add)
    }

    /// How many slots have been hit.
    pub fn edges(&self) -> usize {
        self.edges
    }

    /// How many slots are masked.
    pub fn unstable_edges(&self) -> usize {
        self.unstable_edges
    }
}

/// The slots whose buckets differ between two sorted lists, some of them twice.
pub fn differences(first: &[Hit], second: &[Hit]) -> Vec<u32> {
    let mut slots = Vec::new();
    for (these, those) in [(first, second), (second, first)].into_iter().filter(|_| first != second) {
        for hit in these {
            let other = those.binary_search_by_key(&hit.slot, |other| other.slot);
            if !other.is_ok_and(|at| bucket(those[at].count) == bucket(hit.count)) {
                slots.push(hit.slot);
            }
        }
    }
    slots
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::dice::Dice;

    fn hits(cells: &[(u32, u8)]) -> Vec<Hit> {
        cells.iter().map(|&(slot, count)| Hit { slot, count }).collect()
    }

    #[test]
    fn novelty_agrees_with_a_set_of_pairs() {
        let mut dice = Dice::new(1);
        let mut map = VirginMap::default();
        let (mut slots, mut pairs) = (HashSet::new(), HashSet::new());
        for _ in 0..20_000 {
            let hit = Hit { slot: dice.below(300) as u32 * 1000, count: dice.between(1, 255) as u8 };
            let floor = [128, 32, 16, 8, 4, 3, 2, 1].into_iter().find(|&floor| hit.count >= floor);
            let expected = match (slots.insert(hit.slot), pairs.insert((hit.slot, floor))) {
                (true, _) => Novelty::Edge,
                (_, true) => Novelty::Count,
                _ => Novelty::Nothing,
            };
            assert_eq!(map.is_new(&[hit]), expected != Novelty::Nothing);
            assert_eq!(map.merge(&[hit]), expected);
        }
        assert_eq!(map.edges(), slots.len());
    }

    #[test]
    fn cells_that_differ_never_count_again() {
        let mut map = VirginMap::default();
        assert!(!map.mask_differences(&hits(&[(1, 4)]), &hits(&[(1, 7)])));
        assert!(map.mask_differences(&hits(&[(1, 1), (2, 1), (3, 1)]), &hits(&[(1, 1), (2, 2), (4, 1)])));
        assert_eq!(map.unstable_edges(), 3);
        assert!(!map.is_new(&hits(&[(2, 200), (3, 9), (4, 1)])));
        assert!(map.is_new(&hits(&[(1, 1)])));
        assert_eq!(map.signature(&hits(&[(1, 4), (2, 9), (5, 1)])), map.signature(&hits(&[(5, 1), (1, 6)])));
        assert_ne!(map.signature(&hits(&[(1, 1), (5, 2)])), map.signature(&hits(&[(1, 2), (5, 1)])));
    }
}
