//! Finds the program under test and checks, before anything runs, that it can be fuzzed.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::dynamic::{DF_1_PIE, DT_FLAGS_1, DT_NEEDED, DT_SONAME};
use goblin::elf::header::{self, EI_CLASS, EI_DATA, ELFCLASS32, ELFDATA2MSB, ELFMAG, EM_386, EM_X86_64};
use goblin::elf::program_header::{PF_X, PT_DYNAMIC, PT_INTERP, PT_LOAD};
use goblin::elf::{Elf, ProgramHeader};
use goblin::elf64::{header::SIZEOF_EHDR, program_header::SIZEOF_PHDR};
use rustix::fs::{Access, access};

use crate::printable::printable_path;
use crate::{Error, Target};

/// As much of a `#!` line as the kernel reads.
const HEAD_LEN: u64 = 256;
/// More than any real loader path or dynamic section, and a bound on what a damaged file makes us read.
const MAX_SEGMENT_LEN: u64 = 1 << 16;

/// Why a file cannot be fuzzed. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Unfit {
    #[error("does not exist; check the path")]
    Missing,
    #[error("is not in PATH; pass the path of the executable")]
    NotInPath,
    #[error("is not in PATH; write ./ before it to run the file in this directory")]
    OnlyInThisDirectory,
    #[error("is a directory; pass the executable inside it")]
    Directory,
    #[error("is not a regular file; pass an executable")]
    NotRegular,
    #[error("cannot be read: {0}; ptfuzz needs to read its code, so check the path and its permissions")]
    Unreadable(io::Error),
    #[error("may not be executed; run chmod +x on it, or move it if its file system is mounted noexec")]
    NotExecutable,
    #[error(
        "is a script for {0}; pass the binary that it starts, or to fuzz the interpreter, \
         put that before the script"
    )]
    Script(String),
    #[error("is not an ELF file; pass an x86-64 Linux executable")]
    NotElf,
    #[error("is a 32-bit program; ptfuzz traces x86-64 only, so pass a 64-bit build")]
    Not64Bit,
    #[error("is built for another processor ({0}); ptfuzz traces x86-64 only, so pass an x86-64 build")]
    Foreign(&'static str),
    #[error("is a damaged ELF file: {0}; copy or build it again")]
    Damaged(&'static str),
    #[error("is a shared library; pass a program that loads it, and the library is covered too")]
    Library,
    #[error("is an object file; link it into a program and pass that")]
    Object,
    #[error("is a core dump; pass the program that it came from")]
    CoreDump,
    #[error("needs the loader {0}, which is missing; install the C library that it was built for")]
    MissingLoader(String),
}

/// An x86-64 executable that the kernel should be able to start.
#[derive(Clone, Debug)]
pub struct Program {
    path: PathBuf,
}

impl Program {
    /// Looks the target's program up as a shell would, and checks it.
    pub fn resolve(target: &Target) -> Result<Self, Error> {
        let unfit = |path: &Path, problem| Error::Program { path: printable_path(path), problem };
        let typed = Path::new(&target.program);
        let found = find(typed).map_err(|problem| unfit(typed, problem))?;
        check(&found).map(|path| Self { path }).map_err(|problem| unfit(&found, problem))
    }

    /// Its absolute path, free of symbolic links.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

fn is_executable(path: &Path) -> bool {
    access(path, Access::EXEC_OK).is_ok()
}

fn find(typed: &Path) -> Result<PathBuf, Unfit> {
    if typed.as_os_str().as_bytes().contains(&b'/') {
        return Ok(typed.to_owned());
    }
    let directories = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    std::env::split_paths(&directories)
        .map(|directory| directory.join(typed))
        .filter(|path| path.is_file())
        .min_by_key(|path| !is_executable(path))
        .ok_or_else(|| if typed.is_file() { Unfit::OnlyInThisDirectory } else { Unfit::NotInPath })
}

fn check(path: &Path) -> Result<PathBuf, Unfit> {
    let path = path.canonicalize().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Unfit::Missing,
        _ => Unfit::Unreadable(error),
    })?;
    let metadata = path.metadata().map_err(Unfit::Unreadable)?;
    if !metadata.is_file() {
        return Err(if metadata.is_dir() { Unfit::Directory } else { Unfit::NotRegular });
    }
    let file = File::open(&path).map_err(Unfit::Unreadable)?;
    let mut head = Vec::new();
    (&file).take(HEAD_LEN).read_to_end(&mut head).map_err(Unfit::Unreadable)?;
    if let Some(rest) = head.strip_prefix(b"#!") {
        let line = rest.split(|&byte| byte == b'\n').next().unwrap_or_default();
        return Err(Unfit::Script(printable_path(OsStr::from_bytes(line.trim_ascii()))));
    }
    check_machine(&head)?;
    check_layout(&file, &head, metadata.len())?;
    if is_executable(&path) { Ok(path) } else { Err(Unfit::NotExecutable) }
}

fn check_machine(head: &[u8]) -> Result<(), Unfit> {
    if !head.starts_with(ELFMAG) {
        return Err(Unfit::NotElf);
    }
    if head.len() < SIZEOF_EHDR {
        return Err(Unfit::Damaged("its header is cut short"));
    }
    let machine = [head[18], head[19]];
    let machine =
        if head[EI_DATA] == ELFDATA2MSB { u16::from_be_bytes(machine) } else { u16::from_le_bytes(machine) };
    match machine {
        EM_X86_64 if head[EI_CLASS] != ELFCLASS32 => Ok(()),
        EM_X86_64 | EM_386 => Err(Unfit::Not64Bit),
        _ => Err(Unfit::Foreign(header::machine_to_str(machine))),
    }
}

/// Looks only at what the kernel uses: a program runs well without section headers.
fn check_layout(file: &File, head: &[u8], file_len: u64) -> Result<(), Unfit> {
    let header = Elf::parse_header(head).map_err(|_| Unfit::Damaged("its header is invalid"))?;
    match header.e_type {
        header::ET_EXEC | header::ET_DYN => {}
        header::ET_REL => return Err(Unfit::Object),
        header::ET_CORE => return Err(Unfit::CoreDump),
        _ => return Err(Unfit::Damaged("its type is unknown")),
    }
    let read = |offset, len: u64| {
        let mut bytes = vec![0; len.min(MAX_SEGMENT_LEN) as usize];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes).map_err(|_| Unfit::Damaged("it is cut short"))
    };
    let count = usize::from(header.e_phnum);
    let table = read(header.e_phoff, (count * SIZEOF_PHDR) as u64)?;
    let segments = ProgramHeader::parse(&table, 0, count, Ctx::new(Container::Big, Endian::Little))
        .ok()
        .filter(|_| count > 0 && usize::from(header.e_phentsize) == SIZEOF_PHDR)
        .ok_or(Unfit::Damaged("its program headers are invalid"))?;
    let of_type = |wanted| segments.iter().filter(move |segment| segment.p_type == wanted);
    if of_type(PT_LOAD).any(|load| load.p_filesz > file_len.saturating_sub(load.p_offset)) {
        return Err(Unfit::Damaged("it is cut short"));
    }

    if let Some(segment) = of_type(PT_INTERP).next() {
        let bytes = read(segment.p_offset, segment.p_filesz)?;
        let loader = Path::new(OsStr::from_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or_default()));
        if !loader.is_file() {
            return Err(Unfit::MissingLoader(printable_path(loader)));
        }
    } else if let (header::ET_DYN, Some(dynamic)) = (header.e_type, of_type(PT_DYNAMIC).next())
        && (header.e_entry == 0 || is_library(&read(dynamic.p_offset, dynamic.p_filesz)?))
    {
        return Err(Unfit::Library);
    }

    let holds_entry = |load: &ProgramHeader| header.e_entry.wrapping_sub(load.p_vaddr) < load.p_filesz;
    if !of_type(PT_LOAD).any(|load| load.p_flags & PF_X != 0 && holds_entry(load)) {
        return Err(Unfit::Damaged("its entry point lies outside its code"));
    }
    Ok(())
}

/// Tells a library from a static position-independent program by its dynamic section.
fn is_library(dynamic: &[u8]) -> bool {
    let words: Vec<u64> = dynamic.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
    let entries = words.as_chunks::<2>().0;
    entries.iter().any(|&[tag, _]| tag == DT_NEEDED || tag == DT_SONAME)
        && !entries.iter().any(|&[tag, flags]| tag == DT_FLAGS_1 && flags & DF_1_PIE != 0)
}
