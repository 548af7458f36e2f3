//! Chooses few files that together have every feature of a corpus.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// One file of the corpus.
pub struct Member {
    pub len: usize,
    /// Small numbers, each at most once.
    pub features: Box<[u32]>,
}

/// The indices of the members to keep, in rising order. None of them can be left out.
///
/// The least cover is too hard to find, so this is the better of two guesses. The second is `afl-cmin`'s.
pub fn choose(members: &[Member]) -> Vec<usize> {
    let all: Vec<usize> = (0..members.len()).collect();
    let holders = count_holders(members, &all);
    let guesses = [most_gain_first(members, &holders), rarest_first(members, &holders)];
    let weight =
        |kept: &Vec<usize>| (kept.len(), kept.iter().map(|&index| members[index].len).sum::<usize>());
    guesses.map(|kept| without_redundant(members, kept)).into_iter().min_by_key(weight).unwrap_or_default()
}

/// For each feature, how many of the `chosen` have it.
fn count_holders(members: &[Member], chosen: &[usize]) -> Vec<u32> {
    let mut holders = Vec::new();
    for &feature in chosen.iter().flat_map(|&index| &members[index].features) {
        *crate::coverage::cell(&mut holders, feature, 0) += 1;
    }
    holders
}

/// Takes the only holders of any feature, then again and again the member that adds most.
fn most_gain_first(members: &[Member], holders: &[u32]) -> Vec<usize> {
    let mut missing = vec![true; holders.len()];
    // A gain only ever falls, so one that is up to date and still at the top is the greatest.
    let mut queue: BinaryHeap<_> = (members.iter().enumerate())
        .map(|(index, member)| {
            let is_needed = member.features.iter().any(|&feature| holders[feature as usize] == 1);
            (is_needed, member.features.len(), Reverse((member.len, index)))
        })
        .collect();
    let mut kept = Vec::new();
    while let Some((is_needed, promised, Reverse((len, index)))) = queue.pop() {
        let features = &members[index].features;
        let gain = features.iter().filter(|&&feature| missing[feature as usize]).count();
        if is_needed || gain == promised && gain > 0 {
            features.iter().for_each(|&feature| missing[feature as usize] = false);
            kept.push(index);
        } else if gain > 0 {
            queue.push((false, gain, Reverse((len, index))));
        }
    }
    kept
}

/// For each feature that is still missing, from the rarest on, takes the smallest member that has it.
fn rarest_first(members: &[Member], holders: &[u32]) -> Vec<usize> {
    let mut by_size: Vec<usize> = (0..members.len()).collect();
    by_size.sort_by_key(|&index| members[index].len);
    let mut smallest = vec![None; holders.len()];
    for &index in by_size.iter().rev() {
        members[index].features.iter().for_each(|&feature| smallest[feature as usize] = Some(index));
    }
    let mut features: Vec<usize> = (0..holders.len()).filter(|&feature| holders[feature] > 0).collect();
    features.sort_by_key(|&feature| holders[feature]);
    let mut kept = Vec::new();
    for feature in features {
        if let Some(index) = smallest[feature] {
            members[index].features.iter().for_each(|&feature| smallest[feature as usize] = None);
            kept.push(index);
        }
    }
    kept
}

/// Drops the members that later choices have made needless, the largest first.
fn without_redundant(members: &[Member], mut kept: Vec<usize>) -> Vec<usize> {
    let mut holders = count_holders(members, &kept);
    kept.sort_by_key(|&index| Reverse(members[index].len));
    kept.retain(|&index| {
        let features = &members[index].features;
        let is_needed = features.iter().any(|&feature| holders[feature as usize] == 1);
        if !is_needed {
            features.iter().for_each(|&feature| holders[feature as usize] -= 1);
        }
        is_needed
    });
    kept.sort_unstable();
    kept
}
