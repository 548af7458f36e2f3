//! The page's tables of modules, functions and source files, cut to a size that a browser takes.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt::Write;

use serde::Serialize;

use crate::reach::Reach;
use crate::reach::barriers::Barriers;
use crate::reach::functions::{Function, Share};
use crate::reach::graph::Module;
use crate::reach::lcov::Sources;
use crate::text;

/// How many functions the page lists, of those that runs have entered and of the others.
const MAX_ENTERED: usize = 3000;
const MAX_UNENTERED: usize = 1500;
const MAX_FILES: usize = 1000;
const MAX_NAME_CHARS: usize = 200;
/// The columns of a module's map.
const COLUMNS: usize = 120;
/// A function without a name is told by a text in so many of its first blocks.
const BLOCKS_FOR_TEXT: usize = 200;

#[derive(Serialize)]
pub struct ModuleRow {
    name: String,
    path: String,
    pub instructions: Share,
    pub functions: Share,
    /// An SVG path with a column for each equal part of the blocks, from 0 to 100 high.
    map: String,
    listed: Vec<FunctionRow>,
}

#[derive(Serialize)]
struct FunctionRow {
    name: String,
    text: Option<String>,
    offset: String,
    instructions: Share,
    /// The rank of its worst untaken branch, if the page has it.
    branch: Option<usize>,
}

#[derive(Serialize)]
pub struct SourceTable {
    listed: Vec<(String, Share)>,
    files: usize,
    lines: Share,
}

/// Those with the most coverage first.
pub fn modules(reach: &Reach, barriers: &Barriers) -> Vec<ModuleRow> {
    let ranks = barriers.ranked.iter().enumerate().rev();
    let ranks = ranks.map(|(rank, it)| (reach.functions[reach.function_of(it.node)].nodes.start, rank + 1));
    let ranks = HashMap::<_, _>::from_iter(ranks);
    let own_functions = |module| reach.functions_in(module).iter().filter(|it| !reach.is_linkage(it));

    let (mut entered, mut unentered): (Vec<_>, Vec<_>) =
        reach.graph.modules.iter().flat_map(own_functions).partition(|it| it.instructions.reached > 0);
    entered.sort_by_key(|function| Reverse(function.instructions.missed()));
    // A library that nothing calls must not crowd out the program's own functions.
    let is_idle = HashMap::<_, _>::from_iter(reach.graph.modules.iter().map(|module| {
        (module.nodes.start, own_functions(module).all(|function| function.instructions.reached == 0))
    }));
    unentered.sort_by_cached_key(|function| {
        (is_idle[&reach.graph.module(function.nodes.start).nodes.start], Reverse(function.instructions.all))
    });
    entered.truncate(MAX_ENTERED);
    unentered.truncate(MAX_UNENTERED);

    let mut rows = Vec::from_iter(reach.graph.modules.iter().map(|module| {
        let listed = entered.iter().chain(&unentered).filter(|it| module.nodes.contains(&it.nodes.start));
        ModuleRow {
            name: module.name.clone(),
            path: text::path(module.path),
            instructions: Share::sum(reach.functions_in(module).iter().map(|it| it.instructions)),
            functions: Share::sum(own_functions(module).map(|it| Share::of(1, it.instructions.reached > 0))),
            map: map(reach, module),
            listed: listed
                .map(|it| FunctionRow::of(reach, it, ranks.get(&it.nodes.start).copied()))
                .collect(),
        }
    }));
    rows.sort_by_key(|row| Reverse(row.instructions.reached));
    rows
}

fn map(reach: &Reach, module: &Module) -> String {
    let border = |column: usize| module.nodes.start + module.nodes.len() * column / COLUMNS;
    let mut path = String::from("M0 100");
    for column in 0..COLUMNS {
        let end = border(column + 1).max(border(column) + 1).min(module.nodes.end);
        let share = reach.instructions(border(column)..end);
        let _ = write!(path, "V{}h1", 100 - (100 * share.reached).div_ceil(share.all.max(1)));
    }
    path + "V100z"
}

impl FunctionRow {
    fn of(reach: &Reach, function: &Function, branch: Option<usize>) -> Self {
        let mut texts = function.nodes.clone().take(BLOCKS_FOR_TEXT).flat_map(|node| reach.texts(node));
        Self {
            name: shortened(&reach.name(function)),
            text: reach.symbol(function).is_none().then(|| texts.next()).flatten(),
            offset: format!("{:#x}", reach.graph.block(function.nodes.start).start),
            instructions: function.instructions,
            branch,
        }
    }
}

impl SourceTable {
    /// The files that have run come first, those with the most lines that have not at the top.
    pub fn of(sources: &Sources) -> Self {
        let mut files = Vec::from_iter(sources.lines());
        files.sort_by_key(|(_, lines)| (lines.reached == 0, Reverse(lines.missed())));
        Self {
            listed: files.iter().take(MAX_FILES).map(|&(path, lines)| (shortened(path), lines)).collect(),
            files: files.len(),
            lines: Share::sum(files.iter().map(|file| file.1)),
        }
    }
}

fn shortened(name: &str) -> String {
    name.char_indices().nth(MAX_NAME_CHARS).map_or(name.into(), |(end, _)| format!("{}…", &name[..end]))
}
