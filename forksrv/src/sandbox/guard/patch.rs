//! Loads the guarded allocator into a static program, and makes the program's own functions jump to it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use goblin::elf::program_header::PT_LOAD;
use goblin::elf::reloc::R_X86_64_RELATIVE;
use nix::sys::ptrace;
use nix::unistd::Pid;

use super::survey::ERRNO_FUNCTION;
use super::{IMAGE_FD, exported, parsed_image};
use crate::procfs::Region;
use crate::sandbox::tracee::make_call;

/// More than the image takes in memory.
pub(super) const ROOM: u64 = 64 << 10;
/// How far below the program it lies. Some of musl's functions have room only for a near jump.
const DISTANCE: u64 = 1 << 20;
const JUMP: u8 = 0xe9;

pub(super) fn install(pid: Pid, bytes: &[u8], functions: &[(String, u64)]) -> io::Result<()> {
    let (image, entry_point) = (parsed_image(), ptrace::getregs(pid)?.rip);
    // The program is the only file that is mapped so far.
    let program = Region::all_of(pid).into_iter().find(Region::is_file).ok_or(io::ErrorKind::NotFound)?;
    let base = program.range.start.wrapping_sub(DISTANCE);
    let protection = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
    let flags = libc::MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE;
    // The file gives the mapping its name. Its segments still have to be moved to their addresses.
    make_call(pid, libc::SYS_mmap, [base, ROOM, protection as u64, flags as u64, IMAGE_FD as u64, 0])?;
    let mut loaded = vec![0; ROOM as usize];
    for segment in image.program_headers.iter().filter(|header| header.p_type == PT_LOAD) {
        loaded[segment.vm_range()][..segment.p_filesz as usize].copy_from_slice(&bytes[segment.file_range()]);
    }

    let theirs = functions.iter().map(|(name, distance)| (name, entry_point.wrapping_add(*distance)));
    let ours = |name: &str| exported(&image, name).map(|offset| base + offset);
    let errno = theirs.clone().find(|(name, _)| *name == ERRNO_FUNCTION).map(|(_, address)| address);
    for relocation in image.dynrelas.iter().chain(image.pltrelocs.iter()) {
        let value = match relocation.r_type {
            R_X86_64_RELATIVE => base.wrapping_add_signed(relocation.r_addend.unwrap_or(0)),
            // That is its only import.
            _ => errno.or(ours("ptfuzz_guard_errno")).expect("the image has a stand-in"),
        };
        loaded[relocation.r_offset as usize..][..8].copy_from_slice(&value.to_ne_bytes());
    }

    let memory = File::options().write(true).open(format!("/proc/{pid}/mem"))?;
    memory.write_all_at(&loaded, base)?;
    for (from, to) in theirs.filter_map(|(name, address)| Some((address, ours(name)?))) {
        let distance =
            i32::try_from(to.wrapping_sub(from.wrapping_add(5)) as i64).map_err(io::Error::other)?;
        memory.write_all_at(&[&[JUMP][..], &distance.to_le_bytes()].concat(), from)?;
    }
    Ok(())
}
