//! What a module asks of the dynamic loader.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

use goblin::elf::dynamic::{DT_NEEDED, DT_RPATH, DT_RUNPATH, DT_STRTAB};

use super::Image;

/// Longer strings count as damaged.
const MAX_STRING: usize = 32 << 10;

impl<'a> Image<'a> {
    /// The names of the libraries that it needs directly.
    pub fn needed(&self) -> impl Iterator<Item = &'a OsStr> {
        self.dynamic_strings(DT_NEEDED)
    }

    /// Folders searched before `LD_LIBRARY_PATH`, for its libraries' needs too. A run path overrides them.
    pub fn rpath(&self) -> Option<&'a OsStr> {
        self.dynamic_strings(DT_RPATH).next().filter(|_| self.run_path().is_none())
    }

    /// Folders searched after `LD_LIBRARY_PATH`, for its own needs only.
    pub fn run_path(&self) -> Option<&'a OsStr> {
        self.dynamic_strings(DT_RUNPATH).next()
    }

    fn dynamic_strings(&self, tag: u64) -> impl Iterator<Item = &'a OsStr> {
        let strings = self.string_table();
        self.dynamic_values(tag).filter_map(move |start| c_string(strings?, start as usize))
    }

    pub(super) fn string_table(&self) -> Option<&'a [u8]> {
        self.bytes_from(self.offset_of(self.dynamic(DT_STRTAB)?)?)
    }
}

/// The zero-terminated string at `start`.
pub fn c_string(bytes: &[u8], start: usize) -> Option<&OsStr> {
    let rest = bytes.get(start..)?;
    let string = CStr::from_bytes_until_nul(&rest[..rest.len().min(MAX_STRING)]).ok()?;
    Some(OsStr::from_bytes(string.to_bytes()))
}
