//! A file that cannot be fuzzed gets a message that says what it is.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use forksrv::Program;

use crate::support::{compile, target, temporary};

const MAIN: &str = "int main(void) { return puts(\"hello\") < 0; }";

fn assert_refused(path: impl AsRef<Path>, expected: &str) {
    let message = Program::resolve(&target(path.as_ref(), &[])).unwrap_err().to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

#[test]
fn each_kind_of_executable_is_accepted() {
    let directory = temporary();
    for flag in ["-pie", "-no-pie", "-static", "-static-pie"] {
        let path = compile(directory.path(), "program", MAIN, &["-fPIE", flag]);
        assert_eq!(Program::resolve(&target(&path, &[])).unwrap().path(), path.canonicalize().unwrap());
    }
    assert!(Program::resolve(&target("sh", &[])).unwrap().path().is_absolute());
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let directory = temporary();
    let build = |flags| compile(directory.path(), "built", MAIN, flags);
    assert_refused(directory.path().join("absent\x1b"), "absent\\u{1b} does not exist");
    assert_refused("no-such-program", "not in PATH");
    assert_refused(&directory, "is a directory");
    assert_refused("/dev/null", "not a regular file");
    assert_refused(build(&["-shared", "-fPIC"]), "is a shared library");
    assert_refused(build(&["-c"]), "is an object file");
    assert_refused(build(&["-Wl,--dynamic-linker=/lib/absent.so"]), "needs the loader /lib/absent.so");

    let good = fs::read(build(&[])).unwrap();
    let patched = |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
    let path = directory.path().join("file");
    for (content, mode, expected) in [
        (good.clone(), 0o644, "chmod +x"),
        (b"#! /usr/bin/env python3\nprint()".to_vec(), 0o755, "script for /usr/bin/env python3;"),
        (Vec::new(), 0o755, "not an ELF file"),
        (patched(4, &[1]), 0o755, "32-bit"),
        (patched(18, &[183]), 0o755, "another processor (AARCH64)"),
        (patched(24, &[0xff; 8]), 0o755, "entry point"),
        (patched(32, &[0xff; 8]), 0o755, "damaged"),
        (good[..20].to_vec(), 0o755, "cut short"),
        (good[..3000].to_vec(), 0o755, "cut short"),
    ] {
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        assert_refused(&path, expected);
    }
}

#[test]
fn no_damage_to_the_headers_makes_the_check_panic() {
    let directory = temporary();
    let path = compile(directory.path(), "program", MAIN, &[]);
    let good = fs::read(&path).unwrap();
    let refused = (0..800).step_by(4).filter(|&at| {
        fs::write(&path, [&good[..at], &[0xff; 8], &good[at + 8..]].concat()).unwrap();
        Program::resolve(&target(&path, &[])).is_err()
    });
    assert!(refused.count() > 10);
}
