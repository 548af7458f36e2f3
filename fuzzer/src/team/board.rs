//! The few numbers that all workers see at once.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64};

use memmap2::MmapRaw;

/// Keeps a value out of its neighbours' cache lines.
#[repr(align(128))]
pub struct Apart<T>(pub T);

#[repr(C)]
pub struct Numbers {
    /// Where the last whole record of the journal ends.
    pub journal_end: Apart<AtomicU64>,
    /// A worker holds the pen, or has died with it.
    pub is_writing: Apart<AtomicBool>,
    /// The runs of this session, and how many of those that `-E` allows have been given out.
    pub runs: Apart<AtomicU64>,
    pub granted_runs: Apart<AtomicU64>,
}

pub struct Board(MmapRaw);

impl Board {
    /// `file` is empty, or another process's board.
    pub fn map(file: &File) -> io::Result<Self> {
        file.set_len(size_of::<Numbers>() as u64)?;
        MmapRaw::map_raw(file).map(Self)
    }
}

impl std::ops::Deref for Board {
    type Target = Numbers;

    fn deref(&self) -> &Numbers {
        // SAFETY: the mapping is page-aligned and long enough. It starts as zeroes, which are valid for every field,
        // and all processes change it through these atomics alone.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
