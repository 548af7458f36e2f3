//! Reads a process's `maps` and `status` in `/proc`.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

/// A line of `maps`.
pub(crate) struct Region {
    pub range: Range<u64>,
    pub is_writable: bool,
    pub is_executable: bool,
    pub is_shared: bool,
    /// Where in its file it starts.
    pub offset: u64,
    /// Its file's path, a word such as `[stack]`, or nothing.
    pub name: PathBuf,
}

impl Region {
    /// All that a process has mapped, lowest first. None if it has gone.
    pub fn all_of(pid: Pid) -> Vec<Self> {
        Self::all_in(&std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default())
    }

    pub fn all_in(maps: &[u8]) -> Vec<Self> {
        maps.split(|&byte| byte == b'\n').filter_map(Self::parse).collect()
    }

    pub fn is_file(&self) -> bool {
        self.name.is_absolute()
    }

    /// Splits `start-end permissions offset device inode name`.
    fn parse(line: &[u8]) -> Option<Self> {
        let hex = |digits: &[u8]| u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut bounds = fields.next()?.split(|&byte| byte == b'-');
        let &[_, write, execute, sharing] = fields.next()? else { return None };
        Some(Self {
            range: hex(bounds.next()?)?..hex(bounds.next()?)?,
            is_writable: write == b'w',
            is_executable: execute == b'x',
            is_shared: sharing == b's',
            offset: hex(fields.next()?)?,
            name: unescaped(fields.nth(2).unwrap_or_default().trim_ascii_start()),
        })
    }
}

/// The kernel writes a newline in a path as `\012`, and escapes nothing else.
fn unescaped(mut name: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(name.len());
    while let [first, rest @ ..] = name {
        let (byte, rest) = name.strip_prefix(br"\012").map_or((*first, rest), |rest| (b'\n', rest));
        path.push(byte);
        name = rest;
    }
    OsStr::from_bytes(&path).into()
}

/// The `status` file of a process or a thread.
pub struct ProcessStatus(pub String);

impl ProcessStatus {
    /// Reads it from a directory such as `/proc/self`. It has no fields if the process has gone.
    pub fn read(directory: impl AsRef<Path>) -> Self {
        // The process's name may be any bytes.
        let bytes = std::fs::read(directory.as_ref().join("status")).unwrap_or_default();
        Self(String::from_utf8_lossy_owned(bytes))
    }

    /// The first word of a field's value, which leaves out a unit.
    pub fn word(&self, field: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?.split_whitespace().next()
    }

    /// The same, if it is a decimal number.
    pub fn number(&self, field: &str) -> Option<u64> {
        self.word(field)?.parse().ok()
    }

    /// Whether a set such as `SigIgn` holds `signal`.
    pub fn has_signal(&self, field: &str, signal: i32) -> bool {
        let set = self.word(field).and_then(|set| u64::from_str_radix(set, 16).ok());
        set.is_some_and(|set| set >> (signal - 1) & 1 != 0)
    }
}
