//! Programs that are no tidy parsers run as they do natively, and their crashes are seen and confirmed.
//!
//! Each sample holds several cases; see `targets/cases.h`.

use std::assert_matches;
use std::process::Command;

use forksrv::{Native, Outcome, Reset, SandboxKind, Tracer};
use nix::libc::SIGSEGV;

use crate::support::command::Campaign;
use crate::support::kinds::under;
use crate::support::mode::Mode;
use crate::support::run::{AMPLE_TIME, DELIVERIES, Run, Subject};
use crate::support::sample::{MUSL, build, sample};

test_in_every_mode!(
    threads_and_coroutines,
    other_processes,
    timers_and_signals,
    generated_code,
    plugins,
    static_glibc_and_musl,
    files_and_descriptors,
    stdin_through_stdio,
);

fn cases(subject: &Subject) -> Vec<String> {
    let list = Command::new(&subject.target.program).envs(subject.target.env.clone()).arg("--list").output();
    let names: Vec<_> = String::from_utf8(list.unwrap().stdout).unwrap().lines().map(Into::into).collect();
    assert!(!names.is_empty());
    names
}

/// One executor takes every case in turn: as it is, with a crash, and as it is again.
fn assert_every_case(subject: &Subject, mode: Mode) {
    let natives: Vec<_> =
        cases(subject).into_iter().map(|name| (subject.native(name.as_bytes()), name)).collect();
    subject.tidy();
    let mut executor = subject.start(mode);
    let mut failures = Vec::new();
    for (native, name) in natives {
        assert_matches!(native.outcome, Outcome::Exited(0) | Outcome::Killed(_), "{name}: {native:?}");
        let before = Run::of(&mut executor, name.as_bytes());
        let crash = Run::of(&mut executor, format!("{name}!").as_bytes());
        let after = Run::of(&mut executor, name.as_bytes());
        if crash.outcome != Outcome::Crashed(SIGSEGV) {
            failures.push(format!("{name}!: {:?} {}", crash.outcome, crash.stderr_text()));
        }
        let difference = [before, after].iter().find_map(|run| run.difference_from(&native));
        failures.extend(difference.map(|difference| format!("{name}: {difference}")));
    }
    assert!(failures.is_empty(), "{:?}\n{}", subject.target, failures.join("\n"));
}

fn with_file(name: &str) -> Subject {
    Subject::new(sample(name), &["@@"])
}

fn plugin_host(flags: &[&str]) -> Subject {
    let plugin = |name, answer| build(name, &["plugins.c", "-shared", "-fPIC", answer]);
    Subject::new(build("plugins", &[&["plugins.c", "-ldl"], flags].concat()), &["@@"])
        .env("FIRST", plugin("first.so", "-DANSWER=1"))
        .env("SECOND", plugin("second.so", "-DANSWER=2"))
}

fn threads_and_coroutines(mode: Mode) {
    assert_every_case(&with_file("concurrency"), mode);
}

fn other_processes(mode: Mode) {
    assert_every_case(&with_file("family"), mode);
}

fn timers_and_signals(mode: Mode) {
    assert_every_case(&with_file("interrupts"), mode);
}

fn generated_code(mode: Mode) {
    assert_every_case(&with_file("rewriting"), mode);
}

fn plugins(mode: Mode) {
    assert_every_case(&plugin_host(&[]), mode);
    assert_every_case(&plugin_host(&["-DEARLY"]), mode);
}

fn static_glibc_and_musl(mode: Mode) {
    for source in ["concurrency.c", "family.c", "interrupts.c"] {
        for library in [&[][..], &[MUSL]] {
            let binary = build("static", &[&[source, "-static"], library].concat());
            assert_every_case(&Subject::new(binary, &["@@"]), mode);
        }
    }
}

fn files_and_descriptors(mode: Mode) {
    for arguments in DELIVERIES {
        let mut subject = Subject::new(sample("untidy"), arguments);
        assert_every_case(&subject, mode);
        // The same at the default path, in the scratch directory.
        if subject.target.input_path.take().is_some() {
            let mut executor = subject.start(mode);
            for name in cases(&subject).iter().flat_map(|name| [name, name]) {
                let run = Run::of(&mut executor, name.as_bytes());
                assert!(!matches!(run.outcome, Outcome::Crashed(_)), "{name}: {}", run.stderr_text());
            }
        }
    }
}

fn stdin_through_stdio(mode: Mode) {
    Subject::new(sample("picky"), &[]).assert_runs_as_native(mode, &[b"a long one", b"", b"ok", b"short"]);
}

fn every_sample() -> impl Iterator<Item = Subject> {
    ["concurrency", "family", "interrupts", "rewriting", "untidy"]
        .map(with_file)
        .into_iter()
        .chain([plugin_host(&[])])
}

#[test]
fn native_runs_confirm_every_crash() {
    for subject in every_sample() {
        let native = Native::new(&subject.target).unwrap();
        for name in cases(&subject) {
            let run = native.confirm(format!("{name}!").as_bytes(), AMPLE_TIME).unwrap().run;
            assert_eq!(run.outcome, Outcome::Crashed(SIGSEGV), "{name}: {}", run.stderr.escape_ascii());
        }
    }
}

#[test]
fn the_other_kinds_of_sandbox() {
    for kind in [SandboxKind::Landlock, SandboxKind::None] {
        under(kind, |no_sandbox| {
            for mut subject in every_sample() {
                subject.target.no_sandbox = no_sandbox;
                assert_every_case(&subject, Mode { tracer: Tracer::Soft, reset: Reset::Snapshot });
            }
        });
    }
}

#[test]
fn the_input_gets_the_extension_of_the_seeds() {
    let campaign = Campaign::new(&[]);
    std::fs::write(campaign.seeds().join("seed.pic"), "oa").unwrap();
    campaign.finish(&["--until-crash", "-E", "200000", "-t", "5000"], &sample("picky"), &["@@"]);
    assert!(campaign.finds("crashes")[0].starts_with(b"ok"));
}
