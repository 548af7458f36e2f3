//! Init's watch on what a target takes from the host.
//!
//! No resource limit does this job: the one on address space stops sanitizers and language runtimes, which
//! reserve terabytes, and the one on processes does not bind root. This runs in init, so it does not allocate.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RawDir, openat, statat};
use rustix::io::read;

use super::scratch::{MAX_DEPTH, SCRATCH_BYTES, WRITABLE_FILES};
use super::sys::ShortPath;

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

/// A quarter of the machine's memory.
pub(super) fn default_resident_limit() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram * u64::from(machine.mem_unit) / 4
}

/// Looks at the caller's descendants, and at a scratch directory that has no bound of its own.
pub(super) fn find_excess(resident_limit: u64, scratch: Option<&CStr>) -> Option<Excess> {
    let mut family = [0; MAX_TASKS + 1];
    let Some(processes) = list_descendants(&mut family) else { return Some(Excess::Tasks) };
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

fn each_entry(directory: &OwnedFd, mut visit: impl FnMut(&CStr)) {
    let mut buffer = [MaybeUninit::uninit(); 512];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if ![c".", c".."].contains(&entry.file_name()) {
            visit(entry.file_name());
        }
    }
}

/// `None` if they have too many threads between them.
fn list_descendants(family: &mut [u32; MAX_TASKS + 1]) -> Option<&[u32]> {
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
    Some(&family[1..found])
}

/// Goes through a file of numbers, each of which has a separator after it.
fn each_number(file: Option<OwnedFd>, mut visit: impl FnMut(u64)) {
    let (mut buffer, mut number) = ([0; 512], None);
    while let Some(Ok(len @ 1..)) = file.as_ref().map(|file| read(file, &mut buffer)) {
        for &byte in &buffer[..len] {
            if byte.is_ascii_digit() {
                number = Some(number.unwrap_or(0u64).saturating_mul(10).saturating_add((byte - b'0').into()));
            } else if let Some(whole) = number.take() {
                visit(whole);
            }
        }
    }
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

/// A memory file, or a file that was deleted while open.
fn largest_nameless_file(pid: u32) -> Option<u64> {
    let (descriptors, mut largest) = (in_proc(pid, "fd")?, 0);
    each_entry(&descriptors, |fd| {
        if let Some(file) = statat(&descriptors, fd, AtFlags::empty()).ok().filter(|file| file.st_nlink == 0)
        {
            largest = largest.max(file.st_blocks as u64 * BLOCK);
        }
    });
    Some(largest)
}

/// Takes the bytes and files of a tree from `room`, and tells whether there were enough.
fn fits(parent: BorrowedFd, name: &CStr, room: &mut (u64, usize), depth_left: usize) -> bool {
    let Ok(file) = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) else { return true };
    let (Some(bytes), Some(files), 1..) =
        (room.0.checked_sub(file.st_blocks as u64 * BLOCK), room.1.checked_sub(1), depth_left)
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
