//! The edge counts of one trace.

use crate::EdgeId;

/// A counter for each edge, and a list of those in use so that the rest cost nothing.
#[derive(Default)]
pub struct Hits {
    counts: Vec<u64>,
    touched: Vec<EdgeId>,
}

impl Hits {
    pub fn make_room(&mut self, edges: usize) {
        if self.counts.len() < edges {
            self.counts.resize(edges, 0);
        }
    }

    #[inline]
    pub fn add(&mut self, edges: &[EdgeId], times: u64) {
        for &edge in edges {
            let count = &mut self.counts[edge as usize];
            if *count == 0 {
                self.touched.push(edge);
            }
            *count += times;
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (EdgeId, u64)> {
        self.touched.iter().map(|&edge| (edge, self.counts[edge as usize]))
    }

    pub fn clear(&mut self) {
        for edge in self.touched.drain(..) {
            self.counts[edge as usize] = 0;
        }
    }
}
