//! The instructions that lead up to a branch, and the one among them that decides it.

use collafl_tables::Flow;
use iced_x86::{ConditionCode, FlowControl, Instruction, Mnemonic};

use super::Reach;
use super::barriers::Barrier;
use super::functions::text_of;
use super::graph::{Module, Node};

/// How far back the deciding instruction is looked for, and how many are shown before it.
const LOOK_BACK: usize = 14;
const CONTEXT: usize = 3;

pub struct Listing {
    /// Each with its block. The branch is last.
    pub instructions: Vec<(Node, Instruction)>,
    /// The index of the instruction that sets the flags. For a switch, that of its bounds check.
    pub comparison: Option<usize>,
    /// That of the call whose result this tests.
    pub call: Option<usize>,
    /// The condition that no run has met. `None` for a switch.
    pub unmet: ConditionCode,
}

impl Listing {
    pub fn of(reach: &Reach, barrier: &Barrier) -> Self {
        let (graph, module) = (&reach.graph, reach.graph.module(barrier.node));
        let mut instructions = Vec::new();
        for node in std::iter::successors(Some(barrier.node), |&node| comes_before(reach, node)) {
            let block = graph.block(node);
            instructions.splice(..0, module.code.instructions(block.start..block.end).map(|it| (node, it)));
            if instructions.len() >= LOOK_BACK {
                break;
            }
        }
        let is_call =
            |it: &Instruction| matches!(it.flow_control(), FlowControl::Call | FlowControl::IndirectCall);
        let last_where = |end: usize, is_it: &dyn Fn(&Instruction) -> bool| {
            (0..end).rev().take(LOOK_BACK).find(|&index| is_it(&instructions[index].1))
        };
        let conditional =
            last_where(instructions.len(), &|it| it.flow_control() == FlowControl::ConditionalBranch);
        let comparison =
            conditional.and_then(|end| last_where(end, &|it| it.rflags_modified() != 0 || is_call(it)));
        let tests_result = |&index: &usize| {
            let test = &instructions[index].1;
            matches!(test.mnemonic(), Mnemonic::Test | Mnemonic::Cmp)
                && test.op0_register().full_register() == iced_x86::Register::RAX
        };
        let call = comparison.filter(tests_result).and_then(|end| {
            let writes_result =
                |it: &Instruction| it.op0_register().full_register() == iced_x86::Register::RAX;
            last_where(end, &|it| is_call(it) || writes_result(it)).filter(|&at| is_call(&instructions[at].1))
        });

        let mut branch = instructions.last().map_or_default(|last| last.1);
        if graph.block(barrier.untaken[0]).start == graph.block(barrier.node).end {
            branch.negate_condition_code();
        }
        let first = call.or(comparison).unwrap_or(instructions.len()).saturating_sub(CONTEXT);
        instructions.drain(..first);
        let [comparison, call] = [comparison, call].map(|index| Some(index? - first));
        Self { instructions, comparison, call, unmet: branch.condition_code() }
    }

    /// The printable name of what the instruction at `index` calls, if it has one.
    pub fn callee(&self, reach: &Reach, index: usize) -> Option<String> {
        let ((node, instruction), graph) = (self.instructions[index], &reach.graph);
        let (module, block) = (graph.module(node), graph.block(node));
        if instruction.ip() != module.code.address_of(block.last) {
            return None;
        }
        let own = || graph.direct(node).filter(|_| block.flow == Flow::Call);
        let own = || Some(reach.name(&reach.functions[reach.function_of(own()?)]));
        graph.import(node).map(crate::text::path).or_else(own)
    }

    /// What helps to read the instruction at `index`: the name of a callee or a variable's place, or a text.
    pub fn remark(&self, reach: &Reach, index: usize) -> Option<String> {
        let (node, instruction) = &self.instructions[index];
        let module = reach.graph.module(*node);
        let text = || Some(format!("\"{}\"", text_of(module, instruction)?));
        self.callee(reach, index).or_else(text).or_else(|| variable(module, instruction))
    }
}

fn variable(module: &Module, instruction: &Instruction) -> Option<String> {
    let address = instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address())?;
    let offset = module.code.offset_of(address)?;
    Some(module.symbols.variable_at(offset.into()).unwrap_or_else(|| format!("data_{address:x}")))
}

/// The block that runs have come from without a jump.
fn comes_before(reach: &Reach, node: Node) -> Option<Node> {
    let graph = &reach.graph;
    let before = node.checked_sub(1).filter(|before| graph.module(node).nodes.contains(before))?;
    let leads_here = match graph.block(before).flow {
        Flow::Conditional => graph.taken_from(before).any(|to| to == node),
        _ => graph.block(before).goes_on() && reach.executed[before],
    };
    let is_adjacent =
        graph.block(before).end == graph.block(node).start && !graph.block(node).starts_function;
    (leads_here && is_adjacent).then_some(before)
}
