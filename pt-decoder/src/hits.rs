//! The edge counts of one trace.

use crate::EdgeId;

/// A counter for each edge, and a list of those in use so that the rest cost nothing.
#[derive(Default)]
pub struct Hits {
    counts: Vec<u64>,
    /// The first `touched_len` are the edges whose count is not 0. One more always fits.
    touched: Vec<EdgeId>,
    touched_len: usize,
}

impl Hits {
    #[inline]
    pub fn make_room(&mut self, edges: usize) {
        if self.counts.len() < edges {
            self.counts.resize(edges, 0);
            self.touched.resize(edges + 1, 0);
        }
    }

    /// Counts each list of edges the given number of times, which is not 0.
    #[inline]
    pub fn add_all<'a>(&mut self, lists: impl IntoIterator<Item = (&'a [EdgeId], u32)>) {
        let (counts, touched, mut touched_len) =
            (&mut self.counts[..], &mut self.touched[..], self.touched_len);
        for (edges, times) in lists {
            for &edge in edges {
                let count = &mut counts[edge as usize];
                // Written always and kept only on the first hit: a branch here would be unpredictable.
                touched[touched_len] = edge;
                touched_len += usize::from(*count == 0);
                *count += u64::from(times);
            }
        }
        self.touched_len = touched_len;
    }

    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (EdgeId, u64)> {
        self.touched[..self.touched_len].iter().map(|&edge| (edge, self.counts[edge as usize]))
    }

    pub fn clear(&mut self) {
        for &edge in &self.touched[..std::mem::take(&mut self.touched_len)] {
            self.counts[edge as usize] = 0;
        }
    }
}
