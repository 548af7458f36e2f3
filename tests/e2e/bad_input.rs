//! What cannot be fuzzed gets a message that names the cause and the way out.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Output;

use crate::support::command::{Campaign, files_in, ptfuzz};
use crate::support::folder;
use crate::support::sample::{WITH_SYMBOLS, build, sample};

const BRIEFLY: &[&str] = &["-E", "100"];

#[track_caller]
fn assert_refused(output: &Output, phrases: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr).to_lowercase();
    assert!(output.status.code().is_some_and(|code| code != 0), "{}: {message}", output.status);
    assert!(!message.contains("panicked"), "{message}");
    for phrase in phrases {
        assert!(message.contains(phrase), "no {phrase:?} in: {message}");
    }
}

fn fuzz(program: &Path) -> Output {
    Campaign::new(&["aaa"]).run(BRIEFLY, program, &["@@"])
}

/// Fuzzes a copy of a good program after `alter` has had its bytes.
fn fuzz_altered(alter: impl FnOnce(&mut Vec<u8>)) -> Output {
    let (home, mut bytes) = (folder(), fs::read(sample("magic")).unwrap());
    alter(&mut bytes);
    let path = home.path().join("altered");
    fs::write(&path, bytes).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    fuzz(&path)
}

#[test]
fn a_missing_program() {
    assert_refused(&fuzz(&folder().path().join("absent")), &["absent", "path"]);
    assert_refused(&fuzz(Path::new("no-such-program")), &["no-such-program", "path"]);
}

#[test]
fn a_script() {
    let output = fuzz_altered(|bytes| *bytes = b"#!/bin/sh\ncat \"$1\"\n".to_vec());
    assert_refused(&output, &["altered", "script", "interpreter"]);
}

#[test]
fn a_32_bit_program() {
    const CLASS: usize = 4;
    assert_refused(&fuzz_altered(|bytes| bytes[CLASS] = 1), &["altered", "32-bit", "64-bit"]);
}

#[test]
fn a_program_for_another_processor() {
    const MACHINE: usize = 18;
    let output = fuzz_altered(|bytes| bytes[MACHINE] = goblin::elf::header::EM_AARCH64 as u8);
    assert_refused(&output, &["altered", "x86-64"]);
}

#[test]
fn a_damaged_program() {
    for length in [40, 100, 2000] {
        assert_refused(&fuzz_altered(|bytes| bytes.truncate(length)), &["altered", "damaged"]);
    }
}

#[test]
fn a_missing_library() {
    let library = build("libgone.so", &["library.c", "-shared", "-fPIC", "-Wl,-soname,libgone.so"]);
    let program = build("modules", &["modules.c", library.to_str().unwrap(), "-ldl"]);
    assert_refused(&fuzz(&program), &["libgone.so", "ld_library_path"]);
}

#[test]
fn a_program_that_never_reads_its_input() {
    for arguments in crate::support::run::DELIVERIES {
        let output = Campaign::new(&["aaa"]).run(BRIEFLY, &sample("usage"), arguments);
        assert_refused(&output, &["input", "@@", "usage: pass --frobnicate"]);
    }
}

#[test]
fn an_input_path_that_the_program_never_opens() {
    let output = Campaign::new(&["aaa"]).run(&["-f", "elsewhere"], &sample("usage"), &["elsewhere"]);
    assert_refused(&output, &["without opening elsewhere", "-f"]);
}

#[test]
fn a_program_that_holds_too_much_when_it_reads_its_input() {
    for (what, limit, name) in
        [("files", 120, "files open"), ("locks", 512, "file locks"), ("wiped", 256, "mappings")]
    {
        let (options, hoarder) = (["-E", "20", "-t", "5000"], sample("hoarder").with_file_name(WITH_SYMBOLS));
        Campaign::new(&["a"]).finish(&options, &hoarder, &[what, &limit.to_string()]);
        let too_many = [what, &(limit + 1).to_string()];
        let output = Campaign::new(&["a"]).run(&options, &hoarder, &too_many);
        assert_refused(&output, &[&format!("more than {limit} {name}"), "--snapshot-at"]);
        Campaign::new(&["a"]).finish(
            &[&options[..], &["--snapshot-at", "main"]].concat(),
            &hoarder,
            &too_many,
        );
    }
}

#[test]
fn seeds_that_all_crash() {
    let output = Campaign::new(&["!", "a!"]).run(BRIEFLY, &sample("threads"), &["@@"]);
    assert_refused(&output, &["seed", "crash", "failed: input.bytes[i] != '!'"]);
}

#[test]
fn seeds_that_all_hang() {
    let output =
        Campaign::new(&["spin", "pause"]).run(&["-E", "100", "-t", "50"], &sample("endings"), &["@@"]);
    assert_refused(&output, &["seed", "-t"]);
}

#[test]
fn an_output_folder_that_holds_something_else() {
    for subfolder in ["", "default"] {
        let campaign = Campaign::new(&["aaa"]);
        let place = campaign.out().join(subfolder);
        let thesis = place.join("thesis.txt");
        fs::create_dir_all(&place).unwrap();
        fs::write(&thesis, "precious").unwrap();

        assert_refused(&campaign.run(BRIEFLY, &sample("magic"), &["@@"]), &["-o"]);
        assert_eq!(fs::read_to_string(&thesis).unwrap(), "precious");
        assert_eq!(files_in(&place), [thesis]);
    }
}

#[test]
fn the_inside_of_an_output_folder() {
    let campaign = Campaign::new(&["aaa"]);
    campaign.finish(BRIEFLY, &sample("magic"), &["@@"]);
    let output = ptfuzz().arg("-o").arg(campaign.out().join("default")).arg(sample("magic")).output();
    assert_refused(&output.unwrap(), &["folder above"]);
}

#[test]
fn a_memory_limit_that_the_libraries_do_not_fit() {
    assert_refused(&Campaign::new(&["aaa"]).run(&["-m", "1"], &sample("magic"), &["@@"]), &["raise -m"]);
}

#[test]
fn an_option_that_only_afl_has() {
    assert_refused(&Campaign::new(&["aaa"]).run(&["-U"], &sample("magic"), &["@@"]), &["-u", "leave it out"]);
}

#[test]
fn a_map_in_the_place_of_an_input_or_the_program() {
    let (campaign, home) = (Campaign::new(&["aaa"]), folder());
    let program = home.path().join("link");
    std::os::unix::fs::symlink(build("overwritten", &["magic.c"]), &program).unwrap();
    for precious in [&campaign.seeds().join("0"), &program] {
        let before = fs::read(precious).unwrap();
        let mut showmap = ptfuzz();
        showmap.args(["showmap", "-C", "-i"]).arg(campaign.seeds()).arg("-o").arg(precious);
        assert_refused(&showmap.arg(&program).output().unwrap(), &["overwrite", "-o"]);
        assert_eq!(fs::read(precious).unwrap(), before);
    }
}
