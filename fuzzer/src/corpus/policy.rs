//! CollAFL's seed policies: what an entry is worth, as a sum over the code that its run hits.

use std::collections::HashMap;
use std::ops::Range;

use collafl_tables::{Location, Survey};
use forksrv::Hit;

use crate::coverage::cell;

/// Which entries get the most turns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Policy {
    /// Those that pass the most edges that no input has taken
    #[default]
    Br,
    /// Those with the most paths behind such edges
    Desc,
    /// Those that execute the most instructions that access memory
    Mem,
    /// Each in its turn, as in AFL
    Afl,
}

/// A branch, or under `mem` a block.
struct Site {
    /// It never grows, and so neither does an entry's weight.
    worth: u64,
    /// The last weighing that counted it.
    counted_in: u64,
}

/// Weighs runs. It knows only the edges that the queue has taken, so its size does not depend on the queue's.
#[derive(Default)]
pub struct Scales {
    policy: Policy,
    /// By slot, for edges that have been taken: the part of `site_lists` that a run with this edge has passed.
    edges: Vec<Option<Range<u32>>>,
    site_lists: Vec<u32>,
    sites: Vec<Site>,
    site_numbers: HashMap<Location, u32>,
    weighings: u64,
}

impl Scales {
    pub fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    pub fn policy(&self) -> Policy {
        self.policy
    }

    pub fn is_taken(&self, slot: u32) -> bool {
        self.edges.get(slot as usize).is_some_and(Option::is_some)
    }

    /// Learns of an edge that has been taken for the first time.
    pub fn take(&mut self, slot: u32, survey: &Survey) {
        let first = self.site_lists.len() as u32;
        match self.policy {
            Policy::Br | Policy::Desc if !survey.choices.is_empty() => {
                let is_desc = self.policy == Policy::Desc;
                let worth = |&(_, paths): &(u32, u16)| if is_desc { u64::from(paths) } else { 1 };
                let site = self.list_site(survey.edge.from, survey.choices.iter().map(worth).sum());
                site.worth -= survey.choices.iter().find(|choice| choice.0 == slot).map_or(0, worth);
            }
            Policy::Mem => {
                for &(block, memory) in survey.blocks.iter().filter(|block| block.1 > 0) {
                    self.list_site(block, memory.into());
                }
            }
            _ => {}
        }
        *cell(&mut self.edges, slot, None) = Some(first..self.site_lists.len() as u32);
    }

    /// `worth` counts only if the site is new.
    fn list_site(&mut self, place: Location, worth: u64) -> &mut Site {
        let number = *self.site_numbers.entry(place).or_insert_with(|| {
            self.sites.push(Site { worth, counted_in: 0 });
            self.sites.len() as u32 - 1
        });
        self.site_lists.push(number);
        &mut self.sites[number as usize]
    }

    pub fn weigh(&mut self, hits: &[Hit]) -> u64 {
        self.weighings += 1;
        let mut weight = 0;
        for list in hits.iter().filter_map(|hit| self.edges.get(hit.slot as usize)?.as_ref()) {
            for &number in &self.site_lists[list.start as usize..list.end as usize] {
                let site = &mut self.sites[number as usize];
                weight += site.worth * u64::from(site.counted_in != self.weighings);
                site.counted_in = self.weighings;
            }
        }
        weight
    }
}

#[cfg(test)]
pub mod tests {
    use std::collections::BTreeSet;

    use collafl_tables::{Edge, ModuleId};

    use super::*;
    use crate::dice::Dice;

    fn paths(slot: u32) -> u16 {
        (slot * 7 % 11 + 1) as u16
    }

    fn blocks(slot: u32) -> [u32; 2] {
        [slot / 4, slot * 13 % 50]
    }

    /// In a made-up program whose branches each have four edges.
    pub fn survey(slot: u32) -> Survey<'static> {
        let at = |offset: u32| Location { module: ModuleId(0), offset: offset.into() };
        Survey {
            edge: Edge { from: at(slot / 4), to: at(slot) },
            choices: (slot & !3..=slot | 3).map(|slot| (slot, paths(slot))).collect(),
            blocks: blocks(slot).map(|block| (at(block), block as u16 % 5)).into(),
            constants: Vec::new(),
        }
    }

    #[test]
    fn weights_agree_with_their_definitions_as_coverage_grows() {
        for policy in [Policy::Br, Policy::Desc, Policy::Mem] {
            let (mut scales, mut dice) = (Scales::new(policy), Dice::new(2));
            let (mut taken, mut runs) = (BTreeSet::new(), Vec::new());
            for _ in 0..60 {
                let run: BTreeSet<u32> = (0..12).map(|_| dice.below(200) as u32).collect();
                run.iter()
                    .filter(|&&slot| taken.insert(slot))
                    .for_each(|&slot| scales.take(slot, &survey(slot)));
                runs.push(run);
                for run in &runs {
                    let is_passed = |slot: &u32| run.iter().any(|hit| hit / 4 == slot / 4);
                    let untaken = (0..200).filter(|slot| !taken.contains(slot)).filter(is_passed);
                    let executed: BTreeSet<u32> = run.iter().flat_map(|&slot| blocks(slot)).collect();
                    let expected: u64 = match policy {
                        Policy::Br => untaken.count() as u64,
                        Policy::Desc => untaken.map(|slot| u64::from(paths(slot))).sum(),
                        _ => executed.iter().map(|&block| u64::from(block % 5)).sum(),
                    };
                    let hits: Vec<_> = run.iter().map(|&slot| Hit { slot, count: 1 }).collect();
                    assert_eq!(scales.weigh(&hits), expected, "{policy:?}");
                }
            }
        }
    }
}
