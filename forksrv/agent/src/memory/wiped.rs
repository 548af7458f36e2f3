//! Memory that the target wants wiped in its children. A worker is no child of the target's, so it must keep it.

use core::ops::Range;

use arrayvec::ArrayVec;
use linux_raw_sys::general::__NR_madvise;

use super::regions::range_in;
use crate::files::each_line;
use crate::fuzzer::fail_over_limit;
use crate::machine::fixed::Global;

const MAX_WIPED: usize = 256;

/// Whether the target has ever asked for that. Finding the mappings is slow.
pub static IS_IN_USE: Global<bool> = Global::new(false);

#[derive(Default)]
pub struct WipedOnFork(ArrayVec<Range<u64>, MAX_WIPED>);

impl WipedOnFork {
    pub fn find() -> Self {
        let (mut found, mut mapping) = (Self::default(), 0..0);
        if *IS_IN_USE.get() {
            each_line(b"/proc/self/smaps\0", |line| match line.strip_prefix(b"VmFlags:") {
                Some(flags) if flags.windows(3).any(|flag| flag == b" wf") => {
                    if found.0.try_push(mapping.clone()).is_err() {
                        fail_over_limit(MAX_WIPED, "mappings that are wiped on fork")
                    }
                }
                _ => mapping = range_in(line).unwrap_or(mapping.clone()),
            });
        }
        found
    }

    pub fn advise(&self, advice: u32) {
        for range in &self.0 {
            let _ = syscall!(__NR_madvise, range.start, range.end - range.start, advice);
        }
    }
}
