//! Read-only views of files.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use memmap2::{Mmap, MmapOptions};

/// Offsets in tables have 32 bits, and what lies further into a file is debug information.
const MAX_LEN: u64 = u32::MAX as u64;

/// Maps a regular file, up to its first 4 GiB.
pub fn map_file(path: &Path) -> io::Result<Mmap> {
    // Checked before opening, which would wait for ever on a FIFO.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    let file = File::open(path)?;
    let len = file.metadata()?.len().min(MAX_LEN) as usize;
    // SAFETY: the bytes must not change while mapped. Cached tables are only ever replaced by renaming. A module
    // is mapped just while it is analysed, under the assumption that the dynamic loader makes about it too.
    unsafe { MmapOptions::new().len(len).map(&file) }
}
