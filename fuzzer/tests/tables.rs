//! `ptfuzz tables`, run as a user would.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

/// Part of binutils, which linking needs; it keeps most of its code in libraries.
const OBJDUMP: &str = "/usr/bin/objdump";

fn tables(cache: &Path, binary: &Path, options: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ptfuzz"));
    command.env("XDG_CACHE_HOME", cache).arg("tables").arg(binary).args(options).output().unwrap()
}

#[test]
fn the_figures_add_up_and_cover_libraries_but_not_the_runtime() {
    let folder = tempfile::tempdir().unwrap();
    let cold = tables(folder.path(), OBJDUMP.as_ref(), &["--json"]).stdout;
    assert!(folder.path().join("ptfuzz/tables").is_dir());
    assert_eq!(tables(folder.path(), OBJDUMP.as_ref(), &["--json"]).stdout, cold);

    let report: Value = serde_json::from_slice(&cold).unwrap();
    let number = |object: &Value, key| object[key].as_u64().unwrap();
    let modules = report["modules"].as_array().unwrap();
    let covers = |name| modules.iter().any(|module| module["path"].as_str().unwrap().contains(name));
    assert!(covers("libbfd") && !covers("libc.so"));
    let edges = number(&report, "edges");
    assert_eq!(modules.iter().map(|module| number(module, "edges")).sum::<u64>(), edges);
    assert_eq!(["fmul", "fhash", "fsingle"].map(|class| number(&report, class)).iter().sum::<u64>(), edges);
    assert_eq!(number(&report, "map_size"), edges.next_power_of_two().max(65536));

    let text = String::from_utf8(tables(folder.path(), OBJDUMP.as_ref(), &[]).stdout).unwrap();
    assert!(text.contains(&format!("would put {} edges", report["afl_colliding_edges"])), "{text}");
}

#[test]
fn a_hostile_name_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let binary = folder.path().join("a\x1b[2J\u{9b}2J");
    let steers_terminal = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains(['\x1b', '\u{9b}']);
    let missing = tables(folder.path(), &binary, &[]);
    assert!(!missing.status.success() && !steers_terminal(&missing.stderr));

    fs::copy(OBJDUMP, &binary).unwrap();
    let [text, json] = [&[][..], &["--json"]].map(|options| tables(folder.path(), &binary, options));
    assert!(text.status.success() && !steers_terminal(&text.stdout) && !steers_terminal(&json.stdout));
    let report: Value = serde_json::from_slice(&json.stdout).unwrap();
    assert_eq!(report["modules"][0]["path"], binary.to_str().unwrap());
}
