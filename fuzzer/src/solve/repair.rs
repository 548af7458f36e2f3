//! Mends a checksum or a length that an edit has broken.
//!
//! Such a *check* shows as a comparison that held before the edit and fails after it, while one side, the stored
//! one, is unchanged and stands in the input. Whatever the algorithm, the other side is the value to store.

use std::ops::Range;

use anyhow::Result;
use collafl_tables::Location;
use forksrv::{Comparison, Operands};
use hashbrown::HashMap;

use super::attempts::{self, key};
use super::goal::{self, Goal, Side};
use super::haystack::{Edit, Haystack};
use super::{Job, Solver, Trace, overlap, strings};

/// How many repairs one edit may lead to, as checks can lie within each other.
const MAX_DEPTH: usize = 5;
/// How many places are tried for a stored value.
const MAX_FIXES: usize = 3;
/// How many comparisons of one input are tested for being checks.
const MAX_SUSPECTS: usize = 2;

/// After so many goals without a repair, a check has only half of the next ones logged.
const CHECK_PATIENCE: usize = 8;

/// A comparison that has been mended before.
pub struct Check {
    /// The side that is stored in the input.
    stored: Side,
    /// The goals that have been logged for its sake since its last repair.
    idle: usize,
}

/// The comparisons between variables that hold in one run, and so may be checks.
pub struct Passed {
    /// By id, the index in the log.
    positions: HashMap<(Location, u32), usize>,
    sites: Vec<Location>,
}

impl Trace {
    fn passed(&self) -> &Passed {
        self.passed.get_or_init(|| {
            let held =
                self.log.iter().enumerate().filter(|(_, it)| is_between_variables(it) && goal::holds(it));
            let positions: HashMap<_, _> = held.map(|(index, it)| (goal::id(it), index)).collect();
            let mut sites: Vec<_> = positions.keys().map(|id| id.0).collect();
            sites.sort_unstable();
            sites.dedup();
            Passed { positions, sites }
        })
    }
}

fn is_between_variables(comparison: &Comparison) -> bool {
    let goal = Goal { comparison, side: Side::Left };
    goal.is_equality() && !goal.is_fixed()
}

/// The side of a comparison that has kept its value, if only one has.
fn unchanged_side(before: &Operands, after: &Operands) -> Option<Side> {
    let kept = match (before, after) {
        (Operands::Integers { left: held, .. }, Operands::Integers { left, right, .. }) => {
            [left == held, right == held]
        }
        (Operands::Memory { left: held, right: other, length }, Operands::Memory { left, right, .. }) => {
            let held = &held[..strings::agreed_len(held, other, *length)?];
            [left.starts_with(held), right.starts_with(held)]
        }
        _ => return None,
    };
    (kept[0] != kept[1]).then_some(if kept[0] { Side::Left } else { Side::Right })
}

impl Job<'_> {
    /// Whether to log the next edits of the input, because it passes a check that edits tend to break.
    pub(super) fn expects_repairs(&mut self, trace: &Trace) -> bool {
        let Solver { checks, dice, .. } = self.solver;
        let mut expects = false;
        for site in &trace.passed().sites {
            if let Some(Check { idle, .. }) = checks.get_mut(site) {
                expects |= attempts::try_again(idle, CHECK_PATIENCE, dice);
            }
        }
        expects
    }

    /// Changes bytes near each value that may be stored for a check, to learn whether it is.
    pub(super) fn look_for_checks(&mut self, trace: &Trace) -> Result<()> {
        let (haystack, len) = (Haystack::new(&trace.input), trace.input.len());
        let mut suspects = 0;
        for comparison in
            trace.log.iter().filter(|it| it.nth == 0 && is_between_variables(it) && goal::holds(it))
        {
            let Operands::Integers { left: value @ 2.., width, .. } = comparison.operands else { continue };
            if suspects == MAX_SUSPECTS || self.solver.checks.contains_key(&comparison.location) {
                continue;
            }
            let stored = super::integers::Integer { value, twin: value, width };
            let Some(Edit { range, .. }) =
                super::integers::edits(&haystack, stored, &[value ^ 1]).into_iter().next()
            else {
                continue;
            };
            if !self.solver.attempts.take_if_due(key(("suspect", comparison.location))) {
                continue;
            }
            suspects += 1;
            for at in [range.end, range.start.wrapping_sub(1), len / 2, len - 1] {
                if at < len && !range.contains(&at) && !self.solver.checks.contains_key(&comparison.location)
                {
                    self.trace_edit(trace, &Edit::overwrite(at, vec![trace.input[at] ^ 1]))?;
                }
            }
        }
        Ok(())
    }

    /// The edited input and its log, with the checks mended that `parent` passes.
    pub(super) fn trace_edit(&mut self, parent: &Trace, edit: &Edit) -> Result<Option<Trace>> {
        self.trace_repaired(parent, edit.apply(&parent.input), &edit.written())
    }

    /// The same for an input that differs from `parent`'s in `edited`.
    pub(super) fn trace_repaired(
        &mut self,
        parent: &Trace,
        input: Vec<u8>,
        edited: &Range<usize>,
    ) -> Result<Option<Trace>> {
        let Some(child) = self.trace(input)? else { return Ok(None) };
        self.repair(parent, child, edited, None, MAX_DEPTH).map(Some)
    }

    /// `mending` is the check for which `child` has just been edited.
    fn repair(
        &mut self,
        parent: &Trace,
        child: Trace,
        edited: &Range<usize>,
        mending: Option<&Comparison>,
        depth: usize,
    ) -> Result<Trace> {
        let Some(goal) = self.first_broken(parent, &child) else { return Ok(child) };
        let (check, location) = (goal.comparison, goal.comparison.location);
        let is_known = self.solver.checks.contains_key(&location);
        let mut fixes = goal.edits(&Haystack::new(&child.input), None);
        fixes.retain(|fix| is_known || !overlap(&fix.range, edited));
        let attempt = key(("repair", location));
        if depth == 0
            || fixes.is_empty()
            || mending.is_some_and(|mending| goal::id(mending) == goal::id(check))
            || !self.solver.attempts.take_if_due(attempt)
        {
            return Ok(child);
        }
        for fix in fixes.iter().take(MAX_FIXES) {
            let Some(fixed) = self.trace(fix.apply(&child.input))? else { break };
            let fixed = self.repair(parent, fixed, edited, Some(check), depth - 1)?;
            if fixed.position_if_held(check).is_some() {
                self.solver.checks.insert(location, Check { stored: goal.side, idle: 0 });
                self.solver.attempts.note_success(attempt);
                return Ok(fixed);
            }
        }
        Ok(child)
    }

    fn first_broken<'t>(&self, parent: &Trace, child: &'t Trace) -> Option<Goal<'t>> {
        let same = parent.log.iter().zip(&child.log).take_while(|(before, after)| before == after).count();
        let positions = &parent.passed().positions;
        child.log[same..].iter().filter(|it| is_between_variables(it)).find_map(|comparison| {
            let position = positions.get(&goal::id(comparison)).filter(|_| !goal::holds(comparison))?;
            let before = &parent.log[*position].operands;
            let known = self.solver.checks.get(&comparison.location).map(|check| check.stored);
            Some(Goal { comparison, side: known.or_else(|| unchanged_side(before, &comparison.operands))? })
        })
    }
}
