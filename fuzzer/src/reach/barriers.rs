//! The branches that runs reach but never take in some direction, ranked by the code that lies behind them.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::Reach;
use super::graph::Node;

/// How many are explained.
const MAX_RANKED: usize = 200;

pub struct Barrier {
    /// The block that ends with the branch.
    pub node: Node,
    /// The first input that gets there.
    pub input: usize,
    /// Its destinations that have never run.
    pub untaken: Vec<Node>,
    /// Unreached instructions that no other barrier leads to.
    pub only: u64,
    /// Those that others lead to as well, but not in fewer blocks.
    pub shared: u64,
    /// The blocks of both kinds, nearest first.
    pub hidden: Vec<Node>,
}

pub struct Barriers {
    /// Those that hide the most, in that order.
    pub ranked: Vec<Barrier>,
    /// How many there are in all, and how many instructions they hide.
    pub count: usize,
    pub hidden: u64,
}

pub fn find(reach: &Reach) -> Barriers {
    let Reach { graph, executed, .. } = reach;
    let mut all = Vec::from_iter(graph.taken.iter().filter_map(|(&node, taken)| {
        let untaken = Vec::from_iter(graph.choices(node).filter(|&to| !executed[to]));
        let input = taken.iter().map(|taken| taken.input).min().filter(|_| !untaken.is_empty())?;
        Some(Barrier { node, input, untaken, only: 0, shared: 0, hidden: Vec::new() })
    }));
    all.sort_unstable_by_key(|barrier| barrier.node);

    let entrances = Vec::from_iter(all.iter().map(|barrier| &barrier.untaken[..]));
    let unreached = |node| graph.successors(node).filter(|&next| !executed[next]);
    for (node, Claim { owner, is_shared }) in share_out(graph.node_count(), &entrances, unreached) {
        let barrier = &mut all[owner as usize];
        let sum = if is_shared { &mut barrier.shared } else { &mut barrier.only };
        *sum += u64::from(graph.block(node).instructions);
        barrier.hidden.push(node);
    }
    let (count, hidden) = (all.len(), all.iter().map(|barrier| barrier.only + barrier.shared).sum());
    all.retain(|barrier| !barrier.hidden.is_empty());
    all.sort_by_key(|barrier| Reverse(barrier.only + barrier.shared));
    all.truncate(MAX_RANKED);
    Barriers { ranked: all, count, hidden }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Claim {
    owner: u32,
    is_shared: bool,
}

/// Gives each node that some entrance leads to to the nearest, in the order of distance. Every node is visited
/// at most twice: when it is claimed, and when it turns out to be shared.
fn share_out<I: Iterator<Item = Node>>(
    nodes: usize,
    entrances: &[&[Node]],
    successors: impl Fn(Node) -> I,
) -> Vec<(Node, Claim)> {
    let (mut claims, mut order) = (vec![None::<Claim>; nodes], Vec::new());
    let mut contested = Vec::new();
    let owned = entrances.iter().zip(0..).flat_map(|(nodes, owner)| nodes.iter().map(move |&to| (to, owner)));
    let mut queue = VecDeque::from_iter(owned);
    while let Some((node, owner)) = queue.pop_front() {
        match claims[node] {
            Some(claim) => contested.extend((claim.owner != owner).then_some(node)),
            None => {
                claims[node] = Some(Claim { owner, is_shared: false });
                order.push(node);
                queue.extend(successors(node).map(|next| (next, owner)));
            }
        }
    }
    while let Some(node) = contested.pop() {
        if let Some(claim) = claims[node].as_mut().filter(|claim| !claim.is_shared) {
            claim.is_shared = true;
            contested.extend(successors(node));
        }
    }
    order.into_iter().filter_map(|node| Some((node, claims[node]?))).collect()
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// The distance of each node from `entrance`, by relaxing every link until nothing changes.
    fn distances(links: &[Vec<Node>], entrance: &[Node]) -> Vec<Option<usize>> {
        let mut distances =
            Vec::from_iter((0..links.len()).map(|node| entrance.contains(&node).then_some(0)));
        for from in (0..links.len()).cycle().take(links.len().pow(2)) {
            let Some(distance) = distances[from] else { continue };
            for &to in &links[from] {
                distances[to] = Some(distances[to].unwrap_or(usize::MAX).min(distance + 1));
            }
        }
        distances
    }

    #[test]
    fn code_goes_to_the_nearest_entrance_and_is_shared_if_another_leads_there() {
        const NODES: usize = 30;
        let mut random = StdRng::seed_from_u64(1);
        let mut some_nodes = || {
            let count = random.random_range(0..3);
            Vec::from_iter((0..count).map(|_| random.random_range(0..NODES)))
        };
        for _ in 0..300 {
            let links = Vec::from_iter((0..NODES).map(|_| some_nodes()));
            let entrances = [(); 4].map(|()| some_nodes());
            let mut found = [None; NODES];
            let slices = entrances.each_ref().map(Vec::as_slice);
            for (node, claim) in share_out(NODES, &slices, |node| links[node].iter().copied()) {
                assert_eq!(found[node].replace(claim), None);
            }
            let distances = entrances.each_ref().map(|entrance| distances(&links, entrance));
            for (node, found) in found.into_iter().enumerate() {
                let ways =
                    Vec::from_iter(distances.iter().zip(0..).filter_map(|(all, it)| Some((all[node]?, it))));
                let nearest = ways.iter().min().map(|&(_, owner)| Claim { owner, is_shared: ways.len() > 1 });
                assert_eq!(found, nearest, "node {node} of {links:?} from {entrances:?}");
            }
        }
    }
}
