//! The blocks of all covered modules as one graph, with the edges that runs have taken.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use collafl_tables::{Block, Flow, FlowGraph, Location, ModuleFile};
use forksrv::Root;

use super::replay::Replay;
use crate::symbols::Symbols;
use crate::text;

/// Functions of the language runtime that do not return to their caller. So do all `std::__throw_*`.
const NO_RETURN: [&str; 24] = [
    "_Exit",
    "_Unwind_Resume",
    "_ZSt9terminatev",
    "__assert_fail",
    "__chk_fail",
    "__cxa_bad_cast",
    "__cxa_rethrow",
    "__cxa_throw",
    "__cxa_throw_bad_array_new_length",
    "__libc_start_main",
    "__longjmp_chk",
    "__stack_chk_fail",
    "_exit",
    "_longjmp",
    "abort",
    "err",
    "errx",
    "exit",
    "longjmp",
    "pthread_exit",
    "quick_exit",
    "siglongjmp",
    "verr",
    "verrx",
];

/// A block's number among those of all modules.
pub type Node = usize;

pub struct Module<'a> {
    /// The file name, printable.
    pub name: String,
    pub path: &'a Path,
    pub code: FlowGraph<'a>,
    pub symbols: Symbols,
    pub nodes: Range<Node>,
}

/// An edge that a run has taken, and the first input that did.
#[derive(Clone, Copy)]
pub struct Taken {
    pub to: Node,
    pub input: usize,
}

pub struct Graph<'a> {
    pub modules: Vec<Module<'a>>,
    /// By the block that ends with the branch.
    pub taken: HashMap<Node, Vec<Taken>>,
    exports: HashMap<&'a OsStr, Node>,
}

impl Module<'_> {
    pub fn node_starting(&self, offset: u32) -> Option<Node> {
        Some(self.nodes.start + self.code.block_starting(offset)?)
    }

    /// As `--snapshot-at` takes it.
    pub fn place(&self, offset: u32) -> String {
        format!("{}+{offset:#x}", self.name)
    }
}

impl<'a> Graph<'a> {
    /// `files` are those of the replay's modules.
    pub fn new(replay: &'a Replay, files: &'a [ModuleFile], root: &Root) -> Result<Self> {
        let place = |at: Location| {
            let index = replay.modules.binary_search_by_key(&at.module, |module| module.0).ok()?;
            Some((index, u32::try_from(at.offset).ok()?))
        };
        let mut entered = vec![Vec::new(); files.len()];
        for (index, offset) in replay.edges.iter().filter_map(|(edge, _)| place(edge.to)) {
            entered[index].push(offset);
        }
        let mut graph = Self { modules: Vec::new(), taken: HashMap::new(), exports: HashMap::new() };
        for (((_, path), file), entered) in replay.modules.iter().zip(files).zip(entered) {
            let code = FlowGraph::new(file, entered)?;
            let module = Module {
                name: text::path(path.file_name().unwrap_or_default()),
                path,
                symbols: Symbols::load(root, root.inside(path).as_deref().unwrap_or(path)),
                nodes: graph.node_count()..graph.node_count() + code.blocks().len(),
                code,
            };
            for (start, name) in module.code.exports() {
                if let Some(node) = module.node_starting(start) {
                    graph.exports.entry(name).or_insert(node);
                }
            }
            graph.modules.push(module);
        }
        for (edge, discovery) in &replay.edges {
            if let (Some((source, from)), Some((destination, to))) = (place(edge.from), place(edge.to))
                && let Some(from) = graph.modules[source].code.block_ending(from)
                && let Some(to) = graph.modules[destination].node_starting(to)
            {
                let from = graph.modules[source].nodes.start + from;
                graph.taken.entry(from).or_default().push(Taken { to, input: discovery.input });
            }
        }
        Ok(graph)
    }

    pub fn node_count(&self) -> usize {
        self.modules.last().map_or(0, |module| module.nodes.end)
    }

    pub fn module(&self, node: Node) -> &Module<'a> {
        &self.modules[self.modules.partition_point(|module| module.nodes.end <= node)]
    }

    pub fn block(&self, node: Node) -> &Block {
        let module = self.module(node);
        &module.code.blocks()[node - module.nodes.start]
    }

    pub fn taken_from(&self, node: Node) -> impl Iterator<Item = Node> {
        self.taken.get(&node).into_iter().flatten().map(|taken| taken.to)
    }

    /// The known destinations of a conditional branch or a switch.
    pub fn choices(&self, node: Node) -> impl Iterator<Item = Node> {
        let module = self.module(node);
        module.code.choices(self.block(node)).filter_map(|offset| module.node_starting(offset))
    }

    /// Where a block goes without an edge: into the next, or by a direct jump or call.
    pub fn direct(&self, node: Node) -> Option<Node> {
        let block = self.block(node);
        match block.flow {
            Flow::Next => self.following(node),
            Flow::Jump | Flow::Call => self.module(node).node_starting(block.operand?),
            _ => None,
        }
    }

    /// Where the call that ends a block returns to, unless it is known not to.
    pub fn after_call(&self, node: Node) -> Option<Node> {
        let is_call = matches!(self.block(node).flow, Flow::Call | Flow::IndirectCall);
        let next = is_call.then(|| self.following(node)).flatten()?;
        (!self.block(next).starts_function && !self.never_returns(node)).then_some(next)
    }

    fn following(&self, node: Node) -> Option<Node> {
        let (module, end) = (self.module(node), self.block(node).end);
        let is_adjacent = module.nodes.contains(&(node + 1)) && self.block(node + 1).start == end;
        if is_adjacent { Some(node + 1) } else { module.node_starting(end) }
    }

    /// The imported function that a block calls or jumps to, itself or through a stub.
    pub fn import(&self, node: Node) -> Option<&'a OsStr> {
        let (code, block) = (&self.module(node).code, self.block(node));
        match block.flow {
            Flow::Call | Flow::Jump => self.stub_of(self.direct(node)?),
            _ => code.import_of(block),
        }
    }

    /// The import of a block that does nothing but jump there.
    pub fn stub_of(&self, node: Node) -> Option<&'a OsStr> {
        let block = self.block(node);
        // The jump may follow an `endbr64`.
        let is_bare = block.flow == Flow::IndirectJump && block.last - block.start <= 4;
        self.module(node).code.import_of(block).filter(|_| is_bare)
    }

    pub fn never_returns(&self, node: Node) -> bool {
        let name = self.import(node).and_then(OsStr::to_str).unwrap_or_default();
        NO_RETURN.contains(&name) || name.starts_with("_ZSt") && name.contains("__throw_")
    }

    /// Every block that is known to be able to come next, callees in other modules included.
    pub fn successors(&self, node: Node) -> impl Iterator<Item = Node> {
        let imported = self.module(node).code.import_of(self.block(node));
        let exported = imported.and_then(|name| self.exports.get(name).copied());
        self.choices(node).chain(self.direct(node)).chain(exported).chain(self.after_call(node))
    }
}
