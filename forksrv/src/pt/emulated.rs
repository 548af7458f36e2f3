//! The writing end of a ring, played as the CPU and the kernel play it.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use nix::sys::memfd::{MFdFlags, memfd_create};
use perf_event_open_sys::bindings::{PERF_AUX_FLAG_TRUNCATED, PERF_RECORD_AUX};

use super::mapping::{AUX_HEAD, AUX_TAIL, DATA_HEAD, DATA_TAIL, Mapping};
use super::ring::{AUX_RECORD_LEN, Layout, REGION_SIZE, Ring};

/// Stands in for PT hardware and its driver in an emulated [`Capture`](super::Capture).
pub struct Producer {
    layout: Layout,
    memory: Mapping,
    /// Where the next byte goes. The reader learns of it only when it is published.
    head: u64,
    enabled: bool,
}

impl Producer {
    /// Both ends of a new ring. A memory file takes the event's place, so the reader maps it the same way.
    pub(super) fn with_ring(layout: Layout) -> io::Result<(Self, Ring)> {
        let file = File::from(memfd_create(c"ptfuzz-emulated-pt", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(layout.total() as u64)?;
        let memory = Mapping::of(&file, 0, layout.total())?;
        Ok((Self { layout, memory, head: 0, enabled: false }, Ring::map(&file, layout)?))
    }

    /// Appends packets. When the ring fills, the trace is cut, even inside a packet, and the rest
    /// of the run is dropped, as is anything written between runs.
    pub fn write(&mut self, mut bytes: &[u8]) {
        let region = REGION_SIZE.min(self.layout.aux_size / 4) as u64;
        let free_end = self.memory.word(AUX_TAIL).load(Acquire) + self.layout.aux_size as u64;
        while self.enabled && !bytes.is_empty() {
            let region_end = (self.head + 1).next_multiple_of(region);
            let (now, later) = bytes.split_at(bytes.len().min((region_end - self.head) as usize));
            // SAFETY: the reader borrows only [tail, head), and this region ends by `free_end`.
            unsafe { self.memory.write(self.layout.aux_offset() + self.layout.aux_at(self.head), now) };
            self.head += now.len() as u64;
            bytes = later;
            if self.head == region_end {
                self.enabled = region_end + region <= free_end;
                self.publish(if self.enabled { 0 } else { PERF_AUX_FLAG_TRUNCATED });
            }
        }
    }

    /// Publishes what was written, as the kernel does whenever the target leaves the CPU.
    pub fn switch_out(&mut self) {
        self.publish(0);
    }

    /// The ring must have been cleared.
    pub(super) fn enable(&mut self) {
        self.enabled = true;
    }

    pub(super) fn disable(&mut self) {
        self.switch_out();
        self.enabled = false;
    }

    fn publish(&mut self, flags: u32) {
        let start = self.memory.word(AUX_HEAD).load(Relaxed);
        if start == self.head {
            return;
        }
        let at = self.memory.word(DATA_HEAD).load(Relaxed);
        let used = at - self.memory.word(DATA_TAIL).load(Acquire);
        // A record that does not fit is dropped, and the packets are published all the same.
        if used + AUX_RECORD_LEN < self.layout.data_size() as u64 {
            let header = AUX_RECORD_LEN << 48 | u64::from(PERF_RECORD_AUX);
            for (at, word) in (at..).step_by(8).zip([header, start, self.head - start, flags.into()]) {
                self.memory.word(self.layout.data_at(at)).store(word, Relaxed);
            }
            self.memory.word(DATA_HEAD).store(at + AUX_RECORD_LEN, Release);
        }
        self.memory.word(AUX_HEAD).store(self.head, Release);
    }
}
