//! Finds out whose `malloc` a program uses, and so whether and how it can be replaced.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use collafl_tables::{is_runtime_library, map_file, needed_libraries};
use goblin::elf::Elf;

use super::{exported, parsed_image};
use crate::printable::printable_path;
use crate::{Program, Target};

/// Names that a program or a library has only with a sanitizer.
const SANITIZER_SYMBOLS: [&str; 5] =
    ["__asan_init", "__hwasan_init", "__lsan_init", "__msan_init", "__tsan_init"];
/// The allocators that can be told by a library's name, for when its file is not found.
const ALLOCATOR_LIBRARIES: [&str; 4] = ["libjemalloc", "libtcmalloc", "libmimalloc", "libtbbmalloc"];
/// Their own entries, in a static program.
const ALLOCATOR_SYMBOLS: [&str; 3] = ["mallocx", "tc_malloc", "mi_malloc"];
pub(super) const ERRNO_FUNCTION: &str = "__errno_location";

/// Why a program's heap cannot be checked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Unguardable {
    #[error("the target has a sanitizer, which does that itself")]
    Sanitizer,
    #[error("{0} has an allocator of its own")]
    OwnAllocator(String),
    #[error("the target is static, and no symbols lead to its C library's malloc")]
    NoMalloc,
}

#[derive(Clone, Debug)]
pub(super) enum Hook {
    Preload,
    /// A static program's functions, each with its distance from the entry point.
    Patch(Vec<(String, u64)>),
}

/// Each function that `elf` names, with its address if it defines it.
fn functions<'e>(elf: &'e Elf) -> impl Iterator<Item = (&'e str, Option<u64>)> {
    [(&elf.dynsyms, &elf.dynstrtab), (&elf.syms, &elf.strtab)].into_iter().flat_map(|(symbols, names)| {
        symbols.iter().filter(|symbol| symbol.is_function()).filter_map(|symbol| {
            Some((names.get_at(symbol.st_name)?, (symbol.st_shndx != 0).then_some(symbol.st_value)))
        })
    })
}

fn defines(elf: &Elf, wanted: &str) -> bool {
    functions(elf).any(|(name, address)| name == wanted && address.is_some())
}

pub(super) fn hook_for(program: &Program, target: &Target) -> Result<Hook, Unguardable> {
    let (root, path) = (program.root(), program.root().on_host(program.path()));
    let file = map_file(&path);
    // A program whose sections are damaged still runs, and preloading needs none of them.
    let Ok(elf) = Elf::parse(file.as_deref().unwrap_or_default()) else { return Ok(Hook::Preload) };
    let own = |path: &Path| Unguardable::OwnAllocator(printable_path(path.file_name().unwrap_or_default()));
    if functions(&elf).any(|(name, _)| SANITIZER_SYMBOLS.contains(&name)) {
        return Err(Unguardable::Sanitizer);
    }
    if elf.interpreter.is_none() {
        let has_other = ALLOCATOR_SYMBOLS.iter().any(|name| defines(&elf, name));
        return if has_other { Err(own(&path)) } else { entries(&elf).map(Hook::Patch) };
    }
    if defines(&elf, "malloc") {
        return Err(own(&path));
    }

    let preloaded = target.preload().or_else(|| target.variable("LD_PRELOAD")).unwrap_or_default();
    let preloaded = preloaded.as_bytes().split(|byte| b": ".contains(byte)).map(OsStr::from_bytes);
    let needed = root.is_hosts().then(|| needed_libraries(&path).ok()).flatten();
    let needed = needed.unwrap_or_else(|| elf.libraries.iter().map(PathBuf::from).collect());
    for library in preloaded.map(PathBuf::from).chain(needed).filter(|path| !is_runtime_library(path)) {
        let name = library.file_name().unwrap_or_default().as_bytes();
        let file = root.find(&library).and_then(|file| map_file(&file).ok());
        let exports_malloc = |elf: Elf| exported(&elf, "malloc").is_some();
        if ALLOCATOR_LIBRARIES.iter().any(|known| name.starts_with(known.as_bytes()))
            || file.is_some_and(|bytes| Elf::parse(&bytes).is_ok_and(exports_malloc))
        {
            return Err(own(&library));
        }
    }
    Ok(Hook::Preload)
}

/// The functions of a static program that the image replaces or calls.
fn entries(elf: &Elf) -> Result<Vec<(String, u64)>, Unguardable> {
    // Both glibc and musl have the last, and a program's own allocator does not.
    if !["malloc", "free", "__libc_malloc"].iter().all(|name| defines(elf, name)) {
        return Err(Unguardable::NoMalloc);
    }
    let image = parsed_image();
    let wanted =
        functions(elf).filter(|&(name, _)| name == ERRNO_FUNCTION || exported(&image, name).is_some());
    Ok(wanted.filter_map(|(name, address)| Some((name.into(), address?.wrapping_sub(elf.entry)))).collect())
}
