//! Tells one failing run from the earlier ones by its edges, with counts ignored.

use forksrv::Hit;

use super::cell;

/// The edges that any of some runs hit, and those that all of them hit.
#[derive(Default)]
pub struct PathSet {
    runs: u32,
    /// How many of the runs hit each slot.
    visits: Vec<u32>,
    /// How many slots every run hit.
    common: usize,
}

impl PathSet {
    fn visits(&self, hit: &Hit) -> u32 {
        self.visits.get(hit.slot as usize).copied().unwrap_or(0)
    }

    /// Whether this is the first run, or hits an edge that no run in the set did.
    pub fn has_new_edge(&self, hits: &[Hit]) -> bool {
        self.runs == 0 || hits.iter().any(|hit| self.visits(hit) == 0)
    }

    /// Whether the run hits or omits an edge as no run in the set did.
    pub fn is_distinct(&self, hits: &[Hit]) -> bool {
        self.has_new_edge(hits) || self.count_common(hits) < self.common
    }

    pub fn add(&mut self, hits: &[Hit]) {
        self.runs += 1;
        for hit in hits {
            *cell(&mut self.visits, hit.slot, 0) += 1;
        }
        self.common = self.count_common(hits);
    }

    fn count_common(&self, hits: &[Hit]) -> usize {
        hits.iter().filter(|hit| self.visits(hit) == self.runs).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dice::Dice;

    #[test]
    fn distinctness_agrees_with_bit_masks() {
        let mut dice = Dice::new(2);
        for _ in 0..500 {
            let mut set = PathSet::default();
            let (mut ever_hit, mut ever_omitted) = (0, 0);
            for _ in 0..10 {
                let run = dice.below(256) as u8;
                let hits: Vec<Hit> =
                    (0..8).filter(|slot| run >> slot & 1 == 1).map(|slot| Hit { slot, count: 1 }).collect();
                assert_eq!(set.is_distinct(&hits), run & !ever_hit != 0 || !run & !ever_omitted != 0);
                set.add(&hits);
                ever_hit |= run;
                ever_omitted |= !run;
            }
        }
    }
}
