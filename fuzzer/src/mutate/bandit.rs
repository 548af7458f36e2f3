//! A weighted choice that leans towards what has worked.

use crate::dice::Dice;

/// A draw is one look-up in a table of this size.
const TICKETS: usize = 1024;
/// Each arm starts as if it had won this much at the average rate, so that a few lucky finds do not sway it.
const PRIOR: f32 = 12.0;
/// The past counts half whenever the winnings come to this.
const MEMORY: f32 = 2000.0;
/// How far a weight may move from where it began, either way.
const REACH: f32 = 6.0;

#[derive(Clone, Copy)]
struct Arm {
    first_weight: f32,
    /// In units of [`Bandit::WHOLE`].
    tries: u64,
    winnings: f32,
}

pub struct Bandit {
    arms: Vec<Arm>,
    tickets: [u8; TICKETS],
}

impl Bandit {
    /// A try that an arm has to itself. Arms that are used together share it.
    pub const WHOLE: u64 = 64;

    pub fn new(weights: impl IntoIterator<Item = u8>) -> Self {
        let arm = |weight: u8| Arm { first_weight: weight.into(), tries: 0, winnings: 0.0 };
        let mut bandit = Self { arms: weights.into_iter().map(arm).collect(), tickets: [0; TICKETS] };
        bandit.retune();
        bandit
    }

    pub fn draw(&self, dice: &mut Dice) -> usize {
        self.tickets[dice.below(TICKETS)].into()
    }

    pub fn count_try(&mut self, arm: usize, share: u64) {
        self.arms[arm].tries += share;
    }

    pub fn reward(&mut self, arm: usize, worth: f32) {
        self.arms[arm].winnings += worth;
    }

    /// Brings the odds up to date.
    pub fn retune(&mut self) {
        let winnings: f32 = self.arms.iter().map(|arm| arm.winnings).sum();
        let rate = winnings / (self.arms.iter().map(|arm| arm.tries).sum::<u64>() + 1) as f32;
        // Squared, because an arm's wins are diluted with those of the arms that it was used with.
        let weight = |arm: &Arm| {
            let luck = (arm.winnings + PRIOR) / (arm.tries as f32 * rate + PRIOR);
            arm.first_weight * (luck * luck).clamp(1.0 / REACH, REACH)
        };
        let total: f32 = self.arms.iter().map(weight).sum();
        let (mut sum, mut start) = (0.0, 0);
        for (number, arm) in self.arms.iter().enumerate() {
            sum += weight(arm);
            let end = ((sum / total * TICKETS as f32).round() as usize).min(TICKETS);
            self.tickets[start..end].fill(number as u8);
            start = end;
        }
        if winnings > MEMORY {
            self.arms
                .iter_mut()
                .for_each(|arm| (arm.tries, arm.winnings) = (arm.tries / 2, arm.winnings / 2.0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_odds_follow_the_arm_that_wins_and_no_arm_is_dropped() {
        let (mut bandit, mut dice) = (Bandit::new([1, 1, 1, 1]), Dice::new(1));
        for winner in [2, 0] {
            let mut draws = [0; 4];
            for round in 0..200_000 {
                let arm = bandit.draw(&mut dice);
                draws[arm] += 1;
                bandit.count_try(arm, Bandit::WHOLE);
                if dice.one_in(if arm == winner { 20 } else { 100 }) {
                    bandit.reward(arm, 1.0);
                }
                if round % 1000 == 0 {
                    bandit.retune();
                }
            }
            assert!(draws[winner] > 120_000 && draws.iter().all(|&draws| draws > 5000), "{draws:?}");
        }
    }
}
