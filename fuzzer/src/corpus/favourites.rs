//! A small set of short, fast entries that together hit every known edge.

use super::Cost;
use crate::coverage::cell;
use crate::team::FiledHits;

const NOBODY: u32 = u32::MAX;
/// A cull may look at this many slots for each run since the last one, which keeps it near 1% of the time.
const CULL_STEPS_PER_RUN: u64 = 64;
const STEPS_PER_FILED_SLOT: usize = 4;

#[derive(Clone, Default)]
struct Contender {
    /// Lower is better.
    score: u64,
    /// How many slots it is the champion of.
    titles: u32,
    /// Kept only while it has a title, and they are not filed.
    slots: Box<[u32]>,
    filed: Option<Box<FiledHits>>,
    favoured: bool,
}

/// Each edge's cheapest entry, and the cover chosen from those.
#[derive(Default)]
pub struct Favourites {
    /// By entry index.
    contenders: Vec<Contender>,
    /// By slot.
    champions: Vec<u32>,
    /// The slots that have a champion, oldest first.
    slots: Vec<u32>,
    favoured: Vec<usize>,
    titles_changed: bool,
    next_cull_at_run: u64,
}

impl Favourites {
    /// Lets a new or newly trimmed entry compete for the slots that it hits.
    pub fn nominate(&mut self, index: usize, cost: Cost, len: usize, slots: Box<[u32]>) {
        if index >= self.contenders.len() {
            self.contenders.resize(index + 1, Contender::default());
        }
        let score = cost.saturating_mul(len as u64);
        self.contenders[index].score = score;
        let mut has_sole_edge = false;
        for &slot in &slots {
            let champion = cell(&mut self.champions, slot, NOBODY);
            if *champion == NOBODY {
                self.slots.push(slot);
                has_sole_edge = true;
            } else {
                let holder = &mut self.contenders[*champion as usize];
                if holder.score <= score {
                    continue;
                }
                holder.titles -= 1;
                if holder.titles == 0 {
                    (holder.slots, holder.filed) = Default::default();
                }
            }
            *champion = index as u32;
            self.contenders[index].titles += 1;
            self.titles_changed = true;
        }
        if self.contenders[index].titles > 0 {
            self.contenders[index].slots = slots;
        }
        // No cover can do without it, so it need not wait for a cull.
        if has_sole_edge {
            self.favour(index);
        }
    }

    /// Has a nominee's slots read from a file when needed, so that they take no memory in each of many workers.
    pub fn refer(&mut self, index: usize, filed: Option<FiledHits>) {
        let contender = &mut self.contenders[index];
        if let Some(filed) = filed.filter(|_| contender.titles > 0) {
            (contender.slots, contender.filed) = (Box::default(), Some(filed.into()));
        }
    }

    fn favour(&mut self, index: usize) {
        if !std::mem::replace(&mut self.contenders[index].favoured, true) {
            self.favoured.push(index);
        }
    }

    /// Chooses the cover afresh if it is stale and enough runs have passed to pay for that. Says if it did.
    pub fn cull_if_due(&mut self, runs: u64) -> bool {
        if !self.titles_changed || runs < self.next_cull_at_run {
            return false;
        }
        for index in self.favoured.drain(..) {
            self.contenders[index].favoured = false;
        }
        let mut covered = vec![false; self.champions.len()];
        let mut steps = self.slots.len();
        // Late edges lie deep, so their champions cover many early ones on the way.
        for position in (0..self.slots.len()).rev() {
            let slot = self.slots[position] as usize;
            if !covered[slot] {
                let champion = self.champions[slot] as usize;
                let Contender { slots, filed, .. } = &self.contenders[champion];
                // A failed read only makes the cover larger.
                let hits = filed.as_ref().and_then(|filed| filed.read().ok()).unwrap_or_default();
                let all = slots.iter().chain(hits.iter().map(|hit| &hit.slot));
                all.for_each(|&slot| covered[slot as usize] = true);
                steps += slots.len() + STEPS_PER_FILED_SLOT * hits.len();
                self.favour(champion);
            }
        }
        self.favoured.sort_unstable();
        self.titles_changed = false;
        self.next_cull_at_run = runs + steps as u64 / CULL_STEPS_PER_RUN;
        true
    }

    pub fn contains(&self, index: usize) -> bool {
        self.contenders[index].favoured
    }

    /// The favoured entries. Between culls the list only grows at its end.
    pub fn list(&self) -> &[usize] {
        &self.favoured
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::dice::Dice;

    #[test]
    fn favourites_cover_every_edge_and_are_each_the_cheapest_for_one() {
        let mut dice = Dice::new(7);
        let mut favourites = Favourites::default();
        let mut entries: Vec<(u64, BTreeSet<u32>)> = Vec::new();
        for index in 0..400 {
            let slots: BTreeSet<u32> = (0..8).map(|_| dice.below(100) as u32 * 997).collect();
            let cost = dice.between(1, 1000) as u64;
            favourites.nominate(index, cost, 1, slots.iter().copied().collect());
            entries.push((cost, slots));
            let culled = index % 3 == 0 && favourites.cull_if_due(index as u64 * 1000);

            let all: BTreeSet<_> = entries.iter().flat_map(|entry| &entry.1).collect();
            assert_eq!(all, favourites.list().iter().flat_map(|&index| &entries[index].1).collect());
            for (cost, slots) in favourites.list().iter().filter(|_| culled).map(|&index| &entries[index]) {
                let wins = |slot| entries.iter().all(|other| other.0 >= *cost || !other.1.contains(slot));
                assert!(slots.iter().any(wins));
            }
        }
        let holding_slots = favourites.contenders.iter().filter(|contender| !contender.slots.is_empty());
        assert!(holding_slots.count() <= 100);
    }
}
