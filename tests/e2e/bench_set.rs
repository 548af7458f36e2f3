//! Real programs give their native status and output, and one bitmap, under every tracer and reset.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use forksrv::{Native, NativeRun};

use crate::support::command::files_in;
use crate::support::mode::Mode;
use crate::support::run::{AMPLE_TIME, Run, Subject};
use crate::support::sample::succeed;
use crate::support::{coverage, folder, in_checkout};

/// Checks any program over any folder of inputs, such as a campaign's queue:
///
/// `CORPUS=/path/to/queue COMMAND='readelf -a @@' cargo test --test e2e any_corpus -- --ignored`
///
/// `MOST_FILES` takes an even sample of the folder, and `TRACER` leaves the other tracers out.
#[test]
#[ignore = "set CORPUS and COMMAND, and pass --ignored"]
fn any_corpus() {
    let [corpus, command] = ["CORPUS", "COMMAND"].map(|name| env::var(name).expect(name));
    let words = shlex::split(&command).expect("COMMAND is in shell syntax");
    let mut subject = Subject::new(&words[0], &words[1..].iter().map(String::as_str).collect::<Vec<_>>());
    let all = files_in(corpus.as_ref());
    let count = env::var("MOST_FILES").map_or(usize::MAX, |most| most.parse().unwrap()).min(all.len());
    let files: Vec<_> = (0..count).map(|index| all[index * all.len() / count].clone()).collect();
    // Some programs go by the extension, and print the path.
    let extension = all.first().and_then(|file| file.extension());
    let extension = extension.filter(|&first| all.iter().all(|file| file.extension() == Some(first)));
    if let (Some(path), Some(extension)) = (&mut subject.target.input_path, extension) {
        path.set_extension(extension);
    }
    let modes =
        Mode::all().filter(|mode| env::var("TRACER").ok().is_none_or(|only| only == mode.tracer_name()));
    // An input may be a script, or an archive to extract, so the native runs need the sandbox too.
    let native = Native::new(&subject.target).unwrap();
    assert_faithful(&subject, &files, &modes.collect::<Vec<_>>(), |input| {
        let NativeRun { outcome, stdout, stderr, .. } = native.run(input, AMPLE_TIME, true).unwrap();
        Run { outcome, stdout, stderr }
    });
}

/// Whether a program that writes without blocking, as xz does, finds the pipe full is chance.
fn may_fill_pipe(run: &Run) -> bool {
    run.stdout.len().max(run.stderr.len()) > 1 << 16
}

fn assert_faithful(subject: &Subject, files: &[PathBuf], modes: &[Mode], native: impl Fn(&[u8]) -> Run) {
    assert!(!files.is_empty() && !modes.is_empty());
    let inputs: Vec<Vec<u8>> = files.iter().map(|file| fs::read(file).unwrap()).collect();
    let natives: Vec<Run> = inputs.iter().map(|input| native(input)).collect();
    // Digests, because a large corpus's edges would not fit in memory.
    let (hasher, mut first_bitmaps) = (RandomState::new(), vec![None; files.len()]);
    let mut failures = Vec::new();
    for (turn, &mode) in modes.iter().enumerate() {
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
                } else if digest != first_digest && !may_fill_pipe(&natives[index]) {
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
    assert_faithful(&subject, &files_in(&seeds), &Mode::all().collect::<Vec<_>>(), |input| {
        subject.native(input)
    });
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
