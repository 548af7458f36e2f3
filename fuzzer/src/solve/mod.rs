//! Gets an input past the comparisons that its run fails.
//!
//! Each side of a logged comparison is a [`goal`]: one operand, if it stands somewhere in the input ([`haystack`],
//! [`integers`], [`strings`]), should become the other. [`attempts`] says which goals are worth their runs, and
//! [`colour`] tells equal bytes apart. A substitution that succeeds is taken further by [`follow`], and one that
//! breaks a checksum or a length is mended by [`repair`]. Nothing here knows the campaign.

mod attempts;
mod colour;
mod follow;
mod goal;
mod haystack;
mod integers;
mod repair;
mod strings;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::ops::Range;

use anyhow::Result;
use collafl_tables::Location;
use forksrv::Comparison;
use hashbrown::{HashMap, HashSet};

use self::attempts::{Attempts, Key};
use self::goal::Goal;
use self::haystack::{Edit, Haystack};
use self::repair::{Check, Passed};
use crate::dice::Dice;
use crate::mutate::Lengths;

/// What one input may cost: runs that log, and candidates.
const MAX_LOGS: usize = 400;
const MAX_CANDIDATES: usize = 4096;
/// Candidates wait to be tried together, up to this many bytes.
const BATCH_BYTES: usize = 128 << 10;
/// How many of a goal's edits are logged to find the one that meets it.
const MAX_CHECKED_EDITS: usize = 6;
/// A goal with more places than this is ambiguous.
const FEW_PLACES: usize = 2;
/// Colouring pays once the ambiguous goals have this many edits. It may take half as many runs, up to a limit.
const AMBIGUITY_WORTH_COLOURING: usize = 12;
const MAX_COLOURING_RUNS: usize = 160;

/// The program, as the solver uses it.
pub trait Subject {
    /// Whether more may be spent on this input.
    fn has_time(&self) -> bool;

    /// The input's comparisons, or `None` if no more should be asked for now.
    fn log(&mut self, input: &[u8]) -> Result<Option<Vec<Comparison>>>;

    /// A number that stands for the input's coverage, or `None` if no more should be asked for now.
    fn path(&mut self, input: &[u8]) -> Result<Option<u64>>;

    /// Tries all the candidates, and returns the indices of those that were finds.
    fn try_all(&mut self, candidates: &[Vec<u8>]) -> Result<Vec<usize>>;

    /// Takes note of bytes that the program looks for.
    fn add_token(&mut self, token: &[u8]);
}

/// What has been learnt about the program's comparisons, from all inputs so far.
pub struct Solver {
    lengths: Lengths,
    dice: Dice,
    attempts: Attempts,
    /// The comparisons that guard a checksum or a length.
    checks: HashMap<Location, Check>,
}

impl Solver {
    pub fn new(lengths: Lengths, seed: u64) -> Self {
        Self { lengths, dice: Dice::new(seed), attempts: Attempts::default(), checks: HashMap::new() }
    }

    /// Tries to meet the comparisons of `input` that are worth it, first as it is and then made longer.
    pub fn solve(&mut self, input: &[u8], subject: &mut dyn Subject) -> Result<()> {
        let mut job = Job {
            solver: self,
            subject,
            logs_left: MAX_LOGS,
            offered: HashSet::from([attempts::key(input)]),
            due: HashMap::new(),
            pending: Vec::new(),
            owners: Vec::new(),
        };
        let Some(trace) = job.trace(input.to_vec())? else { return Ok(()) };
        job.solver.attempts.note_solved(&trace.log);
        job.look_for_checks(&trace)?;
        let mut known = HashSet::new();
        job.work_on(&trace, 0, &mut known)?;
        if let Some(longer) = job.extend(&trace)? {
            job.offer(&longer.input, None)?;
            job.work_on(&longer, input.len(), &mut known)?;
        }
        job.flush()
    }
}

/// An input and its comparisons.
struct Trace {
    input: Vec<u8>,
    log: Vec<Comparison>,
    /// Worked out when the first edit is made.
    passed: OnceCell<Passed>,
}

impl Trace {
    /// The index of the same execution as `comparison`, which is from another run, if it holds here.
    fn position_if_held(&self, comparison: &Comparison) -> Option<usize> {
        let index = self.log.iter().position(|own| goal::id(own) == goal::id(comparison))?;
        goal::holds(&self.log[index]).then_some(index)
    }
}

/// To whom a candidate's run and its find are booked.
#[derive(Clone, Copy)]
struct Owner {
    goal: Key,
    site: Location,
    /// Whether it took a log to make the candidate.
    needed_log: bool,
}

/// The work on one input.
struct Job<'a> {
    solver: &'a mut Solver,
    subject: &'a mut dyn Subject,
    logs_left: usize,
    offered: HashSet<Key>,
    /// A goal that comes up several times in one input counts once.
    due: HashMap<Key, bool>,
    pending: Vec<Vec<u8>>,
    owners: Vec<Option<Owner>>,
}

impl Job<'_> {
    /// Pursues the goals that are not `known` and have a place that ends after `from`.
    fn work_on(&mut self, trace: &Trace, from: usize, known: &mut HashSet<Key>) -> Result<()> {
        let mut haystack = Haystack::new(&trace.input);
        haystack.look_after(from);
        haystack.start_anywhere(&mut self.solver.dice);
        let mut plans = Vec::new();
        for goal in trace.log.iter().flat_map(Goal::of) {
            if known.insert(goal.identity())
                && self.is_due(&goal)
                && let edits = goal.edits(&haystack, None)
                && !edits.is_empty()
            {
                plans.push((goal, edits));
            }
        }
        self.disambiguate(trace, &mut haystack, &mut plans)?;

        // What has cost least so far comes first, in case the budget does not reach all.
        plans.sort_by_cached_key(|(goal, _)| self.solver.attempts.waste(goal.comparison.location));
        let mut charged = HashSet::new();
        for (goal, edits) in plans {
            if self.offered.len() > MAX_CANDIDATES || !self.subject.has_time() {
                break;
            }
            if charged.insert(goal.key()) {
                self.solver.attempts.note_attempt(goal.key());
            }
            self.pursue(trace, &goal, &edits)?;
        }
        Ok(())
    }

    fn is_due(&mut self, goal: &Goal) -> bool {
        let Solver { attempts, dice, .. } = self.solver;
        *self.due.entry(goal.key()).or_insert_with(|| {
            (goal.is_fixed() || attempts.site_deserves_more(goal.comparison.location, dice))
                && attempts.is_due(goal.key())
        })
    }

    /// Keeps those places of ambiguous goals that still fit when the bytes that do not matter have changed.
    fn disambiguate(
        &mut self,
        trace: &Trace,
        haystack: &mut Haystack,
        plans: &mut [(Goal, Vec<Edit>)],
    ) -> Result<()> {
        let is_ambiguous =
            |edits: &[Edit]| edits.chunk_by(|a, b| a.range.start == b.range.start).count() > FEW_PLACES;
        let ambiguity: usize =
            plans.iter().filter(|(_, edits)| is_ambiguous(edits)).map(|(_, edits)| edits.len()).sum();
        if ambiguity < AMBIGUITY_WORTH_COLOURING {
            return Ok(());
        }
        let Some(coloured) = self.colour(trace, (ambiguity / 2).min(MAX_COLOURING_RUNS))? else {
            return Ok(());
        };
        let twins: HashMap<_, _> = coloured.log.iter().map(|twin| (goal::id(twin), twin)).collect();
        let haystack = haystack.with_twin(&coloured.input);
        for (goal, edits) in plans.iter_mut().filter(|(_, edits)| is_ambiguous(edits)) {
            if let Some(&twin) = twins.get(&goal::id(goal.comparison)) {
                *edits = goal.edits(&haystack, Some(twin));
            }
        }
        Ok(())
    }

    fn pursue(&mut self, trace: &Trace, goal: &Goal, edits: &[Edit]) -> Result<()> {
        let site = goal.comparison.location;
        let owner = |needed_log| Some(Owner { goal: goal.key(), site, needed_log });
        if let Some(token) = edits.first().and_then(|edit| goal.token(edit)) {
            self.subject.add_token(token);
        }
        let is_guarded = self.expects_repairs(trace);
        let Solver { attempts, dice, .. } = self.solver;
        let is_checked = goal.is_equality() && attempts.site_deserves_logs(site, dice);
        let mut checks_left = if is_checked { MAX_CHECKED_EDITS } else { 0 };
        // An edit that has needed no repair speaks for the others of its place and size.
        let mut harmless = None;
        for edit in edits {
            let candidate = edit.apply(&trace.input);
            if !self.is_fresh(&candidate) {
                continue;
            }
            let shape = Some((&edit.range, edit.bytes.len()));
            let wants_log = checks_left > 0 || is_guarded && harmless != shape;
            let logged = if wants_log { self.trace_edit(trace, edit)? } else { None };
            let Some(child) = logged else {
                self.offer(&candidate, owner(false))?;
                continue;
            };
            let is_repaired = child.input != candidate;
            harmless = shape.filter(|_| !is_repaired);
            self.offer(&child.input, owner(is_repaired))?;
            if checks_left > 0 {
                checks_left -= 1;
                if child.position_if_held(goal.comparison).is_some() {
                    checks_left = 0;
                    self.follow(child, goal, &edit.narrowed(&trace.input), owner(true))?;
                    if goal.is_exact() {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// `None` once this input's share of logging runs is spent.
    fn trace(&mut self, input: Vec<u8>) -> Result<Option<Trace>> {
        if self.logs_left == 0 || !self.is_allowed(&input) {
            return Ok(None);
        }
        let log = self.subject.log(&input)?;
        self.logs_left = if log.is_some() { self.logs_left - 1 } else { 0 };
        Ok(log.map(|log| Trace { input, log, passed: OnceCell::new() }))
    }

    /// The input with a tail in which a field can be recognised that lay past its end.
    fn extend(&mut self, trace: &Trace) -> Result<Option<Trace>> {
        let end = trace.input.len();
        let bytes =
            colour::tail(&trace.input, self.solver.lengths.max.saturating_sub(end), &mut self.solver.dice);
        if bytes.is_empty() { Ok(None) } else { self.trace_edit(trace, &Edit { range: end..end, bytes }) }
    }

    fn is_allowed(&self, input: &[u8]) -> bool {
        (self.solver.lengths.min..=self.solver.lengths.max).contains(&input.len())
    }

    fn is_fresh(&self, candidate: &[u8]) -> bool {
        !self.offered.contains(&attempts::key(candidate))
    }

    fn offer(&mut self, candidate: &[u8], owner: Option<Owner>) -> Result<()> {
        if self.is_allowed(candidate) && self.offered.insert(attempts::key(candidate)) {
            self.pending.push(candidate.to_vec());
            self.owners.push(owner);
        }
        if self.pending.len() * candidate.len() >= BATCH_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let finds = self.subject.try_all(&self.pending)?;
        self.owners.iter().flatten().for_each(|owner| self.solver.attempts.note_run(owner.site));
        for owner in finds.into_iter().filter_map(|index| self.owners[index]) {
            self.solver.attempts.note_find(owner.goal, owner.site);
            if owner.needed_log {
                self.solver.attempts.note_useful_log(owner.site);
            }
        }
        self.pending.clear();
        self.owners.clear();
        Ok(())
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}
