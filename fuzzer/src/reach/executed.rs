//! From edges to blocks. Direct jumps and calls make no edge, and neither does a return from uncovered code.

use std::collections::{HashMap, HashSet};

use collafl_tables::Flow;

use super::graph::{Graph, Node};

/// How many blocks after a call are searched for a branch that tells whether it has returned.
const LOOK_AHEAD: usize = 32;

/// For each node, whether it has run.
pub fn infer(graph: &Graph) -> Vec<bool> {
    let executed = vec![false; graph.node_count()];
    let mut search = Search { graph, ways_in: ways_in(graph), executed, pending: Vec::new() };
    for (&from, edges) in &graph.taken {
        search.mark(from);
        edges.iter().for_each(|edge| search.mark(edge.to));
    }
    // Whether a callee returns can rest on the calls within it, so doubtful calls are tried until none yields.
    let mut doubtful = Vec::new();
    while !search.pending.is_empty() {
        let mut leaves_unseen = HashMap::new();
        while let Some(node) = search.pending.pop() {
            graph.direct(node).into_iter().chain(search.only_way_in(node)).for_each(|it| search.mark(it));
            if !search.settle_call(node, &mut leaves_unseen) {
                doubtful.push(node);
            }
        }
        leaves_unseen.clear();
        doubtful.retain(|&call| !search.settle_call(call, &mut leaves_unseen));
    }
    search.executed
}

/// The blocks that lead to one within its function.
#[derive(Clone, Copy)]
enum WaysIn {
    None,
    /// With no edge.
    Only(u32),
    Other,
}

fn ways_in(graph: &Graph) -> Vec<WaysIn> {
    let mut ways = vec![WaysIn::None; graph.node_count()];
    for node in 0..graph.node_count() {
        graph.choices(node).for_each(|to| ways[to] = WaysIn::Other);
        if let Some(to) = onward(graph, node) {
            ways[to] = if let WaysIn::None = ways[to] { WaysIn::Only(node as u32) } else { WaysIn::Other };
        }
    }
    for &from in graph.taken.keys().filter(|&&from| graph.block(from).flow != Flow::Stop) {
        graph.taken_from(from).for_each(|to| ways[to] = WaysIn::Other);
    }
    ways
}

/// The next block of the same invocation, where no branch chooses it.
fn onward(graph: &Graph, node: Node) -> Option<Node> {
    match graph.block(node).flow {
        Flow::Call | Flow::IndirectCall => graph.after_call(node),
        _ => graph.direct(node),
    }
}

struct Search<'a> {
    graph: &'a Graph<'a>,
    ways_in: Vec<WaysIn>,
    executed: Vec<bool>,
    pending: Vec<Node>,
}

impl Search<'_> {
    fn mark(&mut self, node: Node) {
        if !std::mem::replace(&mut self.executed[node], true) {
            self.pending.push(node);
        }
    }

    /// This finds what ran between the snapshot point and the first edge.
    fn only_way_in(&self, node: Node) -> Option<Node> {
        match self.ways_in[node] {
            WaysIn::Only(from) if !self.graph.block(node).starts_function => Some(from as Node),
            _ => None,
        }
    }

    /// Marks the block after a call that has returned from uncovered code. False if that is still open.
    fn settle_call(&mut self, call: Node, leaves_unseen: &mut HashMap<Node, bool>) -> bool {
        let graph = self.graph;
        let Some(next) = graph.after_call(call) else { return true };
        if self.executed[next] || self.leads_to_silent_branch(next) {
            return true;
        }
        let callees = Vec::from_iter(graph.direct(call).into_iter().chain(graph.taken_from(call)));
        let has_returned = callees.is_empty()
            || callees.iter().any(|&to| *leaves_unseen.entry(to).or_insert_with(|| self.leaves_unseen(to)));
        if has_returned {
            self.mark(next);
        }
        has_returned
    }

    /// Whether running `node` would have made an edge that no run has.
    fn leads_to_silent_branch(&self, node: Node) -> bool {
        let way = std::iter::successors(Some(node), |&node| self.graph.direct(node)).take(LOOK_AHEAD);
        way.last().is_some_and(|last| {
            self.graph.block(last).flow == Flow::Conditional && !self.graph.taken.contains_key(&last)
        })
    }

    /// Whether the function at `entry` has jumped out of covered code, as a stub or a tail call does.
    fn leaves_unseen(&self, entry: Node) -> bool {
        let graph = self.graph;
        let (mut pending, mut seen) = (vec![entry], HashSet::from([entry]));
        while let Some(node) = pending.pop() {
            let next = match graph.block(node).flow {
                _ if !self.executed[node] || graph.never_returns(node) => continue,
                Flow::IndirectJump if !graph.taken.contains_key(&node) => return true,
                Flow::IndirectJump | Flow::Conditional => Vec::from_iter(graph.taken_from(node)),
                _ => Vec::from_iter(onward(graph, node)),
            };
            pending.extend(next.into_iter().filter(|&next| seen.insert(next)));
        }
        false
    }
}
