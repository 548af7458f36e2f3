//! A module's blocks with their extents and links, for tools that explain coverage.

use std::ffi::OsStr;
use std::ops::Range;
use std::path::{Path, PathBuf};

use hashbrown::HashSet;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use memmap2::Mmap;

use crate::elf::Image;
use crate::load::{load, map_module, parse_module};
use crate::recover::Flow;
use crate::table::Table;
use crate::{Cache, Error};

/// How far back to look for the block that ends with an instruction, where instructions overlap.
const MAX_OVERLAP: usize = 8;

/// A module's file and table, from which a [`FlowGraph`] borrows.
pub struct ModuleFile {
    path: PathBuf,
    bytes: Mmap,
    table: Table,
}

impl ModuleFile {
    /// Takes the table from the user's cache if it is there.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Ok(Self { path: path.into(), bytes: map_module(path)?, table: load(path, &Cache::of_user())?.table })
    }
}

/// Instructions that run together. A call ends a block too. All places are offsets in the module.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// Its first instruction.
    pub start: u32,
    /// Its last instruction.
    pub last: u32,
    /// The byte after that.
    pub end: u32,
    /// How many it has.
    pub instructions: u32,
    /// Where a direct branch goes, or the fixed cell from which an indirect one takes its destination.
    pub operand: Option<u32>,
    /// What the last instruction does.
    pub flow: Flow,
    /// Whether a symbol, `.eh_frame` or a call says that a function starts here.
    pub starts_function: bool,
}

/// The code of one module.
pub struct FlowGraph<'a> {
    image: Image<'a>,
    table: &'a Table,
    blocks: Vec<Block>,
    /// Both by rising offset.
    frames: Vec<Range<u32>>,
    imports: Vec<(u32, &'a OsStr)>,
}

impl<'a> FlowGraph<'a> {
    /// `entered` are places that runs have branched to. They add the code that recovery has missed.
    pub fn new(file: &'a ModuleFile, entered: impl IntoIterator<Item = u32>) -> Result<Self, Error> {
        let image = parse_module(&file.path, &file.bytes)?;
        let (mut frames, mut imports) = (image.frames(), image.imports());
        frames.sort_unstable_by_key(|frame| frame.start);
        imports.sort_unstable_by_key(|&(cell, _)| cell);
        let mut graph = Self { image, table: &file.table, blocks: Vec::new(), frames, imports };
        let mut starts = [file.table.blocks(), &graph.missed_starts(entered)].concat();
        starts.sort();
        let is_start = |offset, index: usize| match starts.get(index + 1) {
            Some(&next) if next < offset => starts.binary_search(&offset).is_ok(),
            next => next == Some(&offset),
        };
        let blocks = starts.iter().enumerate();
        graph.blocks =
            blocks.filter_map(|(index, &start)| graph.decode(start, |at| is_start(at, index))).collect();
        graph.mark_functions();
        graph.drop_padding();
        Ok(graph)
    }

    /// The block starts that the table lacks, from `entered` on.
    fn missed_starts(&self, entered: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let (mut pending, mut missed) = (Vec::from_iter(entered), HashSet::new());
        let is_known = |offset| self.table.blocks().binary_search(&offset).is_ok();
        while let Some(start) = pending.pop() {
            if !is_known(start)
                && missed.insert(start)
                && let Some(block) = self.decode(start, |at| is_known(at) || missed.contains(&at))
            {
                let is_direct = matches!(block.flow, Flow::Conditional | Flow::Jump | Flow::Call);
                pending.extend(block.operand.filter(|_| is_direct));
                pending.extend(block.goes_on().then_some(block.end));
            }
        }
        missed.into_iter().collect()
    }

    fn decode(&self, start: u32, is_start: impl Fn(u32) -> bool) -> Option<Block> {
        let (flow, starts_function) = (Flow::Next, false);
        let mut block =
            Block { start, last: start, end: start, instructions: 0, operand: None, flow, starts_function };
        for instruction in self.instructions(start..u32::MAX) {
            (block.last, block.end) = (block.end, block.end + instruction.len() as u32);
            block.instructions += 1;
            block.flow = Flow::of(&instruction);
            block.operand = match block.flow {
                Flow::Next if !is_start(block.end) => continue,
                Flow::Conditional | Flow::Jump | Flow::Call => {
                    self.offset_of(instruction.near_branch_target())
                }
                Flow::IndirectJump | Flow::IndirectCall if instruction.is_ip_rel_memory_operand() => {
                    self.offset_of(instruction.ip_rel_memory_address())
                }
                _ => None,
            };
            return Some(block);
        }
        (block.instructions > 0).then_some(Block { flow: Flow::Stop, ..block })
    }

    fn mark_functions(&mut self) {
        let mut starts = self.image.declared_functions();
        starts.extend(self.frames.iter().map(|frame| frame.start));
        starts.extend(self.blocks.iter().filter(|it| it.flow == Flow::Call).filter_map(|it| it.operand));
        starts.sort_unstable();
        starts.dedup();
        for start in starts {
            if let Some(index) = self.block_starting(start) {
                self.blocks[index].starts_function = true;
            }
        }
    }

    /// What lies between a call that never returns and the next function is no code.
    fn drop_padding(&mut self) {
        let is_padding = |pair: &&[Block]| {
            (pair[0].flow == Flow::Next && !pair[0].starts_function && pair[1].starts_function)
                && self.instructions(pair[0].start..pair[0].end).all(|it| it.mnemonic() == Mnemonic::Nop)
        };
        let padding = Vec::from_iter(self.blocks.windows(2).filter(is_padding).map(|pair| pair[0].start));
        self.blocks.retain(|block| padding.binary_search(&block.start).is_err());
    }

    /// By rising start.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// The index of the block that starts at `offset`.
    pub fn block_starting(&self, offset: u32) -> Option<usize> {
        self.blocks.binary_search_by_key(&offset, |block| block.start).ok()
    }

    /// The index of the block whose last instruction is at `offset`.
    pub fn block_ending(&self, offset: u32) -> Option<usize> {
        let after = self.blocks.partition_point(|block| block.start <= offset);
        (0..after).rev().take(MAX_OVERLAP).find(|&index| self.blocks[index].last == offset)
    }

    /// The known destinations of the conditional branch or the switch that ends `block`.
    pub fn choices(&self, block: &Block) -> impl Iterator<Item = u32> {
        let both = (block.flow == Flow::Conditional).then_some([block.operand, Some(block.end)]);
        let cases = (block.flow == Flow::IndirectJump).then(|| self.table.edges_from(block.last));
        both.into_iter().flatten().flatten().chain(cases.into_iter().flatten().map(|(to, _)| to))
    }

    /// The instructions that start in `range`, at link-time addresses, up to the first that is invalid.
    pub fn instructions(&self, range: Range<u32>) -> impl Iterator<Item = Instruction> {
        let first = self.address_of(range.start);
        let decoder = Decoder::with_ip(64, self.bytes_from(range.start), first, DecoderOptions::NONE);
        let len = range.len() as u64;
        decoder.into_iter().take_while(move |it| !it.is_invalid() && it.ip().wrapping_sub(first) < len)
    }

    /// The file's bytes from `offset` to the end of its segment.
    pub fn bytes_from(&self, offset: u32) -> &'a [u8] {
        self.image.bytes_from(offset).unwrap_or_default()
    }

    /// The link-time address of `offset`.
    pub fn address_of(&self, offset: u32) -> u64 {
        self.image.address_of(offset)
    }

    /// The reverse.
    pub fn offset_of(&self, address: u64) -> Option<u32> {
        self.image.offset_of(address)
    }

    /// The extent of the `.eh_frame` entry around `offset`.
    pub fn frame_at(&self, offset: u32) -> Option<Range<u32>> {
        let after = self.frames.partition_point(|frame| frame.start <= offset);
        self.frames[..after].last().filter(|frame| frame.contains(&offset)).cloned()
    }

    /// The name of the function that `block` jumps to or calls by way of the loader.
    pub fn import_of(&self, block: &Block) -> Option<&'a OsStr> {
        let cell = block.operand.filter(|_| matches!(block.flow, Flow::IndirectJump | Flow::IndirectCall))?;
        Some(self.imports[self.imports.binary_search_by_key(&cell, |&(cell, _)| cell).ok()?].1)
    }

    /// The start and the name of each function that other modules can call.
    pub fn exports(&self) -> impl Iterator<Item = (u32, &'a OsStr)> {
        self.image.exports()
    }
}

impl Block {
    /// Whether the instruction at its end can come next, at once or after a call.
    pub fn goes_on(&self) -> bool {
        matches!(self.flow, Flow::Next | Flow::Conditional | Flow::Call | Flow::IndirectCall)
    }
}
