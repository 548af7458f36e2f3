//! Compiles the programs in `targets/`.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use goblin::elf::{Elf, program_header::PT_LOAD, sym};

use super::{folder, in_checkout};

/// Among the arguments of [`build`], picks musl as the C library.
pub const MUSL: &str = "-DMUSL";

pub const WITH_SYMBOLS: &str = "unstripped";

/// The stripped build of `targets/NAME.c` with the usual flags.
pub fn sample(name: &str) -> PathBuf {
    build(name, &[&format!("{name}.c")])
}

/// The stripped file `name`, from compiler `arguments` relative to `targets/`. Built once per test process.
pub fn build(name: &str, arguments: &[&str]) -> PathBuf {
    static BUILDS: Mutex<BTreeMap<u64, Arc<OnceLock<PathBuf>>>> = Mutex::new(BTreeMap::new());
    let key = BuildHasherDefault::<DefaultHasher>::default().hash_one((name, arguments));
    let slot = BUILDS.lock().unwrap().entry(key).or_default().clone();
    slot.get_or_init(|| {
        let home = super::workplace().join(format!("samples/{key:016x}"));
        compile(name, arguments, &home);
        home.join(name)
    })
    .clone()
}

fn compile(name: &str, arguments: &[&str], home: &Path) {
    let work = folder();
    let (full, stripped) = (work.path().join(WITH_SYMBOLS), work.path().join(name));
    let compiler = match arguments {
        _ if arguments.contains(&MUSL) => "musl-gcc",
        _ if arguments.iter().any(|argument| argument.ends_with(".cpp")) => "c++",
        _ => "cc",
    };
    let flags = ["-O2", "-pthread", "-U_FORTIFY_SOURCE"];
    succeed(
        Command::new(compiler)
            .current_dir(in_checkout("targets"))
            .args(flags)
            .args(arguments)
            .arg("-o")
            .arg(&full),
    );
    succeed(Command::new("strip").arg(&full).arg("-o").arg(&stripped));
    // By renaming, since another test process may be running the previous build.
    fs::create_dir_all(home).unwrap();
    fs::rename(full, home.join(WITH_SYMBOLS)).unwrap();
    fs::rename(stripped, home.join(name)).unwrap();
}

/// Runs a tool that has to work.
pub fn succeed(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; run scripts/test"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// The module offsets of `main` and of the local symbols that `source` defined in `binary`, by name.
pub fn own_symbols(binary: &Path, source: &str) -> BTreeMap<String, Range<u64>> {
    let bytes = fs::read(binary.with_file_name(WITH_SYMBOLS)).unwrap();
    let elf = Elf::parse(&bytes).unwrap();
    let base = elf.program_headers.iter().find(|header| header.p_type == PT_LOAD).unwrap().p_vaddr & !0xfff;
    let (mut symbols, mut in_source) = (BTreeMap::new(), false);
    for symbol in elf.syms.iter() {
        let name = &elf.strtab[symbol.st_name];
        if symbol.st_type() == sym::STT_FILE {
            in_source = name == source;
        } else if name == "main" || (in_source && symbol.st_bind() == sym::STB_LOCAL) {
            let start = symbol.st_value.wrapping_sub(base);
            symbols.insert(name.to_owned(), start..start.wrapping_add(symbol.st_size));
        }
    }
    symbols
}
