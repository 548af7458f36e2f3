//! The reader of a perf event's two rings: packets in the AUX ring, and in the data ring the
//! records that say whether any are missing.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use perf_event_open_sys::bindings::{PERF_AUX_FLAG_PARTIAL, PERF_AUX_FLAG_TRUNCATED, PERF_RECORD_AUX};

use super::mapping::{AUX_HEAD, AUX_OFFSET, AUX_SIZE, AUX_TAIL, DATA_HEAD, DATA_TAIL, Mapping, PAGE};
use super::{Loss, Trace};

/// The ring that a capture starts with. It fits the usual 8 MiB limit on locked memory.
pub const DEFAULT_RING_SIZE: usize = 4 << 20;
/// The smallest hardware ring. It fits the 516 KiB that the kernel grants for each CPU.
pub const MIN_RING_SIZE: usize = 256 << 10;
/// Growth ends here, because a hardware ring is memory that can never be swapped out.
pub const MAX_RING_SIZE: usize = 256 << 20;
/// The CPU can stop only at the end of a region of this size, so a run can count on the ring less
/// one region. The kernel's default would be half the ring.
pub const REGION_SIZE: usize = MIN_RING_SIZE / 4;

/// A header, then offset, size and flags.
pub const AUX_RECORD_LEN: u64 = 32;
/// A data ring with less room than this may have turned a record away.
const RECORD_HEADROOM: u64 = 2 * AUX_RECORD_LEN;

/// Where things lie in the file behind a ring: a control page, the data ring, the AUX ring.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// A power of two, a page or more.
    pub aux_size: usize,
}

impl Layout {
    /// A record is written at each context switch and region end, so longer runs need more.
    pub fn data_size(self) -> usize {
        (self.aux_size / 16).max(PAGE)
    }

    pub fn aux_offset(self) -> usize {
        PAGE + self.data_size()
    }

    pub fn total(self) -> usize {
        self.aux_offset() + self.aux_size
    }

    /// The file offset of a position in the data ring. Positions only ever grow.
    pub fn data_at(self, position: u64) -> usize {
        PAGE + (position as usize & (self.data_size() - 1))
    }

    /// The offset in the AUX ring of a position.
    pub fn aux_at(self, position: u64) -> usize {
        position as usize & (self.aux_size - 1)
    }
}

pub struct Ring {
    layout: Layout,
    aux: Mapping,
    /// The control page and the data ring.
    base: Mapping,
    /// Holds a trace that wrapped. Reserved once; pages never written cost nothing.
    joined: Vec<u8>,
}

impl Ring {
    pub fn map(event: &File, layout: Layout) -> io::Result<Self> {
        let base = Mapping::of(event, 0, layout.aux_offset())?;
        base.word(AUX_OFFSET).store(layout.aux_offset() as u64, Relaxed);
        base.word(AUX_SIZE).store(layout.aux_size as u64, Relaxed);
        Self::new(layout, base, Mapping::of(event, layout.aux_offset(), layout.aux_size)?)
    }

    /// For a software event, which has a data ring alone. Its traces are all empty.
    pub fn map_without_aux(event: &File, layout: Layout) -> io::Result<Self> {
        Self::new(layout, Mapping::of(event, 0, layout.aux_offset())?, Mapping::anonymous(layout.aux_size)?)
    }

    fn new(layout: Layout, base: Mapping, aux: Mapping) -> io::Result<Self> {
        let mut joined = Vec::new();
        joined.try_reserve_exact(layout.aux_size).map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))?;
        Ok(Self { layout, aux, base, joined })
    }

    pub fn size(&self) -> usize {
        self.layout.aux_size
    }

    /// Gives everything published so far back to the writer.
    pub fn clear(&mut self) {
        for (head, tail) in [(DATA_HEAD, DATA_TAIL), (AUX_HEAD, AUX_TAIL)] {
            self.base.word(tail).store(self.base.word(head).load(Acquire), Release);
        }
    }

    /// Everything published since [`clear`](Self::clear).
    pub fn read(&mut self) -> Trace<'_> {
        let (tail, len) = self.unread(AUX_HEAD, AUX_TAIL);
        if len > self.size() as u64 {
            return Trace { bytes: &[], loss: Some(Loss::Truncated) };
        }
        let loss = self.loss(len);
        let (start, len) = (self.layout.aux_at(tail), len as usize);
        let before_end = len.min(self.size() - start);
        // SAFETY: the writer keeps out of [tail, head), and moving the tail takes `&mut self`.
        let (first, second) =
            unsafe { (self.aux.bytes(start, before_end), self.aux.bytes(0, len - before_end)) };
        if second.is_empty() {
            return Trace { bytes: first, loss };
        }
        self.joined.clear();
        self.joined.extend_from_slice(first);
        self.joined.extend_from_slice(second);
        Trace { bytes: &self.joined, loss }
    }

    /// Where the unread part of a ring starts, and its length, which can be the ring's whole size.
    pub fn unread(&self, head: usize, tail: usize) -> (u64, u64) {
        let tail = self.base.word(tail).load(Relaxed);
        (tail, self.base.word(head).load(Acquire).wrapping_sub(tail))
    }

    fn loss(&self, len: u64) -> Option<Loss> {
        let Some((recorded, flags)) = self.sum_records() else {
            return Some(Loss::RecordsLost);
        };
        // An event that finds the ring full when it is scheduled in stops without any record.
        if flags & u64::from(PERF_AUX_FLAG_TRUNCATED) != 0 || len + 1 >= self.size() as u64 {
            Some(Loss::Truncated)
        } else if flags & u64::from(PERF_AUX_FLAG_PARTIAL) != 0 {
            Some(Loss::Virtualization)
        } else if recorded != len {
            Some(Loss::RecordsLost)
        } else {
            (len == 0).then_some(Loss::Empty)
        }
    }

    /// The total size and the flags of the unread AUX records, unless some may be missing.
    ///
    /// `PERF_RECORD_LOST` is no use for that: the kernel writes it once there is room again, which
    /// is during the next run. A full data ring tells at once.
    fn sum_records(&self) -> Option<(u64, u64)> {
        let (tail, len) = self.unread(DATA_HEAD, DATA_TAIL);
        if len > self.layout.data_size() as u64 - RECORD_HEADROOM {
            return None;
        }
        // Records are whole words, so no word straddles the ring's end.
        let word = |at: u64| self.base.word(self.layout.data_at(tail.wrapping_add(at)) & !7).load(Relaxed);
        let (mut at, mut total, mut flags) = (0, 0u64, 0);
        while at < len {
            let header = word(at);
            let (kind, record_len) = (header as u32, header >> 48);
            if record_len == 0 || record_len > len - at {
                return None;
            }
            if kind == PERF_RECORD_AUX {
                total = total.checked_add(word(at + 16))?;
                flags |= word(at + 24);
            }
            at += record_len;
        }
        Some((total, flags))
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    const LAYOUT: Layout = Layout { aux_size: PAGE };

    /// A ring that holds `aux_len` bytes and these words of records, which wrap after the first.
    fn ring_with(aux_len: u64, words: &[u64]) -> Ring {
        let map = |len| Mapping::anonymous(len).unwrap();
        let ring = Ring::new(LAYOUT, map(LAYOUT.aux_offset()), map(PAGE)).unwrap();
        let tail = 3 * LAYOUT.data_size() as u64 - 8;
        for (at, &word) in (tail..).step_by(8).zip(words) {
            ring.base.word(LAYOUT.data_at(at)).store(word, Relaxed);
        }
        ring.base.word(DATA_TAIL).store(tail, Relaxed);
        ring.base.word(DATA_HEAD).store(tail + 8 * words.len() as u64, Relaxed);
        ring.base.word(AUX_HEAD).store(aux_len, Relaxed);
        ring
    }

    /// Spelled out from `linux/perf_event.h`, so that it shares nothing with the emulated writer.
    fn aux(size: u64, flags: u64) -> [u64; 4] {
        [0x0020_0000_0000_000b, 0, size, flags]
    }

    #[test]
    fn each_kind_of_loss_is_told_apart() {
        let itrace_start = [0x0010_0000_0000_000c, 77];
        let lost_in_earlier_run = [0x0018_0000_0000_0002, 1, 5];
        let cases = [
            (30, [&itrace_start[..], &aux(10, 0), &aux(20, 0)].concat(), None),
            (30, [&lost_in_earlier_run[..], &aux(30, 0)].concat(), None),
            (30, [aux(30, 0), aux(0, 1)].concat(), Some(Loss::Truncated)),
            (30, [aux(10, 4), aux(20, 0)].concat(), Some(Loss::Virtualization)),
            (30, aux(10, 0).to_vec(), Some(Loss::RecordsLost)),
            (127, aux(1, 0).repeat(127), Some(Loss::RecordsLost)),
            (30, vec![0], Some(Loss::RecordsLost)),
            (0, vec![], Some(Loss::Empty)),
            (4096, aux(4096, 0).to_vec(), Some(Loss::Truncated)),
        ];
        for (len, words, loss) in cases {
            let mut ring = ring_with(len, &words);
            let trace = ring.read();
            assert_eq!((trace.bytes.len() as u64, trace.loss), (len, loss), "{words:x?}");
        }
    }

    #[test]
    fn only_a_wrapped_trace_is_copied() {
        let mut ring = ring_with(100, &aux(100, 0));
        let start = ring.aux.word(0).as_ptr().addr();
        assert_eq!(ring.read().bytes.as_ptr().addr(), start);

        let buffer = ring.joined.as_ptr();
        ring.base.word(AUX_TAIL).store(4090, Relaxed);
        ring.base.word(AUX_HEAD).store(4190, Relaxed);
        assert_eq!(ring.read().bytes.as_ptr(), buffer);
    }

    #[test]
    fn garbage_is_never_a_complete_trace() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..2000 {
            let words: Vec<u64> = (0..rng.random_range(0..600))
                .map(|_| if rng.random() { rng.random() } else { rng.random_range(0..40u64) << 48 | 11 })
                .collect();
            let len = rng.random::<u64>() >> rng.random_range(0..54) | 0x100;
            assert_ne!(ring_with(len, &words).read().loss, None);
        }
    }
}
