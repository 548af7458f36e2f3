//! Copies of code, for decoding a trace when the process that ran it has gone.

use std::ops::Range;

use pt_decoder::Code;
use ptfuzz_abi::layout::{IMAGE, PAGE};
use ptfuzz_abi::memory::Memory;

use super::{Bytes, TargetCode};
use crate::ProcessMemory;
use crate::coverage::maps::executable_mappings;

/// The pages that one process may leave behind. A compiler's arena can be far larger than its code.
const MOST_KEPT_PAGES: usize = (64 << 20) / PAGE;

fn is_traced(filter: &[Range<u64>], page: u64) -> bool {
    filter.is_empty() || filter.iter().any(|range| range.contains(&page))
}

impl TargetCode {
    /// Copies the asking process's volatile code within `filter`, and names each page that has changed.
    pub fn keep_volatile(&mut self, filter: &[Range<u64>], mut on_change: impl FnMut(Range<u64>)) {
        let Some((pid, _)) = self.asking else { return };
        // The agent's data is executable but never executed, and translations are never decoded.
        let agent = IMAGE.address()..IMAGE.address() + IMAGE.len as u64;
        let (mut bytes, mut room) = ([0; PAGE], MOST_KEPT_PAGES);
        let code_cache = self.code_cache;
        let is_own = |start| agent.contains(&start) || start == code_cache;
        for mapping in executable_mappings(pid).into_iter().filter(|it| !is_own(it.range.start)) {
            for page in mapping.range.step_by(PAGE).take(MOST_KEPT_PAGES) {
                let is_wanted = room > 0
                    && is_traced(filter, page)
                    && self.find(page).is_some_and(|at| matches!(self.regions[at].bytes, Bytes::Volatile));
                if !is_wanted || ProcessMemory(pid).read(page, &mut bytes).is_err() {
                    continue;
                }
                room -= 1;
                if self.kept.get(&page).is_none_or(|kept| **kept != bytes) {
                    // Code that moves from run to run must not pile up.
                    if self.kept.len() >= 2 * MOST_KEPT_PAGES {
                        self.kept.clear();
                        on_change(0..u64::MAX);
                    }
                    self.kept.insert(page, Box::new(bytes));
                    on_change(page..page + PAGE as u64);
                }
            }
        }
    }

    /// All readable code within `filter`, by address.
    pub fn segments(&mut self, filter: &[Range<u64>]) -> Vec<(u64, Vec<u8>)> {
        let ranges: Vec<_> = self.regions.iter().map(|region| region.range.clone()).collect();
        let mut segments = Vec::new();
        for range in ranges.into_iter().filter(|range| is_traced(filter, range.start)) {
            let (mut bytes, mut page) = (Vec::new(), [0; PAGE]);
            for address in range.clone().step_by(PAGE) {
                if self.read(address, &mut page) < PAGE {
                    break;
                }
                bytes.extend(page);
            }
            segments.extend((!bytes.is_empty()).then_some((range.start, bytes)));
        }
        segments
    }
}
