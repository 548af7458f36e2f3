//! Init's watch on what a target takes from the host.
//!
//! No resource limit does this job: the one on address space stops sanitizers and language runtimes, which
//! reserve terabytes, and the one on processes does not bind root. This runs in init, so it does not allocate.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Stat, openat, statat};
use rustix::io::read;

use super::scratch::{MAX_DEPTH, SCRATCH_BYTES, WRITABLE_FILES};
use super::sys::{ShortPath, each_entry, each_number, processor_time};

/// How often init looks. A target cannot take more than a few hundred megabytes in between.
pub(super) const PERIOD: Duration = Duration::from_millis(50);
/// The most threads and processes, those that have ended but were not waited for included.
const MAX_TASKS: usize = 1024;
const PAGE: u64 = ptfuzz_abi::layout::PAGE as u64;
const BLOCK: u64 = 512;

/// What a target has taken too much of.
#[derive(Clone, Copy)]
pub(super) enum Excess {
    Memory,
    Tasks,
    Scratch,
}

impl Excess {
    /// Completes "the target was ended because it ...", for the value of a report.
    pub(super) fn describe(number: i32) -> String {
        match number {
            _ if number == Self::Memory as i32 => "used too much memory; --rss-limit allows more".into(),
            _ if number == Self::Tasks as i32 => format!("had over {MAX_TASKS} processes and threads"),
            _ => format!("wrote over {} MiB or {WRITABLE_FILES} files", SCRATCH_BYTES >> 20),
        }
    }
}

/// What init keeps from one look to the next.
pub(super) struct Watch {
    /// Init, and then its descendants.
    family: [u32; MAX_TASKS + 1],
    descendants: usize,
    /// Their processor time after the last look.
    spent: Option<u64>,
    /// None of them has run since the look before that, so the last cannot have missed one.
    is_settled: bool,
}

impl Watch {
    pub(super) fn new() -> Self {
        Self { family: [0; _], descendants: 0, spent: None, is_settled: false }
    }

    /// Looks at the caller's descendants, and at a scratch directory that has no bound of its own.
    pub(super) fn find_excess(&mut self, resident_limit: u64, scratch: Option<&CStr>) -> Option<Excess> {
        // Processes that do not run take nothing, and their clocks are far cheaper to read than `/proc`.
        let before = self.processor_time();
        let is_still = before.is_some() && before == self.spent;
        if is_still && self.is_settled {
            return None;
        }
        let Some(descendants) = list_descendants(&mut self.family) else { return Some(Excess::Tasks) };
        self.descendants = descendants;
        self.spent = self.processor_time();
        self.is_settled = is_still && self.spent == before;
        measure(self.processes(), resident_limit, scratch)
    }

    fn processes(&self) -> &[u32] {
        self.family.get(1..=self.descendants).unwrap_or_default()
    }

    fn processor_time(&self) -> Option<u64> {
        self.processes().iter().try_fold(0, |sum: u64, &pid| Some(sum.wrapping_add(processor_time(pid)?)))
    }
}

fn measure(processes: &[u32], resident_limit: u64, scratch: Option<&CStr>) -> Option<Excess> {
    let total =
        |measure: fn(u32) -> Option<u64>| processes.iter().filter_map(|&pid| measure(pid)).sum::<u64>();
    // Many descriptors may lead to one file, so only the largest counts.
    let nameless = processes.iter().filter_map(|&pid| largest_nameless_file(pid)).max().unwrap_or(0);
    // The first measure is quick, but counts a shared page once for each process.
    if nameless > resident_limit || total(resident) > resident_limit && total(own_share) > resident_limit {
        return Some(Excess::Memory);
    }
    let mut room = (SCRATCH_BYTES as u64, WRITABLE_FILES);
    scratch.filter(|path| !fits(CWD, path, &mut room, MAX_DEPTH)).map(|_| Excess::Scratch)
}

fn open(directory: impl AsFd, path: &CStr, flags: OFlags) -> Option<OwnedFd> {
    openat(directory, path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).ok()
}

fn in_proc(pid: u32, name: &str) -> Option<OwnedFd> {
    open(CWD, ShortPath::new(format_args!("/proc/{pid}/{name}")).as_c_str(), OFlags::RDONLY)
}

/// Gives their number, or `None` if they have too many threads between them.
fn list_descendants(family: &mut [u32; MAX_TASKS + 1]) -> Option<usize> {
    family[0] = rustix::process::getpid().as_raw_pid() as u32;
    let (mut visited, mut found, mut threads) = (0, 1, 0);
    while visited < found {
        if let Some(tasks) = in_proc(family[visited], "task") {
            each_entry(&tasks, |thread| {
                threads += 1;
                let path = ShortPath::new(format_args!("{}/children", thread.to_str().unwrap_or_default()));
                each_number(open(&tasks, path.as_c_str(), OFlags::RDONLY), |child| {
                    family.get_mut(found).into_iter().for_each(|slot| *slot = child as u32);
                    found += 1;
                });
            });
        }
        if found.max(threads) > family.len() {
            return None;
        }
        visited += 1;
    }
    Some(found - 1)
}

fn resident(pid: u32) -> Option<u64> {
    let (mut index, mut pages) = (0, None);
    each_number(in_proc(pid, "statm"), |number| {
        pages = pages.or((index == 1).then_some(number));
        index += 1;
    });
    pages.map(|pages| pages * PAGE)
}

/// The process's share of memory that is no mere copy of a file.
fn own_share(pid: u32) -> Option<u64> {
    let mut buffer = [0; 2048];
    let len = read(in_proc(pid, "smaps_rollup")?, &mut buffer).ok()?;
    let lines = str::from_utf8(&buffer[..len]).ok()?.lines();
    let sizes = lines.filter_map(|line| line.strip_prefix("Pss_Anon:").or(line.strip_prefix("Pss_Shmem:")));
    Some(sizes.filter_map(|size| size.split_whitespace().next()?.parse::<u64>().ok()).sum::<u64>() << 10)
}

fn bytes_of(file: &Stat) -> u64 {
    (file.st_blocks as u64).saturating_mul(BLOCK)
}

/// A memory file, or a file that was deleted while open.
fn largest_nameless_file(pid: u32) -> Option<u64> {
    let (descriptors, mut largest) = (in_proc(pid, "fd")?, 0);
    each_entry(&descriptors, |fd| {
        if let Some(file) = statat(&descriptors, fd, AtFlags::empty()).ok().filter(|file| file.st_nlink == 0)
        {
            largest = largest.max(bytes_of(&file));
        }
    });
    Some(largest)
}

/// Takes the bytes and files of a tree from `room`, and tells whether there were enough.
fn fits(parent: BorrowedFd, name: &CStr, room: &mut (u64, usize), depth_left: usize) -> bool {
    let Ok(file) = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) else { return true };
    let (Some(bytes), Some(files), 1..) =
        (room.0.checked_sub(bytes_of(&file)), room.1.checked_sub(1), depth_left)
    else {
        return false;
    };
    *room = (bytes, files);
    let mut all_fit = true;
    if FileType::from_raw_mode(file.st_mode) == FileType::Directory
        && let Some(directory) = open(parent, name, OFlags::DIRECTORY)
    {
        each_entry(&directory, |name| {
            all_fit = all_fit && fits(directory.as_fd(), name, room, depth_left - 1)
        });
    }
    all_fit
}
