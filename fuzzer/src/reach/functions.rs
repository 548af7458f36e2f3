//! The executed blocks, grouped into functions.

use std::ffi::CStr;
use std::ops::{Add, Range};

use iced_x86::{Instruction, Mnemonic, OpKind};

use super::executed;
use super::graph::{Graph, Module, Node};

/// Shorter runs of text are mostly chance, and longer ones are cut.
const TEXT_LENGTHS: Range<usize> = 4..60;

/// The graph, and which part of it has run.
pub struct Reach<'a> {
    pub graph: Graph<'a>,
    /// By node.
    pub executed: Vec<bool>,
    /// By rising node. Every block is in one.
    pub functions: Vec<Function>,
}

pub struct Function {
    pub nodes: Range<Node>,
    pub instructions: Share,
}

/// How many of some things have run.
#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct Share {
    pub reached: u64,
    pub all: u64,
}

impl Share {
    pub fn of(count: u64, is_reached: bool) -> Self {
        Self { reached: if is_reached { count } else { 0 }, all: count }
    }

    pub fn sum(parts: impl Iterator<Item = Self>) -> Self {
        parts.fold(Self::default(), Self::add)
    }

    pub fn missed(self) -> u64 {
        self.all - self.reached
    }
}

impl Add for Share {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { reached: self.reached + other.reached, all: self.all + other.all }
    }
}

impl<'a> Reach<'a> {
    pub fn of(graph: Graph<'a>) -> Self {
        let mut reach = Self { executed: executed::infer(&graph), graph, functions: Vec::new() };
        let groups = reach.graph.modules.iter().flat_map(group_blocks);
        let functions =
            groups.map(|nodes| Function { instructions: reach.instructions(nodes.clone()), nodes });
        reach.functions = functions.collect();
        reach
    }

    pub fn instructions(&self, nodes: Range<Node>) -> Share {
        Share::sum(
            nodes.map(|node| Share::of(self.graph.block(node).instructions.into(), self.executed[node])),
        )
    }

    /// The index of the function around a block.
    pub fn function_of(&self, node: Node) -> usize {
        self.functions.partition_point(|function| function.nodes.end <= node)
    }

    pub fn functions_in(&self, module: &Module) -> &[Function] {
        &self.functions[self.function_of(module.nodes.start)..self.function_of(module.nodes.end)]
    }

    /// Whether this is a part of the procedure linkage table, and so none of the program's own.
    pub fn is_linkage(&self, function: &Function) -> bool {
        let mut head = function.nodes.clone().take(2);
        head.any(|node| self.graph.block(node).starts_function && self.graph.stub_of(node).is_some())
            && self.symbol(function).is_none()
    }

    pub fn symbol(&self, function: &Function) -> Option<String> {
        let first = function.nodes.start;
        self.graph.module(first).symbols.function_at(self.graph.block(first).start.into())
    }

    /// Printable. Without a symbol it is the one that disassemblers make up.
    pub fn name(&self, function: &Function) -> String {
        let first = function.nodes.start;
        let address = self.graph.module(first).code.address_of(self.graph.block(first).start);
        self.symbol(function).unwrap_or_else(|| format!("sub_{address:x}"))
    }

    /// The texts that a block takes the address of, which tell what stripped code is for.
    pub fn texts(&self, node: Node) -> impl Iterator<Item = String> {
        let (module, block) = (self.graph.module(node), self.graph.block(node));
        module.code.instructions(block.start..block.end).filter_map(|it| text_of(module, &it))
    }
}

/// The text whose address an instruction takes, printable.
pub fn text_of(module: &Module, instruction: &Instruction) -> Option<String> {
    let address = match instruction.mnemonic() {
        Mnemonic::Lea if instruction.is_ip_rel_memory_operand() => instruction.ip_rel_memory_address(),
        // Only a program at a fixed address has plain addresses in its code.
        Mnemonic::Mov if instruction.op1_kind() == OpKind::Immediate32 && module.code.address_of(0) != 0 => {
            instruction.immediate(1)
        }
        _ => return None,
    };
    let offset = module.code.offset_of(address).filter(|&offset| module.node_starting(offset).is_none())?;
    let bytes = module.code.bytes_from(offset);
    let head = &bytes[..bytes.len().min(TEXT_LENGTHS.end)];
    let (text, end) = CStr::from_bytes_until_nul(head).map_or((head, "…"), |text| (text.to_bytes(), ""));
    let is_text = text.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace());
    let text = text.trim_ascii();
    (is_text && text.len() >= TEXT_LENGTHS.start).then(|| forksrv::printable(text) + end)
}

/// A symbol or an `.eh_frame` entry gives a function's extent. Without both, it ends where another starts.
fn group_blocks(module: &Module) -> Vec<Range<Node>> {
    let (mut groups, mut known_end) = (Vec::<Range<Node>>::new(), None);
    for (node, block) in module.nodes.clone().zip(module.code.blocks()) {
        let start = u64::from(block.start);
        let end_of_own = || {
            let by_symbol = module.symbols.function_extent(start);
            // A symbol without a size stands for one byte.
            let by_symbol = by_symbol.filter(|extent| extent.end - extent.start > 1).map(|extent| extent.end);
            by_symbol.or_else(|| Some(module.code.frame_at(block.start)?.end.into()))
        };
        let goes_on =
            known_end.map_or_else(|| !block.starts_function && end_of_own().is_none(), |end| start < end);
        match groups.last_mut().filter(|_| goes_on) {
            Some(group) => group.end = node + 1,
            None => {
                known_end = end_of_own();
                groups.push(node..node + 1);
            }
        }
    }
    groups
}
