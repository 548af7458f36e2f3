//! Says what a file is, if it is no sound x86-64 program or library.

use goblin::elf::header::{self, EI_CLASS, EI_DATA, ELFCLASS32, ELFDATA2LSB, ELFMAG, EM_386, EM_X86_64};
use goblin::elf::program_header::PT_LOAD;
use goblin::elf::{Elf, Header, ProgramHeader};
use goblin::elf64::program_header::SIZEOF_PHDR;

use super::{CTX, slice};
use crate::Flaw;

/// As much of a `#!` line as the kernel reads.
const SCRIPT_LINE_LEN: usize = 254;

/// The file header and the program headers, which are all that the kernel and the loader need.
pub fn checked_headers(file: &[u8]) -> Result<(Header, Vec<ProgramHeader>), Flaw> {
    if let Some(rest) = file.strip_prefix(b"#!") {
        let line = rest[..rest.len().min(SCRIPT_LINE_LEN)].split(|&byte| byte == b'\n').next();
        return Err(Flaw::Script(line.unwrap_or_default().trim_ascii().escape_ascii().to_string()));
    }
    if !file.starts_with(ELFMAG) {
        return Err(Flaw::NotElf);
    }
    let header = Elf::parse_header(file).map_err(|_| Flaw::Damaged("its header is invalid or cut short"))?;
    match (header.e_machine, header.e_ident[EI_CLASS], header.e_ident[EI_DATA]) {
        (EM_386, ..) | (EM_X86_64, ELFCLASS32, _) => return Err(Flaw::Not64Bit),
        (EM_X86_64, _, ELFDATA2LSB) => {}
        (machine, ..) => return Err(Flaw::Foreign(header::machine_to_str(machine))),
    }
    match header.e_type {
        header::ET_EXEC | header::ET_DYN => {}
        header::ET_REL => return Err(Flaw::Object),
        header::ET_CORE => return Err(Flaw::CoreDump),
        _ => return Err(Flaw::Damaged("its type is unknown")),
    }
    let segments = ProgramHeader::parse(file, header.e_phoff as usize, header.e_phnum.into(), CTX)
        .ok()
        .filter(|_| usize::from(header.e_phentsize) == SIZEOF_PHDR)
        .ok_or(Flaw::Damaged("its program headers are invalid or cut short"))?;
    let mut loads = segments.iter().filter(|segment| segment.p_type == PT_LOAD).peekable();
    if loads.peek().is_none() {
        return Err(Flaw::Damaged("it has nothing to load"));
    }
    if loads.any(|load| load.p_filesz > 0 && slice(file, load.p_offset, load.p_filesz).is_none()) {
        return Err(Flaw::Damaged("it is cut short"));
    }
    Ok((header, segments))
}
