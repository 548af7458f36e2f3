//! Lines, functions and branches in lcov's tracefile format. A count is 1 or 0: whether any run got there.

use std::collections::BTreeMap;
use std::io::{self, Write};

use collafl_tables::Flow;

use super::Reach;
use super::functions::Share;
use super::graph::Module;

#[derive(Default)]
struct File {
    lines: BTreeMap<u32, bool>,
    /// By name: the first line, and whether it was entered.
    functions: BTreeMap<String, (u32, bool)>,
    /// For each conditional branch, its line and whether it fell through and jumped; `None` if it was never reached.
    branches: Vec<(u32, Option<[bool; 2]>)>,
}

/// The source files that the modules' debug information names, by printable path.
#[derive(Default)]
pub struct Sources(BTreeMap<String, File>);

impl Sources {
    pub fn of(reach: &Reach) -> Self {
        let mut sources = Self::default();
        for module in &reach.graph.modules {
            sources.add(reach, module);
        }
        sources
    }

    fn add(&mut self, reach: &Reach, module: &Module) {
        let blocks = module.code.blocks();
        let (mut raw_name, mut name) = ("", String::new());
        for (extent, file, line) in module.symbols.lines() {
            let first = blocks.partition_point(|block| u64::from(block.end) <= extent.start);
            let within =
                (first..blocks.len()).take_while(|&index| u64::from(blocks[index].start) < extent.end);
            let mut within = within.map(|index| (module.nodes.start + index, &blocks[index])).peekable();
            if within.peek().is_none() {
                continue;
            }
            if raw_name != file {
                (raw_name, name) = (file, forksrv::printable(file.as_bytes()));
                self.0.entry(name.clone()).or_default();
            }
            let Some(file) = self.0.get_mut(&name) else { continue };
            for (node, block) in within {
                let has_run = reach.executed[node];
                *file.lines.entry(line).or_default() |= has_run;
                if block.flow == Flow::Conditional && extent.contains(&block.last.into()) {
                    let went =
                        |to| reach.graph.taken_from(node).any(|it| Some(reach.graph.block(it).start) == to);
                    file.branches.push((line, has_run.then(|| [Some(block.end), block.operand].map(went))));
                }
                let function = &reach.functions[reach.function_of(node)];
                if function.nodes.start == node
                    && extent.contains(&block.start.into())
                    && let Some(symbol) = reach.symbol(function)
                {
                    // A comma ends the name for lcov.
                    let entry = file.functions.entry(symbol.replace(',', ";")).or_insert((line, false));
                    entry.1 |= function.instructions.reached > 0;
                }
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each file's path, and its lines that have code.
    pub fn lines(&self) -> impl Iterator<Item = (&str, Share)> {
        self.0.iter().map(|(path, file)| (path.as_str(), count(file.lines.values().copied())))
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for (path, file) in &self.0 {
            writeln!(out, "TN:\nSF:{path}")?;
            for (name, (line, _)) in &file.functions {
                writeln!(out, "FN:{line},{name}")?;
            }
            for (name, &(_, has_run)) in &file.functions {
                writeln!(out, "FNDA:{},{name}", u8::from(has_run))?;
            }
            write_totals(out, "FN", count(file.functions.values().map(|function| function.1)))?;
            for (number, (line, sides)) in file.branches.iter().enumerate() {
                for side in 0..2 {
                    let taken = sides.map_or('-', |sides| if sides[side] { '1' } else { '0' });
                    writeln!(out, "BRDA:{line},{number},{side},{taken}")?;
                }
            }
            write_totals(out, "BR", count(file.branches.iter().flat_map(|it| it.1.unwrap_or_default())))?;
            for (line, &has_run) in &file.lines {
                writeln!(out, "DA:{line},{}", u8::from(has_run))?;
            }
            write_totals(out, "L", count(file.lines.values().copied()))?;
            writeln!(out, "end_of_record")?;
        }
        Ok(())
    }
}

fn count(has_run: impl Iterator<Item = bool>) -> Share {
    Share::sum(has_run.map(|has_run| Share::of(1, has_run)))
}

fn write_totals(out: &mut dyn Write, kind: &str, share: Share) -> io::Result<()> {
    writeln!(out, "{kind}F:{}\n{kind}H:{}", share.all, share.reached)
}
