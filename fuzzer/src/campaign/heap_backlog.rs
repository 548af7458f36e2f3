//! The entries that wait for a run under the guarded allocator.
//!
//! A queue can grow faster than the checks go, mostly by entries that only run known code more or less often. Those
//! wait behind the ones that reach new code. The file's name tells which is which, and so does in every session.

use std::collections::VecDeque;

use crate::corpus::Entry;
use crate::output::{HeapProgress, has_only_new_counts};

/// Entry indices, for one guarded end.
#[derive(Default)]
pub(super) struct Backlog {
    new_code: VecDeque<usize>,
    new_counts: VecDeque<usize>,
}

impl Backlog {
    pub fn add(&mut self, index: usize, entry: &Entry) {
        let line = if has_only_new_counts(&entry.path) { &mut self.new_counts } else { &mut self.new_code };
        line.push_back(index);
    }

    pub fn len(&self) -> usize {
        self.new_code.len() + self.new_counts.len()
    }

    /// The next entry, which stays if it is not `wanted`.
    pub fn take_if(&mut self, wanted: impl Fn(usize) -> bool) -> Option<usize> {
        let line = if self.new_code.is_empty() { &mut self.new_counts } else { &mut self.new_code };
        line.pop_front_if(|index| wanted(*index))
    }

    /// Goes by id, since several workers reload a queue in no fixed order.
    pub fn progress(&self, entries: &[Entry]) -> HeapProgress {
        let end = entries.iter().map(|entry| entry.id + 1).max().unwrap_or(0);
        let first = |line: &VecDeque<usize>| line.iter().map(|&index| entries[index].id).min().unwrap_or(end);
        let new_code = first(&self.new_code);
        HeapProgress { all: new_code.min(first(&self.new_counts)), new_code }
    }

    /// Drops what earlier sessions have checked.
    pub fn resume(&mut self, entries: &[Entry], HeapProgress { all, new_code }: HeapProgress) {
        self.new_code.retain(|&index| entries[index].id >= new_code.max(all));
        self.new_counts.retain(|&index| entries[index].id >= all);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes up to `checks` entries of a queue that is loaded in this order, and gives their ids.
    fn session(order: [u32; 6], progress: &mut HeapProgress, checks: usize) -> Vec<u32> {
        let stories = [
            "orig:a",
            "src:0,op:havoc",
            "src:0,op:havoc,+cov",
            "sync:b,src:9",
            "sync:b,src:7,+cov.png",
            "orig:c",
        ];
        let entry =
            |id| Entry { id, path: format!("id:{id},{}", stories[id as usize]).into(), ..Entry::default() };
        let (entries, mut backlog) = (order.map(entry), Backlog::default());
        entries.iter().enumerate().for_each(|(index, entry)| backlog.add(index, entry));
        backlog.resume(&entries, *progress);
        assert_eq!(backlog.take_if(|_| false), None);
        let taken = std::iter::from_fn(|| backlog.take_if(|_| true)).take(checks);
        let ids = taken.map(|index| entries[index].id).collect();
        *progress = backlog.progress(&entries);
        ids
    }

    #[test]
    fn new_code_goes_first_and_sessions_check_each_entry_once() {
        for checks in 1..=6 {
            let mut progress = HeapProgress::default();
            let ids: Vec<_> =
                (0..7).flat_map(|_| session([0, 1, 2, 3, 4, 5], &mut progress, checks)).collect();
            assert_eq!(ids, [0, 2, 4, 5, 1, 3]);
        }
    }

    #[test]
    fn no_entry_is_passed_over_in_a_queue_that_was_loaded_out_of_order() {
        let mut progress = HeapProgress::default();
        assert_eq!(session([0, 4, 3, 2, 1, 5], &mut progress, 2), [0, 4]);
        assert_eq!(session([0, 1, 2, 3, 4, 5], &mut progress, 6), [2, 4, 5, 1, 3]);
    }

    #[test]
    fn the_mark_for_all_entries_is_enough() {
        assert_eq!(session([0, 1, 2, 3, 4, 5], &mut HeapProgress { all: 3, new_code: 0 }, 6), [4, 5, 3]);
    }
}
