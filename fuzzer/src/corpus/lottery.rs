//! Draws an index with odds in proportion to its weight. Each operation takes logarithmic time.

use crate::dice::Dice;

/// A complete binary tree of sums: node `n` has the children `2n` and `2n + 1`, and the weights are the leaves.
#[derive(Default)]
pub struct Lottery {
    sums: Vec<u64>,
}

impl Lottery {
    fn leaves(&self) -> usize {
        self.sums.len() / 2
    }

    pub fn weight(&self, index: usize) -> u64 {
        self.sums[self.leaves() + index]
    }

    pub fn set(&mut self, index: usize, weight: u64) {
        if index >= self.leaves() {
            self.grow((index + 1).next_power_of_two());
        }
        let mut node = self.leaves() + index;
        let old = self.sums[node];
        while node > 0 {
            self.sums[node] = self.sums[node] - old + weight;
            node /= 2;
        }
    }

    fn grow(&mut self, leaves: usize) {
        let mut sums = vec![0; 2 * leaves];
        sums[leaves..][..self.leaves()].copy_from_slice(&self.sums[self.leaves()..]);
        (1..leaves).rev().for_each(|node| sums[node] = sums[2 * node] + sums[2 * node + 1]);
        self.sums = sums;
    }

    /// Some weight must be above zero.
    pub fn draw(&self, dice: &mut Dice) -> usize {
        let (mut node, mut ticket) = (1, dice.below(self.sums[1] as usize) as u64);
        while node < self.leaves() {
            node *= 2;
            if ticket >= self.sums[node] {
                ticket -= self.sums[node];
                node += 1;
            }
        }
        node - self.leaves()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_latest_weights() {
        let (mut lottery, mut dice) = (Lottery::default(), Dice::new(1));
        let weights = [3, 0, 1, 4, 2];
        (0..5).for_each(|index| lottery.set(index, 9));
        (0..5).for_each(|index| lottery.set(index, weights[index]));
        let mut draws = [0; 5];
        (0..100_000).for_each(|_| draws[lottery.draw(&mut dice)] += 1);
        assert_eq!(draws.map(|draws| (draws + 5000) / 10_000), weights);
    }
}
