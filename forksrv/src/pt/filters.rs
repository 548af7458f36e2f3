//! Fits the covered code into the few address filters that a CPU has.

use std::cmp::Reverse;
use std::ffi::CString;
use std::ops::Range;

/// At most `slots` sorted, disjoint ranges that hold all of `covered`, as little of the disjoint `unwanted` as
/// can be, and after that as few addresses as can be.
///
/// No ranges means no filtering: all user code is traced.
pub fn plan_filters(covered: &[Range<u64>], unwanted: &[Range<u64>], slots: usize) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = covered.iter().filter(|range| !range.is_empty()).collect();
    ranges.sort_by_key(|range| range.start);
    let Some(first) = ranges.first().filter(|_| slots > 0) else {
        return Vec::new();
    };

    let (mut gaps, mut end) = (Vec::new(), first.end);
    for range in &ranges {
        if range.start > end {
            gaps.push(end..range.start);
        }
        end = end.max(range.end);
    }
    // Each filter after the first pays for leaving out one gap.
    let unwanted_in = |gap: &Range<u64>| -> u64 {
        unwanted.iter().map(|range| range.end.min(gap.end).saturating_sub(range.start.max(gap.start))).sum()
    };
    gaps.sort_by_cached_key(|gap| Reverse((unwanted_in(gap), gap.end - gap.start)));
    gaps.truncate(slots - 1);
    gaps.sort_by_key(|gap| gap.start);

    let starts = [first.start].into_iter().chain(gaps.iter().map(|gap| gap.end));
    let ends = gaps.iter().map(|gap| gap.start).chain([end]);
    starts.zip(ends).map(|(start, end)| start..end).collect()
}

/// The argument of `PERF_EVENT_IOC_SET_FILTER`. Absolute ranges avoid the file form's traps: paths
/// with spaces, overlay file systems, and binding to a mapping that is not the executable one.
pub fn filter_text(ranges: &[Range<u64>]) -> CString {
    let filters: Vec<_> = ranges
        .iter()
        .map(|range| format!("filter {:#x}/{:#x}", range.start, range.end - range.start))
        .collect();
    CString::new(filters.join(",")).expect("numbers hold no NUL")
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    const SPACE: u64 = 10;

    fn as_bits(ranges: &[Range<u64>]) -> u32 {
        ranges.iter().cloned().flatten().fold(0, |bits, address| bits | 1 << address)
    }

    #[test]
    fn plan_is_as_tight_as_exhaustive_search_finds() {
        let mut rng = StdRng::seed_from_u64(2);
        for _ in 0..2000 {
            let covered: Vec<_> = (0..rng.random_range(0..7))
                .map(|_| {
                    let start = rng.random_range(0..SPACE);
                    start..SPACE.min(start + rng.random_range(0..4))
                })
                .collect();
            let (slots, wanted) = (rng.random_range(1..=4), as_bits(&covered));
            let runs_of_ones = |bits: u32| (bits & !(bits << 1)).count_ones() as usize;
            let unwanted: Vec<_> =
                (0..SPACE).filter(|_| rng.random_ratio(1, 4)).map(|at| at..at + 1).collect();
            let cost = |bits: u32| ((bits & as_bits(&unwanted)).count_ones(), bits.count_ones());
            let least = (0..1 << SPACE)
                .filter(|&bits| bits & wanted == wanted && runs_of_ones(bits) <= slots)
                .map(cost)
                .min();

            let plan = plan_filters(&covered, &unwanted, slots);
            assert!(plan.len() <= slots && plan.windows(2).all(|pair| pair[0].end < pair[1].start));
            assert_eq!(as_bits(&plan) & wanted, wanted, "{covered:?}");
            assert_eq!(Some(cost(as_bits(&plan))), least, "{covered:?}");
        }
    }

    #[test]
    fn cpu_without_filters_gets_none() {
        assert_eq!(plan_filters(&[1..2, 5..6], &[], 0), []);
    }

    #[test]
    fn text_gives_start_and_size() {
        let text = filter_text(&[0x40_1000..0x40_3000, 0x7f00_0000_0000..0x7f00_0000_0800]);
        assert_eq!(text.as_c_str(), c"filter 0x401000/0x2000,filter 0x7f0000000000/0x800");
    }
}
