//! Gives a stage time only while it pays.
//!
//! A stage may have the share of the recent time that it has of the recent finds, and a little more to prove
//! itself with. So one that finds faster than the others grows, and one that finds nothing shrinks to its floor.

use crate::corpus::Cost;
use crate::stage::{ByStage, Stage};

/// What any stage may spend before it is judged.
const GRACE: f64 = 10e6;
/// The past counts half each time the campaign has grown older by this part of its age, or by the least span.
const MEMORY: Cost = 6;
const LEAST_MEMORY: Cost = 500_000_000;

/// A find with a new edge is worth several with only a new count.
pub fn worth(new_edge: bool) -> f64 {
    if new_edge { 4.0 } else { 1.0 }
}

/// The least and the greatest share of the time that a stage gets while it has work.
fn bounds(stage: Stage) -> (f64, f64) {
    match stage {
        Stage::Calibrate | Stage::Import | Stage::Custom | Stage::Havoc => (1.0, 1.0),
        Stage::Trim => (0.06, 0.06),
        Stage::Flip | Stage::Arith | Stage::Interest | Stage::Tokens => (0.005, 0.25),
        Stage::Compare => (0.1, 0.6),
        Stage::Splice => (0.05, 0.4),
        Stage::Messages => (0.2, 0.5),
    }
}

#[derive(Clone, Copy, Default)]
struct Record {
    cost: f64,
    worth: f64,
}

/// What each stage has lately cost and found.
#[derive(Default)]
pub struct Rations {
    stages: ByStage<Record>,
    all: Record,
    age: Cost,
    age_at_last_fade: Cost,
}

impl Rations {
    pub fn spend(&mut self, stage: Stage, cost: Cost) {
        self.stages[stage].cost += cost as f64;
        self.all.cost += cost as f64;
        self.age += cost;
    }

    /// What all stages have ever cost.
    pub fn age(&self) -> Cost {
        self.age
    }

    pub fn reward(&mut self, stage: Stage, new_edge: bool) {
        let worth = worth(new_edge);
        self.stages[stage].worth += worth;
        self.all.worth += worth;
    }

    /// Lets the past fade, if it is time. Called between turns, which fall alike in every repeatable campaign.
    pub fn fade(&mut self) {
        if self.age - self.age_at_last_fade > LEAST_MEMORY.max(self.age / MEMORY) {
            let halved = |record: Record| Record { cost: record.cost / 2.0, worth: record.worth / 2.0 };
            self.stages = ByStage::from_fn(|stage| halved(self.stages[stage]));
            self.all = halved(self.all);
            self.age_at_last_fade = self.age;
        }
    }

    /// Whether the stage is within its share.
    pub fn allows(&self, stage: Stage) -> bool {
        let (floor, ceiling) = bounds(stage);
        let share = (floor + self.stages[stage].worth / (self.all.worth + 1.0)).min(ceiling);
        self.stages[stage].cost <= share * self.all.cost + GRACE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of the next 20,000 slices of time that splicing gets, if it finds in one of `odds` and havoc in 50.
    fn share_of_splice(rations: &mut Rations, odds: usize) -> f64 {
        let mut slices = ByStage::<usize>::default();
        for _ in 0..20_000 {
            let (stage, odds) =
                if rations.allows(Stage::Splice) { (Stage::Splice, odds) } else { (Stage::Havoc, 50) };
            slices[stage] += 1;
            rations.spend(stage, 1_000_000);
            if slices[stage].is_multiple_of(odds) {
                rations.reward(stage, true);
            }
            rations.fade();
        }
        slices[Stage::Splice] as f64 / 20_000.0
    }

    #[test]
    fn a_stage_gets_time_while_it_pays() {
        let (mut rations, (floor, ceiling)) = (Rations::default(), bounds(Stage::Splice));
        assert!((share_of_splice(&mut rations, usize::MAX) - floor).abs() < 0.01);
        assert!(share_of_splice(&mut rations, 10) > 0.9 * ceiling);
        share_of_splice(&mut rations, usize::MAX);
        assert!(share_of_splice(&mut rations, usize::MAX) < 1.5 * floor);
    }
}
