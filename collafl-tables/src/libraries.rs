//! Finds a program's libraries in the order of ld.so(8) without starting the loader, which can run a target's code.

use std::collections::HashSet;
use std::env;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::elf::{Image, c_string};
use crate::load::{map_module, parse_module};
use crate::mapped::map_file;

const SYSTEM_FOLDERS: [&str; 6] =
    ["/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu", "/lib64", "/usr/lib64", "/lib", "/usr/lib"];

/// Bounds the search that a crafted list of folders can cause.
const MAX_FOLDERS: usize = 512;

/// File names, up to the first dot, of the language runtime.
const RUNTIME: [&str; 16] = [
    "ld-linux-x86-64",
    "ld-musl-x86_64",
    "linux-vdso",
    "libc",
    "libm",
    // Parts of the C library that were files of their own before glibc 2.34.
    "libdl",
    "libpthread",
    "librt",
    "libstdc++",
    "libgcc_s",
    "libasan",
    "libhwasan",
    "liblsan",
    "libtsan",
    "libubsan",
    "libclang_rt",
];

/// Whether a file of this name is the loader, the C or C++ library or a sanitizer's, none of which is covered.
pub fn is_runtime_library(path: &Path) -> bool {
    let prefix = path.file_prefix().and_then(OsStr::to_str).unwrap_or_default();
    // Before 2.34, glibc's usual names were links to files such as `libc-2.31.so` and `ld-2.31.so`.
    prefix == "ld-2" || RUNTIME.contains(&prefix.strip_suffix("-2").unwrap_or(prefix))
}

/// The libraries that the loader would map before `program` starts, in its order, with symbolic links resolved.
pub fn needed_libraries(program: &Path) -> Result<Vec<PathBuf>, Error> {
    let loader_cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let library_path = env::var_os("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
    let real = |path: &Path| fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let program_folder = real(program).parent().map_or_default(Path::to_owned);
    let from_environment = folders(library_path.as_deref(), &program_folder);

    let (mut names, mut files) = (HashSet::new(), HashSet::from([real(program)]));
    // Each module with the rpath folders of those that led to it.
    let mut modules = vec![(program.to_owned(), Vec::new())];
    let mut next = 0;
    while let Some((path, inherited)) = modules.get(next).cloned() {
        let file = map_module(&path)?;
        let image = parse_module(&path, &file)?;
        let origin = if next == 0 { &program_folder } else { path.parent().unwrap_or(&path) };
        let rpath = [folders(image.rpath(), origin), inherited].concat();
        let search = match image.run_path() {
            None => [&rpath[..], &from_environment].concat(),
            run_path => [&from_environment[..], &folders(run_path, origin)].concat(),
        };
        for name in image.needed().filter(|&name| names.insert(name.to_owned())) {
            let library = find(name, origin, &search, &loader_cache)
                .ok_or_else(|| Error::MissingLibrary { name: name.into(), needed_by: path.clone() })?;
            if files.insert(real(&library)) {
                modules.push((library, rpath.clone()));
            }
        }
        next += 1;
    }
    Ok(modules[1..].iter().map(|(path, _)| real(path)).collect())
}

/// The first candidate that is an x86-64 module, as the loader passes over 32-bit ones.
fn find(name: &OsStr, origin: &Path, search: &[PathBuf], loader_cache: &[u8]) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(with_origin(Path::new(name), origin)).filter(|path| path.exists());
    }
    (search.iter().map(|folder| folder.join(name)))
        .chain(cached_paths(loader_cache, name))
        .chain(SYSTEM_FOLDERS.iter().map(|folder| Path::new(folder).join(name)))
        .find(|path| map_file(path).is_ok_and(|file| Image::parse(&file).is_ok()))
}

fn folders(list: Option<&OsStr>, origin: &Path) -> Vec<PathBuf> {
    list.into_iter()
        .flat_map(env::split_paths)
        .take(MAX_FOLDERS)
        .map(|folder| with_origin(&folder, origin))
        .collect()
}

fn with_origin(path: &Path, origin: &Path) -> PathBuf {
    let rest = path.strip_prefix("$ORIGIN").or_else(|_| path.strip_prefix("${ORIGIN}"));
    rest.map_or_else(|_| path.into(), |rest| origin.join(rest))
}

/// Looks `name` up in ldconfig's cache: a 48-byte header, then 24-byte entries that point to strings.
fn cached_paths(cache: &[u8], name: &OsStr) -> impl Iterator<Item = PathBuf> {
    const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
    let word = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    let count = cache.strip_prefix(MAGIC).and_then(|rest| word(rest, 0)).unwrap_or(0);
    cache.get(48..).unwrap_or_default().as_chunks::<24>().0.iter().take(count).filter_map(move |entry| {
        let string = |field| c_string(cache, word(entry, field)?);
        // An entry with hardware capabilities is a variant for some processors only.
        let is_general = entry[16..] == [0; 8];
        (is_general && string(4)? == name).then(|| string(8).map(PathBuf::from))?
    })
}
