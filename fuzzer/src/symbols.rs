//! Names and source lines for offsets in a module, from its own tables or a separate debug file.
//!
//! All text that comes out is the target's, with control characters escaped. A page or a shell must still quote it.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use addr2line::Loader;
use collafl_tables::map_file;
use forksrv::Root;
use goblin::elf::Elf;
use goblin::elf::note::NT_GNU_BUILD_ID;
use goblin::elf::program_header::PT_LOAD;
use goblin::elf::sym::{STB_LOCAL, STT_OBJECT, Sym};
use memmap2::Mmap;
use serde::Serialize;

const DEBUG_FOLDER: &str = "/usr/lib/debug";
/// Longer names are cut, and deeper inlining is left out.
const MAX_NAME_LEN: usize = 1000;
const MAX_INLINED: usize = 32;

/// An extent, and its mangled name.
type Symbol = (Range<u64>, Box<[u8]>);

/// What is known of one module. Offsets count from its lowest mapped page.
#[derive(Default)]
pub struct Symbols {
    /// The link-time address of offset zero.
    base: u64,
    /// By rising offset.
    functions: Vec<Symbol>,
    variables: Vec<Symbol>,
    /// The file that has DWARF, and the one that it shares parts with. Reading them can take seconds.
    dwarf_files: Option<(PathBuf, Option<PathBuf>)>,
    dwarf: OnceCell<Option<Loader>>,
}

/// A place in the source, as far as it is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Source {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

impl Symbols {
    /// For the module that the target sees at `path`. What is missing or damaged just gives no names.
    pub fn load(root: &Root, path: &Path) -> Self {
        let Some((on_host, bytes)) = read(root, path) else { return Self::default() };
        let Ok(elf) = Elf::parse(&bytes) else { return Self::default() };
        let loads = elf.program_headers.iter().filter(|header| header.p_type == PT_LOAD);
        let base = loads.map(|header| header.p_vaddr & !0xfff).min().unwrap_or(0);
        let mut symbols = Self { base, ..Self::default() };
        symbols.add(root, &on_host, &elf, &bytes);
        if symbols.dwarf_files.is_none()
            && let Some((on_host, bytes)) = debug_file(root, path, &elf, &bytes)
            && let Ok(elf) = Elf::parse(&bytes)
        {
            symbols.add(root, &on_host, &elf, &bytes);
        }
        // Of several names for one function, `free` reads better than `__libc_free`.
        for list in [&mut symbols.functions, &mut symbols.variables] {
            list.sort_by_key(|(extent, name)| (extent.start, name.starts_with(b"_"), name.len()));
            list.dedup_by_key(|(extent, _)| extent.start);
        }
        symbols
    }

    fn add(&mut self, root: &Root, on_host: &Path, elf: &Elf, bytes: &[u8]) {
        for (table, names) in [(&elf.dynsyms, &elf.dynstrtab), (&elf.syms, &elf.strtab)] {
            let defined = || table.iter().filter(|symbol| symbol.st_shndx != 0);
            let entry = |symbol: Sym| {
                let start = symbol.st_value.checked_sub(self.base)?;
                let name = names.get_at(symbol.st_name)?.split('@').next()?.as_bytes();
                // A local label with no size is rarely a function of its own.
                (symbol.st_size > 0 || symbol.st_bind() != STB_LOCAL).then(|| {
                    let extent = start..start.saturating_add(symbol.st_size.max(1));
                    (extent, name[..name.len().min(MAX_NAME_LEN)].into())
                })
            };
            self.functions.extend(defined().filter(Sym::is_function).filter_map(entry));
            self.variables.extend(defined().filter(|it| it.st_type() == STT_OBJECT).filter_map(entry));
        }
        if [".debug_info", ".zdebug_info"].iter().any(|name| section(elf, bytes, name).is_some()) {
            // `dwz` moves what several files have in common to one more.
            let shared =
                section(elf, bytes, ".gnu_debugaltlink").and_then(|link| root.find(linked_path(link)));
            self.dwarf_files = Some((on_host.into(), shared.filter(|path| path.is_file())));
        }
    }

    fn dwarf(&self) -> Option<&Loader> {
        let (file, shared) = self.dwarf_files.as_ref()?;
        self.dwarf.get_or_init(|| Loader::new_with_sup(file, shared.as_ref()).ok()).as_ref()
    }

    /// The extent of the function around `offset`.
    pub fn function_extent(&self, offset: u64) -> Option<Range<u64>> {
        Some(symbol_at(&self.functions, offset)?.0.clone())
    }

    /// The demangled name of the function around `offset`.
    pub fn function_at(&self, offset: u64) -> Option<String> {
        symbol_at(&self.functions, offset).map(|(_, name)| demangled(name))
    }

    /// The demangled name of the variable around `offset`.
    pub fn variable_at(&self, offset: u64) -> Option<String> {
        symbol_at(&self.variables, offset).map(|(_, name)| demangled(name))
    }

    /// The whole line table: extents of code, each with its line and its file, whose name alone is not escaped.
    pub fn lines(&self) -> impl Iterator<Item = (Range<u64>, &str, u32)> {
        let rows = self.dwarf().into_iter().filter_map(|dwarf| dwarf.find_location_range(0, u64::MAX).ok());
        rows.flatten().filter_map(|(address, len, at)| {
            let start = address.checked_sub(self.base)?;
            Some((start..start.checked_add(len).filter(|_| len > 0)?, at.file?, at.line?))
        })
    }

    /// The source of the instruction at `offset`, then each call that it was inlined through. Never empty.
    pub fn sources_at(&self, offset: u64) -> Vec<Source> {
        let mut sources = Vec::new();
        if let Some(Ok(mut frames)) = self.dwarf().map(|it| it.find_frames(self.base.wrapping_add(offset))) {
            while let (Ok(Some(frame)), true) = (frames.next(), sources.len() < MAX_INLINED) {
                let (file, line) = frame.location.map_or((None, None), |at| (at.file.map(shown), at.line));
                let function =
                    frame.function.and_then(|name| Some(demangled(name.raw_name().ok()?.as_bytes())));
                sources.push(Source { function, file, line });
            }
        }
        let mut outermost = sources.pop().unwrap_or_default();
        outermost.function = outermost.function.or_else(|| self.function_at(offset));
        sources.push(outermost);
        sources
    }
}

fn symbol_at(symbols: &[Symbol], offset: u64) -> Option<&Symbol> {
    let after = symbols.partition_point(|(extent, _)| extent.start <= offset);
    symbols[..after].last().filter(|(extent, _)| extent.contains(&offset))
}

fn demangled(name: &[u8]) -> String {
    let name = String::from_utf8_lossy(name);
    // The demangler would take a C name such as `f` for a type.
    shown(&if name.starts_with('_') { addr2line::demangle_auto(name, None) } else { name })
}

fn shown(name: &str) -> String {
    forksrv::printable(&name.as_bytes()[..name.floor_char_boundary(MAX_NAME_LEN)])
}

/// A regular file's path on the host, and its content.
fn read(root: &Root, path: &Path) -> Option<(PathBuf, Mmap)> {
    let on_host = root.find(path)?;
    map_file(&on_host).ok().map(|bytes| (on_host, bytes))
}

fn section<'a>(elf: &Elf, bytes: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let header = elf.section_headers.iter().find(|it| elf.shdr_strtab.get_at(it.sh_name) == Some(name))?;
    bytes.get(header.file_range()?)
}

fn linked_path(link: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(link.split(|&byte| byte == 0).next().unwrap_or_default()))
}

/// Looks where gdb does: by build id, then by `.gnu_debuglink`, whose checksum keeps out another build's file.
fn debug_file(root: &Root, module: &Path, elf: &Elf, bytes: &[u8]) -> Option<(PathBuf, Mmap)> {
    let by_build_id = || {
        let mut notes = elf.iter_note_headers(bytes)?.map_while(Result::ok);
        let id = notes.find(|note| note.n_type == NT_GNU_BUILD_ID && note.name == "GNU")?.desc;
        let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
        let (folder, name) = hex.split_at_checked(2)?;
        read(root, format!("{DEBUG_FOLDER}/.build-id/{folder}/{name}.debug").as_ref())
    };
    let by_link = || {
        let (link, checksum) = section(elf, bytes, ".gnu_debuglink")?.split_last_chunk()?;
        let (name, home) = (linked_path(link).file_name()?, module.parent()?);
        [home.into(), home.join(".debug"), Path::new(DEBUG_FOLDER).join(home.strip_prefix("/").ok()?)]
            .iter()
            .filter_map(|folder| read(root, &folder.join(name)))
            .find(|(_, bytes)| crc32fast::hash(bytes) == u32::from_le_bytes(*checksum))
    };
    by_build_id().or_else(by_link)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_mangled_names_are_demangled() {
        assert_eq!(
            [&b"h"[..], b"Pi", b"_start", b"_Z1hi"].map(super::demangled),
            ["h", "Pi", "_start", "h(int)"]
        );
    }
}
