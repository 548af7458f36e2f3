//! All that the page says about one untaken branch.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use collafl_tables::Flow;
use serde::Serialize;

use crate::output::quote;
use crate::reach::Reach;
use crate::reach::barriers::Barrier;
use crate::reach::graph::Node;
use crate::reach::listing::Listing;
use crate::reach::operands::{MAX_DISTINCT, Row, Seen};
use crate::reach::replay::{Input, Replay};

/// How many operands, functions and texts are shown.
const SHOWN: usize = 6;
/// Texts are taken from so many of the nearest hidden blocks.
const BLOCKS_FOR_TEXTS: usize = 400;
/// Fewer inputs say too little about whether operands vary.
const LEAST_INPUTS_FOR_FIXED: usize = 3;
const PREVIEW_ROWS: usize = 4;
/// Debug information can name any file, and the page may be passed on, so only source code is quoted.
const SOURCE_EXTENSIONS: [&str; 14] =
    ["c", "cc", "cpp", "cxx", "h", "hh", "hpp", "hxx", "inc", "rs", "go", "zig", "y", "S"];
const MAX_SOURCE_BYTES: u64 = 16 << 20;
const MAX_LINE_BYTES: usize = 200;

#[derive(Serialize)]
pub struct Branch {
    pub place: String,
    pub function: String,
    pub source: Option<SourceLine>,
    pub only: u64,
    pub shared: u64,
    /// What never happens, in a few words.
    verdict: String,
    listing: Vec<Line>,
    /// The commonest, with their numbers of inputs.
    operands: Vec<(Row, usize)>,
    other_operands: usize,
    has_uncounted_operands: bool,
    sampled_inputs: usize,
    /// Whether all those inputs compared the same.
    is_fixed: bool,
    /// The functions with the most hidden instructions, and how many others there are.
    behind: Vec<(String, u64)>,
    others_behind: usize,
    texts: Vec<String>,
    input: Example,
}

#[derive(Serialize)]
pub struct SourceLine {
    path: String,
    pub name: String,
    pub line: u32,
    /// The function that was inlined here.
    inlined: Option<String>,
    excerpt: Vec<(usize, String)>,
}

#[derive(Serialize)]
struct Line {
    address: String,
    assembly: String,
    remark: Option<String>,
    decides: bool,
}

#[derive(Serialize)]
struct Example {
    /// As a word for a shell.
    path: String,
    len: usize,
    preview: String,
}

impl Branch {
    pub fn of(replay: &Replay, reach: &Reach, barrier: &Barrier, seen: Option<&Seen>) -> Self {
        let (module, block) = (reach.graph.module(barrier.node), reach.graph.block(barrier.node));
        let mut operands = Vec::from_iter(seen.iter().flat_map(|seen| seen.rows.clone()));
        operands.sort_by(|a, b| (Reverse(a.1), &a.0).cmp(&(Reverse(b.1), &b.0)));
        let has_uncounted_operands = operands.len() == MAX_DISTINCT;
        let mut behind = functions_behind(reach, barrier);
        let mut known = HashSet::new();
        let texts = barrier.hidden.iter().take(BLOCKS_FOR_TEXTS).flat_map(|&node| reach.texts(node));
        Self {
            place: module.place(block.last),
            function: reach.name(&reach.functions[reach.function_of(barrier.node)]),
            source: SourceLine::of(reach, barrier.node),
            only: barrier.only,
            shared: barrier.shared,
            verdict: verdict(reach, barrier),
            listing: lines(reach, &Listing::of(reach, barrier)),
            other_operands: operands.drain(SHOWN.min(operands.len())..).count(),
            operands,
            has_uncounted_operands,
            sampled_inputs: seen.map_or(0, |seen| seen.inputs),
            is_fixed: seen.is_some_and(|seen| !seen.has_varied && seen.inputs >= LEAST_INPUTS_FOR_FIXED),
            others_behind: behind.drain(SHOWN.min(behind.len())..).count(),
            behind: behind.into_iter().map(|(it, count)| (reach.name(&reach.functions[it]), count)).collect(),
            texts: texts.filter(|text| known.insert(text.clone())).take(SHOWN).collect(),
            input: Example::of(&replay.inputs[barrier.input]),
        }
    }
}

fn verdict(reach: &Reach, barrier: &Barrier) -> String {
    let block = reach.graph.block(barrier.node);
    match block.flow {
        Flow::Conditional if reach.graph.block(barrier.untaken[0]).start == block.end => {
            "always jumps".into()
        }
        Flow::Conditional => "never jumps".into(),
        _ => format!(
            "{} of {} cases untaken",
            barrier.untaken.len(),
            reach.graph.choices(barrier.node).count()
        ),
    }
}

fn lines(reach: &Reach, listing: &Listing) -> Vec<Line> {
    let lines = listing.instructions.iter().enumerate().map(|(index, (_, instruction))| Line {
        address: format!("{:x}", instruction.ip()),
        assembly: forksrv::assembly(instruction),
        remark: listing.remark(reach, index),
        decides: [listing.comparison, listing.call, Some(listing.instructions.len() - 1)]
            .contains(&Some(index)),
    });
    lines.collect()
}

/// Their indices and hidden instructions, the most first.
fn functions_behind(reach: &Reach, barrier: &Barrier) -> Vec<(usize, u64)> {
    let mut sums = BTreeMap::<usize, u64>::new();
    for &node in &barrier.hidden {
        *sums.entry(reach.function_of(node)).or_default() += u64::from(reach.graph.block(node).instructions);
    }
    let mut sums =
        Vec::from_iter(sums.into_iter().filter(|&(it, _)| !reach.is_linkage(&reach.functions[it])));
    sums.sort_by_key(|&(_, count)| Reverse(count));
    sums
}

impl SourceLine {
    fn of(reach: &Reach, node: Node) -> Option<Self> {
        let sources = reach.graph.module(node).symbols.sources_at(reach.graph.block(node).last.into());
        let is_inlined = sources.len() > 1;
        let source = sources.into_iter().next()?;
        let (path, line) = (source.file?, source.line?);
        Some(Self {
            name: path.rsplit('/').next()?.to_owned(),
            excerpt: excerpt(path.as_ref(), line as usize).unwrap_or_default(),
            inlined: source.function.filter(|_| is_inlined),
            path,
            line,
        })
    }
}

/// The numbered lines around `line`, if the file is on this machine.
fn excerpt(path: &Path, line: usize) -> Option<Vec<(usize, String)>> {
    let path = path.canonicalize().ok().filter(|path| path.is_file())?;
    path.extension().filter(|&extension| SOURCE_EXTENSIONS.iter().any(|known| extension == *known))?;
    let lines =
        BufReader::new(File::open(path).ok()?.take(MAX_SOURCE_BYTES)).split(b'\n').map_while(Result::ok);
    let around = (1..).zip(lines).take(line + 2).skip(line.saturating_sub(3));
    Some(around.map(|(number, bytes)| (number, shown_line(&bytes))).collect())
}

impl Example {
    fn of(input: &Input) -> Self {
        let content = input.read().unwrap_or_default();
        let saved = input.form.on_disk(&content);
        let rows = if *saved == content {
            Vec::from_iter(content.chunks(16).take(PREVIEW_ROWS).map(hex_row))
        } else {
            // A conversation is saved as text, under a heading.
            saved.split(|&byte| byte == b'\n').skip(1).take(2 * PREVIEW_ROWS).map(shown_line).collect()
        };
        Self { path: quote(&input.path), len: content.len(), preview: rows.join("\n") }
    }
}

fn hex_row(bytes: &[u8]) -> String {
    let hex = Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))).join(" ");
    let shown = |&byte: &u8| if (b' '..=b'~').contains(&byte) { char::from(byte) } else { '·' };
    format!("{hex:47}  {}", String::from_iter(bytes.iter().map(shown)))
}

fn shown_line(bytes: &[u8]) -> String {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii_end();
    forksrv::printable(&bytes[..bytes.len().min(MAX_LINE_BYTES)])
}
