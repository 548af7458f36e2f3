//! Goes on from a comparison that has just been met to the next that fails.
//!
//! The fifth letter of a keyword that a loop compares brings no new coverage, and nor does the first half of a
//! condition without branches. The log shows such progress where coverage does not.

use std::ops::Range;

use anyhow::Result;
use forksrv::Comparison;

use super::attempts::{Key, key};
use super::goal::{self, Goal, Side};
use super::haystack::{Edit, Haystack};
use super::{FEW_PLACES, Job, Owner, Trace, overlap};

const MAX_STEPS: usize = 128;
/// How many comparisons further on the next step may be.
const REACH: usize = 48;
/// How many edits are tried for one step.
const MAX_TRIES: usize = 6;
/// A field that lies elsewhere than next to the last must be this long, or it is likely to be there by chance.
const LEAST_DISTANT_LEN: usize = 2;
/// An edit this close to the input's end may have left no room for the next.
const END_MARGIN: usize = 8;

/// How far a chain has got.
struct Chain {
    trace: Trace,
    /// The comparison that was met last, and its goal.
    met: Comparison,
    goal: Key,
    /// The bytes that the chain has written, which it must not write again.
    written: Vec<Range<usize>>,
}

impl Chain {
    fn last_written(&self) -> &Range<usize> {
        self.written.last().expect("a chain starts with an edit")
    }

    /// The edits that may take it on. The next turn of the same loop comes first.
    fn steps(&self) -> Vec<(Comparison, Side, Edit)> {
        let Some(met) = self.trace.position_if_held(&self.met) else { return Vec::new() };
        let is_next_turn = |goal: &Goal| goal.comparison.location == self.met.location;
        let failing = self.trace.log[met + 1..].iter().filter(|comparison| !goal::holds(comparison));
        let next_turn = failing.clone().find(|comparison| comparison.location == self.met.location);
        let others = failing.take(REACH).filter(|comparison| comparison.location != self.met.location);
        // A loop that compares with one constant skips spaces or the like, and would take any number.
        let goals = (next_turn.into_iter().chain(others).flat_map(Goal::of)).filter(|goal| {
            goal.is_equality() && !goal.wants_zero() && !(is_next_turn(goal) && goal.is_fixed())
        });

        let anywhere = Haystack::new(&self.trace.input);
        let near = anywhere.around(self.last_written());
        let is_free = |edit: &Edit| !self.written.iter().any(|written| overlap(written, &edit.range));
        let steps = goals.flat_map(|goal| {
            let mut edits: Vec<_> =
                goal.edits(&near, None).iter().map(|edit| edit.narrowed(near.input)).collect();
            edits.retain(is_free);
            edits.sort_by_key(|edit| self.distance(edit));
            if edits.is_empty() {
                edits = goal.edits(&anywhere, None);
                edits.retain(|edit| is_free(edit) && edit.range.len() >= LEAST_DISTANT_LEN);
                if edits.len() > FEW_PLACES {
                    edits.clear();
                }
            }
            edits.truncate(if is_next_turn(&goal) { MAX_TRIES - 2 } else { 2 });
            edits.into_iter().map(move |edit| (goal.comparison.clone(), goal.side, edit))
        });
        steps.take(MAX_TRIES).collect()
    }

    /// Most programs read forwards.
    fn distance(&self, edit: &Edit) -> usize {
        let last = self.last_written();
        edit.range
            .start
            .checked_sub(last.end)
            .unwrap_or_else(|| 2 + last.start.saturating_sub(edit.range.end))
    }
}

impl Job<'_> {
    /// `trace` is of the input in which `edit` has met `goal`. Each step is offered as a candidate.
    pub(super) fn follow(
        &mut self,
        trace: Trace,
        goal: &Goal,
        edit: &Edit,
        owner: Option<Owner>,
    ) -> Result<()> {
        let mut chain =
            Chain { trace, met: goal.comparison.clone(), goal: goal.key(), written: vec![edit.written()] };
        for _ in 0..MAX_STEPS {
            if self.step(&mut chain, owner)? {
                continue;
            }
            let is_cramped = chain.last_written().end + END_MARGIN > chain.trace.input.len();
            let Some(longer) = (if is_cramped { self.extend(&chain.trace)? } else { None }) else { break };
            chain.trace = longer;
        }
        Ok(())
    }

    /// Tells whether it got any further.
    fn step(&mut self, chain: &mut Chain, owner: Option<Owner>) -> Result<bool> {
        let mut last_due = None;
        for (comparison, side, edit) in chain.steps() {
            let goal = Goal { comparison: &comparison, side }.key();
            let is_due = comparison.location == chain.met.location
                || last_due == Some(goal)
                || self.solver.attempts.take_if_due(key((chain.goal, goal)));
            if !is_due {
                continue;
            }
            last_due = Some(goal);
            let Some(next) = self.trace_edit(&chain.trace, &edit)? else { continue };
            self.offer(&next.input, owner)?;
            if next.position_if_held(&comparison).is_some() {
                (chain.trace, chain.met, chain.goal) = (next, comparison, goal);
                chain.written.push(edit.written());
                return Ok(true);
            }
        }
        Ok(false)
    }
}
