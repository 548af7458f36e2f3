//! Finds the program under test and checks, before anything runs, that it can be fuzzed.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use collafl_tables::{Flaw, checked_headers, map_file};
use goblin::elf::ProgramHeader;
use goblin::elf::dynamic::{DF_1_PIE, DT_FLAGS_1, DT_NEEDED, DT_SONAME};
use goblin::elf::header::ET_DYN;
use goblin::elf::program_header::{PF_X, PT_DYNAMIC, PT_INTERP, PT_LOAD};
use rustix::fs::{Access, access};

use crate::printable::printable_path;
use crate::{Error, Root, Target};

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
    #[error(transparent)]
    Flawed(#[from] Flaw),
    #[error("is a shared library; pass a program that loads it, and the library is covered too")]
    Library,
    #[error(
        "needs the loader {0}, which is missing; install the C library that it was built for, or name its own root folder with --rootfs"
    )]
    MissingLoader(String),
}

/// An x86-64 executable that the kernel should be able to start.
#[derive(Clone, Debug)]
pub struct Program {
    path: PathBuf,
    root: Root,
}

impl Program {
    /// Looks the target's program up as a shell would, and checks it.
    pub fn resolve(target: &Target) -> Result<Self, Error> {
        let unfit = |path: &Path, problem| Error::Program { path: printable_path(path), problem };
        let (root, typed) = (Root::of(target)?, Path::new(&target.program));
        let found = find(&root, typed).map_err(|problem| unfit(typed, problem))?;
        let path = check(&root, &found).map_err(|problem| unfit(&found, problem))?;
        Ok(Self { path, root })
    }

    /// Its absolute path within its root, free of symbolic links.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder that it sees as `/`.
    pub fn root(&self) -> &Root {
        &self.root
    }
}

fn is_executable(path: &Path) -> bool {
    access(path, Access::EXEC_OK).is_ok()
}

fn find(root: &Root, typed: &Path) -> Result<PathBuf, Unfit> {
    if let (false, Some(directory), Some(name)) = (root.is_hosts(), typed.parent(), typed.file_name())
        && let Some(inside) = directory.canonicalize().ok().and_then(|directory| root.inside(&directory))
    {
        // The shell completes the host's path to a file in the root.
        return Ok(inside.join(name));
    }
    if typed.as_os_str().as_bytes().contains(&b'/') {
        return Ok(typed.to_owned());
    }
    let directories = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let file = |path: &Path| root.find(path).filter(|file| file.is_file());
    std::env::split_paths(&directories)
        .map(|directory| directory.join(typed))
        .filter_map(|path| Some((!is_executable(&file(&path)?), path)))
        .min_by_key(|&(is_barred, _)| is_barred)
        .map(|(_, path)| path)
        .ok_or_else(|| if file(typed).is_some() { Unfit::OnlyInThisDirectory } else { Unfit::NotInPath })
}

fn check(root: &Root, path: &Path) -> Result<PathBuf, Unfit> {
    let path = root.resolve(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Unfit::Missing,
        _ => Unfit::Unreadable(error),
    })?;
    let on_host = root.on_host(&path);
    let metadata = on_host.metadata().map_err(Unfit::Unreadable)?;
    if !metadata.is_file() {
        return Err(if metadata.is_dir() { Unfit::Directory } else { Unfit::NotRegular });
    }
    check_start(root, &map_file(&on_host).map_err(Unfit::Unreadable)?)?;
    if is_executable(&on_host) { Ok(path) } else { Err(Unfit::NotExecutable) }
}

/// Checks what a program needs beyond the sound headers that any module has.
fn check_start(root: &Root, bytes: &[u8]) -> Result<(), Unfit> {
    let (header, segments) = checked_headers(bytes)?;
    let of_type = |wanted| segments.iter().filter(move |segment| segment.p_type == wanted);
    let contents = |segment: &ProgramHeader| {
        let rest = bytes.get(segment.p_offset as usize..).unwrap_or_default();
        rest.get(..segment.p_filesz as usize).ok_or(Flaw::Damaged("it is cut short"))
    };
    if let Some(segment) = of_type(PT_INTERP).next() {
        let loader = contents(segment)?.split(|&byte| byte == 0).next().unwrap_or_default();
        let loader = Path::new(OsStr::from_bytes(loader));
        if !root.find(loader).is_some_and(|file| file.is_file()) {
            return Err(Unfit::MissingLoader(printable_path(loader)));
        }
    } else if let (ET_DYN, Some(dynamic)) = (header.e_type, of_type(PT_DYNAMIC).next())
        && (header.e_entry == 0 || is_library(contents(dynamic)?))
    {
        return Err(Unfit::Library);
    }

    let holds_entry = |load: &ProgramHeader| header.e_entry.wrapping_sub(load.p_vaddr) < load.p_filesz;
    if !of_type(PT_LOAD).any(|load| load.p_flags & PF_X != 0 && holds_entry(load)) {
        return Err(Flaw::Damaged("its entry point lies outside its code").into());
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
