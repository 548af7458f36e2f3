//! Which destinations an indirect branch or a return compares with in line, before it turns to a table.

use super::{Edge, EdgeId, Graph};

/// The most guesses for one branch, and the least share of its hits that each must get.
const MAX_GUESSES: usize = 5;
const LEAST_SHARE: f32 = 0.03;
/// The share that they must get together. A miss costs a misprediction on top of the table's.
const LEAST_JOINT_SHARE: f32 = 0.75;
/// A return that is not guessed is mispredicted if its call has bypassed the predictor, so that must be rare.
const LEAST_SHARE_OF_A_CALL: f32 = 0.95;

fn weight(edges: &[Edge], ids: impl IntoIterator<Item = EdgeId>) -> f32 {
    ids.into_iter().map(|id| edges[id].weight).sum()
}

impl Graph {
    /// Makes the choice by the present weights. It stands until the next.
    pub(super) fn choose_guesses(&mut self) {
        let edges = &mut self.edges;
        for ids in self.by_indirect_branch.values_mut() {
            ids.sort_by(|&a, &b| edges[b].weight.total_cmp(&edges[a].weight));
            let all = weight(edges, ids.iter().copied());
            let heavy = ids.iter().take(MAX_GUESSES).take_while(|&&id| edges[id].weight >= LEAST_SHARE * all);
            let pays = weight(edges, heavy.clone().copied()) >= LEAST_JOINT_SHARE * all;
            let guessed = if pays { heavy.count() } else { 0 };
            ids.iter().enumerate().for_each(|(rank, &id)| edges[id].is_guessed = rank < guessed);
        }
        for ids in self.by_return_address.values() {
            let guessed = weight(edges, ids.iter().copied().filter(|&id| edges[id].is_guessed));
            if guessed <= LEAST_SHARE_OF_A_CALL * weight(edges, ids.iter().copied()) {
                ids.iter().for_each(|&id| edges[id].is_guessed = false);
            }
        }
    }

    fn destinations(&self, from: u64) -> impl Iterator<Item = EdgeId> {
        self.by_indirect_branch.get(&from).into_iter().flatten().copied()
    }

    /// The `rank`th edge that the branch at `from` guesses.
    pub fn guess(&self, from: u64, rank: usize) -> Option<EdgeId> {
        self.destinations(from).filter(|&id| self.edges[id].is_guessed).nth(rank)
    }

    /// The known edges that it does not guess.
    pub fn unguessed(&self, from: u64) -> Vec<EdgeId> {
        self.destinations(from).filter(|&id| !self.edges[id].is_guessed).collect()
    }

    /// How often it goes on past its guess `edge`.
    pub fn weight_after(&self, from: u64, edge: EdgeId) -> f32 {
        // Adding zero turns the -0.0 of an empty sum into a number whose bits sort first.
        weight(&self.edges, self.destinations(from).skip_while(|&id| id != edge).skip(1)) + 0.0
    }

    /// Whether the returns to `address` guess it, so that the call before it must bypass the return predictor.
    pub fn is_guessed_return_address(&self, address: u64) -> bool {
        self.by_return_address.get(&address).into_iter().flatten().any(|&id| self.edges[id].is_guessed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::{Probe, ProbeKind};

    /// From returns, each by its address, its destination and its weight.
    fn graph(returns: impl IntoIterator<Item = (u64, u64, f32)>) -> Graph {
        let mut graph = Graph::default();
        for (from, to, weight) in returns {
            let what = Probe { from, to, kind: ProbeKind::Return, from_covered: true, to_covered: true };
            graph.add(Edge { weight, ..Edge::new(what) });
        }
        graph.choose_guesses();
        graph
    }

    fn guesses(graph: &Graph, from: u64) -> Vec<u64> {
        (0..).map_while(|rank| graph.guess(from, rank)).map(|id| graph.edges[id].what.to).collect()
    }

    #[test]
    fn a_return_guesses_its_few_busy_callers_heaviest_first() {
        let graph = graph([(1, 10, 30.0), (1, 11, 0.5), (1, 12, 60.0)]);
        assert_eq!(guesses(&graph, 1), [12, 10]);
        assert_eq!([10, 11, 12].map(|to| graph.is_guessed_return_address(to)), [true, false, true]);
        assert_eq!(graph.weight_after(1, graph.guess(1, 0).unwrap()), 30.5);
    }

    #[test]
    fn a_call_keeps_the_predictor_if_any_busy_return_needs_it() {
        let of_a_popular_function = (10..30).map(|to| (1, to, 5.0));
        let graph = graph(of_a_popular_function.chain([(2, 10, 5.0)]));
        assert!(guesses(&graph, 1).is_empty() && guesses(&graph, 2).is_empty());
        assert!(!graph.is_guessed_return_address(10));
    }
}
