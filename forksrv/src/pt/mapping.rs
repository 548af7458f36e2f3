//! Memory shared with the other end of a ring, and the places of its control words.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::perf_event_mmap_page as ControlPage;

pub const PAGE: usize = 4096;

pub const DATA_HEAD: usize = offset_of!(ControlPage, data_head);
pub const DATA_TAIL: usize = offset_of!(ControlPage, data_tail);
pub const AUX_HEAD: usize = offset_of!(ControlPage, aux_head);
pub const AUX_TAIL: usize = offset_of!(ControlPage, aux_tail);
pub const AUX_OFFSET: usize = offset_of!(ControlPage, aux_offset);
pub const AUX_SIZE: usize = offset_of!(ControlPage, aux_size);

/// A shared, writable mapping. Writable matters: the kernel overwrites unread data in a read-only ring.
pub struct Mapping(MmapRaw);

impl Mapping {
    pub fn of(file: &File, offset: usize, len: usize) -> io::Result<Self> {
        MmapOptions::new().offset(offset as u64).len(len).map_raw(file).map(Self)
    }

    pub fn anonymous(len: usize) -> io::Result<Self> {
        MmapOptions::new().len(len).map_anon().map(|map| Self(map.into()))
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: in bounds and aligned, since mappings start on a page, and borrowed from `self`.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }
    }

    /// # Safety
    /// The other end must not write to these bytes while they are borrowed.
    pub unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: in bounds, and the caller rules out writes.
        unsafe { std::slice::from_raw_parts(self.at(offset, len), len) }
    }

    /// # Safety
    /// The other end must not have these bytes borrowed.
    pub unsafe fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: in bounds; `bytes` is a borrow, so by the caller's promise it lies elsewhere.
        unsafe { self.at(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.0.len() && len <= self.0.len() - offset);
        self.0.as_mut_ptr().wrapping_add(offset)
    }
}
