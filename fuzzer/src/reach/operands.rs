//! What the barriers' comparisons are seen to compare, over a sample of the corpus.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, Instant};

use anyhow::Result;
use collafl_tables::Location;
use forksrv::{Comparer, Config, Operands, Relation};
use iced_x86::{ConditionCode, FlowControl};
use serde::Serialize;

use super::Reach;
use super::barriers::Barrier;
use super::listing::Listing;
use super::replay::Replay;
use crate::output::Shelf;
use crate::progress::Progress;

/// Besides each barrier's own input, so many are run, unless that takes longer than this.
const SAMPLE: usize = 500;
const TIME_FOR_THE_SAMPLE: Duration = Duration::from_secs(20);
/// How many different operands are counted for a comparison.
pub const MAX_DISTINCT: usize = 100;

/// Two operands, and between them the relation that would take the branch.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Row {
    left: String,
    relation: &'static str,
    right: String,
}

/// What one comparison was seen to do.
#[derive(Default)]
pub struct Seen {
    /// With the number of inputs that had each.
    pub rows: HashMap<Row, usize>,
    /// How many inputs of the sample made it.
    pub inputs: usize,
    /// Whether any two of those differed in what they compared.
    pub has_varied: bool,
    first_signature: Option<u64>,
}

/// For each barrier, the call whose result it tests if that compares memory, or else its own comparison.
pub fn observe(config: &Config, replay: &Replay, reach: &Reach, barriers: &[Barrier]) -> Result<Vec<Seen>> {
    let mut sites = Vec::from_iter(barriers.iter().flat_map(|barrier| Site::both_of(reach, barrier)));
    let mut by_place = HashMap::<_, Vec<usize>>::new();
    for (index, site) in sites.iter().enumerate() {
        if let Some(offset) = site.offset {
            by_place.entry(u64::from(offset)).or_default().push(index);
        }
    }
    let mut comparer = Comparer::start(config)?;
    let (sample, required) = choose_sample(replay, barriers);
    let (progress, started) = (Progress::new("reading comparisons", sample.len()), Instant::now());
    for (position, input) in sample.into_iter().map(|index| &replay.inputs[index]).enumerate() {
        if position >= required && started.elapsed() > TIME_FOR_THE_SAMPLE {
            break;
        }
        progress.advance(1);
        let Some(content) = input.read() else { continue };
        let (_, comparisons) = comparer.run(&content, input.time_limit)?;
        // This copy of the target may number its modules differently.
        let paths = HashMap::<_, _>::from_iter(comparer.slots().loaded_modules());
        let mut logged = HashMap::<usize, HashSet<&Operands>>::new();
        for comparison in &comparisons {
            let Location { module, offset } = comparison.location;
            for &index in by_place.get(&offset).into_iter().flatten() {
                if paths.get(&module) == Some(&reach.graph.module(barriers[index / 2].node).path) {
                    logged.entry(index).or_default().insert(&comparison.operands);
                }
            }
        }
        logged.into_iter().for_each(|(index, operands)| sites[index].add(operands));
    }
    let mut seen = sites.into_iter().map(|site| site.seen);
    let pairs = std::iter::from_fn(|| seen.next().zip(seen.next()));
    Ok(pairs.map(|(call, own)| if call.inputs > 0 { call } else { own }).collect())
}

/// The inputs to run, and how many at the front are the barriers' own.
fn choose_sample(replay: &Replay, barriers: &[Barrier]) -> (Vec<usize>, usize) {
    let mut chosen = HashSet::new();
    let mut sample = Vec::from_iter(barriers.iter().map(|it| it.input).filter(|&input| chosen.insert(input)));
    let (required, queue) = (sample.len(), replay.inputs.partition_point(|it| it.shelf == Shelf::Queue));
    let spread = (0..SAMPLE).map(|step| step * queue / SAMPLE).filter(|&input| input < queue);
    sample.extend(spread.filter(|&input| chosen.insert(input)));
    (sample, required)
}

struct Site {
    offset: Option<u32>,
    /// For a call, the callee's name, which may be empty.
    callee: Option<String>,
    unmet: ConditionCode,
    seen: Seen,
}

impl Site {
    /// The call, then the comparison.
    fn both_of(reach: &Reach, barrier: &Barrier) -> [Self; 2] {
        let (listing, code) = (Listing::of(reach, barrier), &reach.graph.module(barrier.node).code);
        [listing.call, listing.comparison].map(|index| {
            let instruction = index.map(|index| listing.instructions[index].1);
            let is_call = instruction.is_some_and(|it| it.flow_control() != FlowControl::Next);
            Self {
                offset: instruction.and_then(|instruction| code.offset_of(instruction.ip())),
                callee: index.filter(|_| is_call).map(|it| listing.callee(reach, it).unwrap_or_default()),
                unmet: listing.unmet,
                seen: Seen::default(),
            }
        })
    }

    /// Takes in what one input has compared here.
    fn add(&mut self, operands: HashSet<&Operands>) {
        let mut rows = Vec::from_iter(operands.into_iter().filter_map(|operands| self.describe(operands)));
        rows.sort_unstable();
        rows.dedup();
        if rows.is_empty() {
            return;
        }
        let (seen, signature) =
            (&mut self.seen, BuildHasherDefault::<DefaultHasher>::default().hash_one(&rows));
        seen.inputs += 1;
        seen.has_varied |= *seen.first_signature.get_or_insert(signature) != signature;
        for row in rows {
            if seen.rows.len() < MAX_DISTINCT || seen.rows.contains_key(&row) {
                *seen.rows.entry(row).or_default() += 1;
            }
        }
    }

    fn describe(&self, operands: &Operands) -> Option<Row> {
        use ConditionCode::{a, ae, b, be, e, ne};
        let (left, relation, right) = match (operands, self.unmet) {
            (&Operands::Integers { left, right, relation: Relation::Mask, .. }, unmet) => {
                let relation = if unmet == e { "has no bit of" } else { "has a bit of" };
                (number(left), relation, number(right))
            }
            (&Operands::Integers { left, right, .. }, unmet) => (number(left), symbol(unmet), number(right)),
            (&Operands::Range { value, first, last, .. }, unmet) => {
                let relation = match unmet {
                    a | ae => "is outside",
                    b | be => "is within",
                    _ => "against",
                };
                (number(value), relation, format!("{first:#x} to {last:#x}"))
            }
            (Operands::Memory { left, right, length }, unmet) => {
                let [left, right] = compared_parts(self.callee.as_deref(), [left, right], *length)?;
                let is_ordering = self.callee.as_ref().is_some_and(|name| name.contains("cmp"));
                let relation = if is_ordering && matches!(unmet, e | ne) { symbol(unmet) } else { "against" };
                (format!("\"{}\"", left.escape_ascii()), relation, format!("\"{}\"", right.escape_ascii()))
            }
        };
        Some(Row { left, relation, right })
    }
}

/// The log has the bytes behind any call's first two arguments. `None` if nothing suggests that they were compared.
fn compared_parts<'a>(callee: Option<&str>, sides: [&'a [u8]; 2], length: u64) -> Option<[&'a [u8]; 2]> {
    let cut = |side: &'a [u8]| side.get(..length as usize).unwrap_or(side);
    let string = |side: &'a [u8]| side.split(|&byte| byte == 0).next().unwrap_or_default();
    let is_text = |side: &[u8]| side.len() > 1 && side.iter().all(|byte| (b' '..=b'~').contains(byte));
    let has = |parts: &[&str]| callee.is_some_and(|name| parts.iter().any(|part| name.contains(part)));
    match callee {
        _ if callee.is_none() || has(&["memcmp", "bcmp"]) => Some(sides.map(cut)),
        _ if has(&["ncmp", "ncasecmp"]) => Some(sides.map(cut).map(string)),
        _ if has(&["cmp", "Equal", "equal", "strstr"]) => Some(sides.map(string)),
        Some(name) if name.is_empty() || name.starts_with("sub_") => {
            Some(sides.map(string)).filter(|sides| sides.iter().all(|side| is_text(side)))
        }
        _ => None,
    }
}

fn symbol(condition: ConditionCode) -> &'static str {
    match condition {
        ConditionCode::e => "=",
        ConditionCode::ne => "≠",
        ConditionCode::a => ">",
        ConditionCode::ae => "≥",
        ConditionCode::b => "<",
        ConditionCode::be => "≤",
        ConditionCode::g => "> (signed)",
        ConditionCode::ge | ConditionCode::ns => "≥ (signed)",
        ConditionCode::l | ConditionCode::s => "< (signed)",
        ConditionCode::le => "≤ (signed)",
        _ => "against",
    }
}

/// In hexadecimal, and also as the bytes in memory if those are text.
fn number(value: u64) -> String {
    let bytes = &value.to_le_bytes()[..value.bit_width().div_ceil(8) as usize];
    match value {
        0..10 => value.to_string(),
        _ if bytes.iter().all(u8::is_ascii_graphic) => format!("{value:#x} '{}'", bytes.escape_ascii()),
        _ => format!("{value:#x}"),
    }
}
