//! Tells a fault that ends a process from one that it recovers from, and names the place.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use ptfuzz_abi::memory::Memory;

use crate::ProcessMemory;
use crate::printable::printable_path;

/// An instruction, named in a way that survives ASLR. It displays as `MODULE+0xOFFSET`, safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FaultPlace {
    /// The file that holds it.
    pub module: PathBuf,
    /// Its distance from the start of that file's lowest mapping.
    pub offset: u64,
}

impl fmt::Display for FaultPlace {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{}+{:#x}",
            printable_path(self.module.file_name().unwrap_or_default()),
            self.offset
        )
    }
}

impl FaultPlace {
    pub(super) fn find(pid: Pid, address: u64) -> Option<Self> {
        let maps = std::fs::read(format!("/proc/{pid}/maps")).ok()?;
        let mappings: Vec<_> = maps.split(|&byte| byte == b'\n').filter_map(Mapping::parse).collect();
        let index = mappings.iter().position(|mapping| (mapping.start..mapping.end).contains(&address))?;
        let path = mappings[index].path;
        // The program may have mapped the same file as data too, so take only the run that holds the code.
        let run = mappings[..=index].iter().rev().take_while(|mapping| mapping.path == path);
        let start = run.last()?.start;
        Some(Self { module: path.to_owned(), offset: address - start })
    }
}

/// A line of `/proc/PID/maps` that names a file.
struct Mapping<'a> {
    start: u64,
    end: u64,
    path: &'a Path,
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let (numbers, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
        let mut fields = str::from_utf8(numbers).ok()?.split([' ', '-']);
        let hex = |field: Option<&str>| u64::from_str_radix(field?, 16).ok();
        let (start, end) = (hex(fields.next())?, hex(fields.next())?);
        Some(Self { start, end, path: Path::new(OsStr::from_bytes(path)) })
    }
}

/// A signal of the kinds that count as a crash, as it reached a thread.
#[derive(Clone, Copy)]
pub(super) struct Fault {
    pub signal: i32,
    pub address: u64,
}

/// The start of a signal frame: the return address, then `uc_flags`, `uc_link` and `uc_stack`.
type FrameHead = [u64; 6];

/// A handler that was entered for a fault and has not returned. It may have left by `longjmp`.
pub(super) struct Handler {
    pub fault: Fault,
    /// The stack pointer on entry.
    pub frame: u64,
    head: FrameHead,
}

fn frame_head(pid: Pid, frame: u64) -> Option<FrameHead> {
    let mut words = [[0; 8]; 6];
    ProcessMemory(pid).read(frame, words.as_flattened_mut()).ok()?;
    Some(words.map(u64::from_ne_bytes))
}

impl Handler {
    pub(super) fn enter(pid: Pid, fault: Fault, frame: u64) -> Option<Self> {
        Some(Self { fault, frame, head: frame_head(pid, frame)? })
    }

    /// Whether a thread with this stack pointer is still inside. A jump out makes no system call, but it
    /// leaves the stack above the frame, and calls that go as deep again overwrite the frame.
    pub(super) fn is_running(&self, pid: Pid, stack: u64) -> bool {
        let [.., alternate, _, alternate_len] = self.head;
        let is_alternate = |address: u64| address.wrapping_sub(alternate) < alternate_len;
        stack <= self.frame
            && is_alternate(stack) == is_alternate(self.frame)
            && frame_head(pid, self.frame) == Some(self.head)
    }
}

/// Whether the process has a handler for `signal`.
pub(super) fn is_caught(pid: Pid, signal: i32) -> bool {
    let status = std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let caught =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok());
    caught.is_some_and(|set| set >> (signal - 1) & 1 != 0)
}
