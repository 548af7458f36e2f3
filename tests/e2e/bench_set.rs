//! Real programs give their native status and output, and one bitmap, under every tracer and reset.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::support::command::files_in;
use crate::support::mode::Mode;
use crate::support::run::{Run, Subject};
use crate::support::sample::succeed;
use crate::support::{coverage, folder, in_checkout};

/// Checks any program over any folder of inputs, such as a campaign's queue:
///
/// `CORPUS=/path/to/queue COMMAND='readelf -a @@' cargo test --test e2e any_corpus -- --ignored`
#[test]
#[ignore = "set CORPUS and COMMAND, and pass --ignored"]
fn any_corpus() {
    let [corpus, command] = ["CORPUS", "COMMAND"].map(|name| env::var(name).expect(name));
    let words: Vec<&str> = command.split_whitespace().collect();
    assert_faithful(&Subject::new(words[0], &words[1..]), &files_in(corpus.as_ref()));
}

fn assert_faithful(subject: &Subject, files: &[PathBuf]) {
    assert!(!files.is_empty());
    let inputs: Vec<Vec<u8>> = files.iter().map(|file| fs::read(file).unwrap()).collect();
    let natives: Vec<Run> = inputs.iter().map(|input| subject.native(input)).collect();
    // Digests, because a large corpus's edges would not fit in memory.
    let (hasher, mut first_bitmaps) = (RandomState::new(), vec![None; files.len()]);
    let mut failures = Vec::new();
    for (turn, mode) in Mode::all().enumerate() {
        let mut executor = subject.start(mode);
        // Alternating the order shows up a result that depends on the run before.
        let mut order: Vec<usize> = (0..files.len()).collect();
        if turn % 2 == 1 {
            order.reverse();
        }
        for index in order {
            let mut difference = Run::of(&mut executor, &inputs[index]).difference_from(&natives[index]);
            if mode.has_coverage() {
                let edges = coverage::last_run(&executor);
                let digest = hasher.hash_one(&edges);
                let (first_mode, first_digest) = *first_bitmaps[index].get_or_insert((mode, digest));
                if edges.is_empty() {
                    difference.get_or_insert("no coverage".to_owned());
                } else if digest != first_digest {
                    difference.get_or_insert(format!("the bitmap is not that of {first_mode}"));
                }
            }
            failures.extend(difference.map(|text| format!("{mode}, {}: {text}", files[index].display())));
        }
    }
    let shown = &failures[..failures.len().min(30)];
    assert!(failures.is_empty(), "{} runs differ, among them:\n{}", failures.len(), shown.join("\n"));
}

/// Checks the installed program on the benchmark's seeds, whole and damaged.
fn check(name: &str, arguments: &[&str]) {
    let program = Path::new("/usr/bin").join(name);
    if !program.exists() {
        // Unlike `eprintln!`, this gets past the capture of the test harness.
        let _ = writeln!(io::stderr(), "SKIPPED: {name} is not installed; scripts/test installs it");
        return;
    }
    let work = folder();
    let mut bench = Command::new(in_checkout("scripts/bench"));
    succeed(bench.args(["--seeds-only", "--programs", name, "--work"]).arg(work.path()));

    let (subject, seeds) = (Subject::new(program, arguments), work.path().join("seeds").join(name));
    for seed in files_in(&seeds) {
        let mut bytes = fs::read(&seed).unwrap();
        let native = subject.native(&bytes);
        assert_eq!(native.outcome, forksrv::Outcome::Exited(0), "{seed:?}: {}", native.stderr_text());

        let middle = bytes.len() / 2;
        fs::write(seed.with_extension("cut"), &bytes[..middle]).unwrap();
        bytes[middle] ^= 0x55;
        fs::write(seed.with_extension("flipped"), bytes).unwrap();
    }
    fs::write(seeds.join("empty"), "").unwrap();
    assert_faithful(&subject, &files_in(&seeds));
}

#[test]
fn readelf() {
    check("readelf", &["-a", "@@"]);
}

#[test]
fn xmllint() {
    check("xmllint", &["--noout", "@@"]);
}

#[test]
fn djpeg() {
    check("djpeg", &["@@"]);
}

#[test]
fn jq() {
    check("jq", &[".", "@@"]);
}

#[test]
fn tcpdump() {
    check("tcpdump", &["-nr", "@@"]);
}
