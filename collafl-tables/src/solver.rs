//! CollAFL's three formulas, solved so that the `n` edges of a module take exactly the slots `0..n`.
//!
//! A block's key has its *home* in the upper half: the number of edges that leave earlier blocks. `prev >> Y` is
//! therefore a slot next to those of the neighbouring code, and the search only tries values of `x` and `z` that move
//! an edge a short way from there. That keeps a function's edges on the same few cache lines.

use hashbrown::HashMap;

/// The `y` of Fmul. It is the same for all modules, so that each module's table can be cached by itself.
const Y: u32 = 32;
/// `cur >> x` keeps at most this many bits, so the exclusive or stays within one 64-slot cache line.
const MAX_MIXED_BITS: u32 = 6;
/// How far `z` may move a block's edges.
const MAX_SHIFT: i32 = 64;

/// An edge between two blocks, which are numbered in address order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub from: u32,
    pub to: u32,
}

/// How the edges into one block find their slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Formula {
    /// Several predecessors: `((cur >> x) ^ (prev >> Y)) + z`.
    Fmul { x: u8, z: i32 },
    /// Several predecessors and no `x` and `z` that fit: a table lookup.
    Fhash,
    /// One predecessor: a constant.
    Fsingle { slot: u32 },
}

/// Keys and formulas for all blocks of a module.
pub struct Solution {
    pub keys: Vec<u64>,
    /// `None` for a block that no edge leads to.
    pub formulas: Vec<Option<Formula>>,
    hashed: HashMap<(u64, u64), u32>,
}

impl Solution {
    /// Solves for `links`, which are sorted, distinct and between blocks below `blocks`.
    pub fn find(blocks: usize, links: &[Link]) -> Self {
        let mut solution =
            Self { keys: keys(blocks, links), formulas: vec![None; blocks], hashed: HashMap::new() };
        let mut taken = vec![false; links.len()];
        solution.solve_joins(links, &mut taken);
        solution.fill_free_slots(links, &taken);
        solution
    }

    /// The slot of one of the links that were solved for.
    pub fn slot(&self, link: Link) -> u32 {
        let (prev, cur) = self.keys_of(link);
        match self.formulas[link.to as usize] {
            Some(Formula::Fmul { x, z }) => fmul(prev, cur, x, z) as u32,
            Some(Formula::Fsingle { slot }) => slot,
            Some(Formula::Fhash) | None => self.hashed[&(prev, cur)],
        }
    }

    fn keys_of(&self, link: Link) -> (u64, u64) {
        (self.keys[link.from as usize], self.keys[link.to as usize])
    }

    /// Gives each block with several predecessors Fmul or Fhash, the hardest first, while most slots are free.
    fn solve_joins(&mut self, links: &[Link], taken: &mut [bool]) {
        let mut arrivals: Vec<_> = links.iter().zip(0u32..).map(|(link, index)| (link.to, index)).collect();
        arrivals.sort_unstable();
        let mut joins: Vec<_> = arrivals.chunk_by(|a, b| a.0 == b.0).filter(|join| join.len() > 1).collect();
        joins.sort_by_key(|join| std::cmp::Reverse(join.len()));

        let mut prevs = Vec::new();
        for join in joins {
            let block = join[0].0 as usize;
            prevs.clear();
            prevs.extend(join.iter().map(|&(_, index)| self.keys[links[index as usize].from as usize]));
            // The cases of a switch share a home, so each starts its search at its rank among them.
            let ranks = join.iter().zip(&prevs).map(|(&(_, index), prev)| index - (prev >> Y) as u32);
            let formula = claim_fmul(&prevs, self.keys[block], ranks.min().unwrap_or(0) as i32, taken);
            self.formulas[block] = Some(formula.unwrap_or(Formula::Fhash));
        }
    }

    /// Hands the slots that Fmul left to Fhash and Fsingle edges. Both run in address order, so they stay together.
    fn fill_free_slots(&mut self, links: &[Link], taken: &[bool]) {
        let mut free = (0u32..).zip(taken).filter_map(|(slot, &taken)| (!taken).then_some(slot));
        for &link in links {
            let formula = self.formulas[link.to as usize];
            if matches!(formula, Some(Formula::Fmul { .. })) {
                continue;
            }
            let slot = free.next().expect("there are as many slots as links");
            if formula == Some(Formula::Fhash) {
                self.hashed.insert(self.keys_of(link), slot);
            } else {
                self.formulas[link.to as usize] = Some(Formula::Fsingle { slot });
            }
        }
    }
}

/// Home in the upper half; the block's number, which makes keys distinct, in the lower.
fn keys(blocks: usize, links: &[Link]) -> Vec<u64> {
    let mut home = 0;
    let key = |block: u32| {
        home += links[home..].iter().take_while(|link| link.from < block).count();
        (home as u64) << Y | u64::from(block)
    };
    (0..blocks as u32).map(key).collect()
}

fn fmul(prev: u64, cur: u64, x: u8, z: i32) -> u64 {
    ((cur >> x) ^ (prev >> Y)).wrapping_add_signed(z.into())
}

/// Searches for an `x` and `z` that put all edges into `cur` on free slots, and takes those. The edges cannot
/// collide with each other: their homes differ, and both operations are one-to-one.
fn claim_fmul(prevs: &[u64], cur: u64, first_z: i32, taken: &mut [bool]) -> Option<Formula> {
    let key_bits = cur.bit_width().min(u64::BITS - 1);
    let xs = (key_bits.saturating_sub(MAX_MIXED_BITS)..=key_bits).rev().map(|x| x as u8);
    let zs = (0..MAX_SHIFT).flat_map(|shift| [first_z - shift, first_z + shift + 1]);
    let (x, z) = xs.flat_map(|x| zs.clone().map(move |z| (x, z))).find(|&(x, z)| {
        prevs.iter().all(|&prev| taken.get(fmul(prev, cur, x, z) as usize) == Some(&false))
    })?;
    for &prev in prevs {
        taken[fmul(prev, cur, x, z) as usize] = true;
    }
    Some(Formula::Fmul { x, z })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Blocks with no edge, two edges or a switch's worth, which lead at most `reach` blocks away.
    fn random_links(random: &mut Xoshiro256PlusPlus, blocks: u32, reach: u32) -> Vec<Link> {
        let mut links = BTreeSet::new();
        for from in 0..blocks {
            let fan_out = if random.random_ratio(1, 50) { random.random_range(3..60) } else { 1 };
            if random.random() {
                links.insert(Link { from, to: (from + 1) % blocks });
                let nearby = from.saturating_sub(reach)..(from + reach).min(blocks);
                links.extend((0..fan_out).map(|_| Link { from, to: random.random_range(nearby.clone()) }));
            }
        }
        links.into_iter().collect()
    }

    #[test]
    fn random_graphs_get_each_slot_once_from_the_right_formula() {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
        let mut uses = [0; 4];
        for _ in 0..400 {
            let (blocks, reach) = (random.random_range(1..400), random.random_range(1..100));
            let links = random_links(&mut random, blocks, reach);
            let solution = Solution::find(blocks as usize, &links);
            assert_eq!(BTreeSet::from_iter(&solution.keys).len(), blocks as usize);

            let mut slots = Vec::new();
            for &link in &links {
                let predecessors = links.iter().filter(|other| other.to == link.to).count();
                let [prev, cur] = [link.from, link.to].map(|block| i128::from(solution.keys[block as usize]));
                let (kind, slot) = match solution.formulas[link.to as usize].unwrap() {
                    Formula::Fsingle { slot } => (0, slot.into()),
                    Formula::Fhash => (1, solution.hashed[&(prev as u64, cur as u64)].into()),
                    Formula::Fmul { x, z } => {
                        (2 + usize::from(cur >> x != 0), ((cur >> x) ^ (prev >> Y)) + i128::from(z))
                    }
                };
                assert_eq!(kind == 0, predecessors == 1);
                assert_eq!(slot, solution.slot(link).into());
                uses[kind] += 1;
                slots.push(slot);
            }
            slots.sort_unstable();
            assert!(slots.into_iter().eq(0..links.len() as i128));
        }
        assert!(!uses.contains(&0), "Fsingle, Fhash, and Fmul without and with `cur`: {uses:?}");
    }

    #[test]
    fn edges_stay_beside_their_neighbours_in_a_large_graph() {
        let links = random_links(&mut Xoshiro256PlusPlus::seed_from_u64(2), 100_000, 200);
        let solution = Solution::find(100_000, &links);
        let distances = links.iter().zip(0..).map(|(&link, rank)| solution.slot(link).abs_diff(rank));
        assert!(distances.max().unwrap() < 256);
    }
}
