//! The search for libraries, against the loader's own.

use std::assert_matches;
use std::fs;
use std::path::{Path, PathBuf};

use collafl_tables::{Error, is_runtime_library, needed_libraries};

use crate::{Scratch, tool};

fn covered(libraries: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    libraries.into_iter().filter(|library| !is_runtime_library(library)).collect()
}

fn by_loader(program: &Path) -> Vec<PathBuf> {
    let listing = tool("ldd", program);
    let paths = listing.lines().filter_map(|line| line.split_once(" => ")?.1.split(' ').next());
    covered(paths.map(|path| fs::canonicalize(path).unwrap()))
}

#[test]
fn a_system_program_s_libraries_are_the_loader_s() {
    let objdump = Path::new("/usr/bin/objdump");
    assert!(!by_loader(objdump).is_empty());
    assert_eq!(covered(needed_libraries(objdump).unwrap()), by_loader(objdump));
}

#[test]
fn an_rpath_is_inherited_and_a_run_path_is_not() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("lib")).unwrap();
    scratch.compile("lib/libinner.so", "int inner() { return 0; }", "gcc -shared -fPIC");
    scratch.compile(
        "lib/libouter.so",
        "int inner(); int outer() { return inner(); }",
        "gcc -shared -fPIC -Llib -linner",
    );
    let link = |tags: &str| {
        let command = format!("gcc -Llib -louter -Wl,-rpath-link,lib,-rpath,$ORIGIN/lib,{tags}");
        scratch.compile("program", "int outer(); int main() { return outer(); }", &command)
    };

    let program = link("--disable-new-dtags");
    assert_eq!(by_loader(&program).len(), 2);
    assert_eq!(covered(needed_libraries(&program).unwrap()), by_loader(&program));

    let program = link("--enable-new-dtags");
    assert!(tool("ldd", &program).contains("libinner.so => not found"));
    let error = needed_libraries(&program).unwrap_err();
    assert_matches!(&error, Error::MissingLibrary { name, .. } if name == "libinner.so");
}

#[test]
fn only_the_runtime_s_own_names_count_as_runtime() {
    for name in
        ["/lib/libc.so.6", "libstdc++.so.6.0.30", "ld-linux-x86-64.so.2", "libclang_rt.asan-x86_64.so"]
    {
        assert!(is_runtime_library(Path::new(name)), "{name}");
    }
    for name in ["libc-2.31.so", "libm-2.28.so", "libpthread-2.17.so", "ld-2.31.so"] {
        assert!(is_runtime_library(Path::new(name)), "{name}");
    }
    for name in [
        "ld",
        "libglib-2.0.so.0",
        "libcap.so.2",
        "libmagic.so.1",
        "libc-client.so.2007e",
        "/libc.so.6/libz.so.1",
    ] {
        assert!(!is_runtime_library(Path::new(name)), "{name}");
    }
}
