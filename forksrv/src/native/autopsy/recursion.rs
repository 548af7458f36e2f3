//! Names a runaway recursion in a way that depends neither on where the stack ran out nor on the way in.

use std::collections::BTreeMap;

use hashbrown::{HashMap, HashSet};

use super::place::is_runtime;
use super::space::Module;
use super::stack::Frame;

/// A function that is on the stack so often is part of the recursion.
const REPEATS: usize = 3;
/// Bounds the search of the call graph.
const MAX_FUNCTIONS: usize = 2000;

/// The lowest function among those that recur on the stack and those that could recur together with them. So a
/// parser's nested arrays and its nested objects are one bug.
pub fn leader<'s, 'a>(frames: &[Frame<'s, 'a>]) -> Option<Frame<'s, 'a>> {
    let mut counts = BTreeMap::new();
    for frame in frames.iter().map(|frame| frame.at_entry()) {
        counts.entry((is_runtime(&frame), frame.module.path, frame.offset)).or_insert((frame, 0)).1 += 1;
    }
    let recurring: Vec<_> = counts.into_values().filter(|&(_, count)| count >= REPEATS).collect();
    let &(first, _) = recurring.first()?;
    let seen = recurring.iter().filter(|(frame, _)| std::ptr::eq(frame.module, first.module));
    let cycle = cycles_through(first.module, seen.map(|(frame, _)| frame.offset).collect());
    Some(Frame { offset: cycle.into_iter().min()?, ..first })
}

/// `functions`, and all that both are reached from them and reach them by direct calls.
fn cycles_through(module: &Module, functions: Vec<u32>) -> HashSet<u32> {
    let mut callers: HashMap<u32, Vec<u32>> = functions.iter().map(|&start| (start, Vec::new())).collect();
    let (mut queue, mut next) = (functions.clone(), 0);
    while let Some(&caller) = queue.get(next).filter(|_| next < MAX_FUNCTIONS) {
        next += 1;
        let branches =
            module.instructions_around(caller).filter(|it| it.is_call_near() || it.is_jmp_short_or_near());
        for callee in branches.map(|branch| branch.near_branch_target() as u32) {
            if module.function_at(callee) == Some(callee) {
                queue.extend((!callers.contains_key(&callee)).then_some(callee));
                callers.entry(callee).or_default().push(caller);
            }
        }
    }
    let (mut cycle, mut pending) = (HashSet::new(), functions);
    while let Some(function) = pending.pop() {
        if cycle.insert(function) {
            pending.extend(&callers[&function]);
        }
    }
    cycle
}
