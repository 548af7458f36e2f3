//! No state survives from one run to the next. `targets/fresh.c` lists the kinds.

use std::fs;
use std::process::Command;

use forksrv::{Outcome, Reset};
use nix::libc::SIGABRT;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use crate::support::daemons::has_namespaces;
use crate::support::folder;
use crate::support::mode::Mode;
use crate::support::run::{DELIVERIES, Run, Subject};
use crate::support::sample::sample;

test_in_every_mode!(no_single_state_survives, no_mixture_of_states_survives);

/// Each state's name, with the input byte that dirties it.
fn states() -> Vec<(u8, String)> {
    let list = Command::new(sample("fresh")).arg("--list").output().unwrap().stdout;
    let states: Vec<_> =
        (0..=u8::MAX).zip(String::from_utf8(list).unwrap().lines().map(Into::into)).collect();
    assert!(!states.is_empty());
    states
}

/// The program, and the host's folder that it works on.
fn fresh(arguments: &[&str]) -> (Subject, TempDir) {
    let host = folder();
    for name in ["changed", "deleted"] {
        fs::write(host.path().join(name), "original").unwrap();
    }
    (Subject::new(sample("fresh"), arguments).env("FRESH_FOLDER", host.path()), host)
}

#[test]
fn native_runs_pass_every_check_once_and_fail_it_twice() {
    for (byte, name) in states() {
        let (subject, _host) = fresh(&["@@"]);
        let once = subject.native(&[byte]);
        assert_eq!(once.outcome, Outcome::Exited(1), "{name}: {}", once.stderr_text());

        let (subject, _host) = fresh(&["@@"]);
        let twice = subject.env("FRESH_TWICE", "1").native(&[byte]);
        assert_eq!(twice.outcome, Outcome::Crashed(SIGABRT), "{name}");
        assert!(twice.stderr_text().contains(&format!("survived: {name}\n")), "{name}");
    }
}

#[test]
fn native_checks_do_not_trip_each_other() {
    for arguments in DELIVERIES {
        let (subject, _host) = fresh(arguments);
        assert_eq!(subject.env("FRESH_TWICE", "1").native(b"").outcome, Outcome::Exited(0));

        let (subject, _host) = fresh(arguments);
        let all: Vec<u8> = states().into_iter().map(|(byte, _)| byte).collect();
        let run = subject.native(&all);
        assert_eq!(run.outcome, Outcome::Exited(all.len() as u8), "{}", run.stderr_text());
    }
}

fn no_single_state_survives(mode: Mode) {
    let mut failures = Vec::new();
    for arguments in DELIVERIES {
        let (subject, _host) = fresh(arguments);
        let mut running = None;
        for (byte, name) in states() {
            let executor = running.get_or_insert_with(|| subject.start(mode));
            let failure = [&[byte][..], &[byte], &[]].into_iter().find_map(|input| {
                Some(Run::of(executor, input)).filter(|run| run.outcome != Outcome::Exited(input.len() as u8))
            });
            assert_eq!(executor.reset(), mode.reset, "after {name}");
            if let Some(run) = failure {
                failures.push(format!("{name} {arguments:?}: {:?} {:?}", run.outcome, run.stderr_text()));
                // A new start keeps this failure from being blamed on the states after it.
                running = None;
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// The quiet spells are long enough for written pages to drop out of the set that is always restored.
fn no_mixture_of_states_survives(mode: Mode) {
    let (states, (subject, _host)) = (states(), fresh(&["@@"]));
    let mut executor = subject.start(mode);
    let mut random = StdRng::seed_from_u64(1);
    for share in [1.0, 0.05, 0.0, 0.3, 0.0, 0.01] {
        for _ in 0..if share < 0.1 { 300 } else { 20 } {
            let input: Vec<u8> =
                states.iter().map(|(byte, _)| *byte).filter(|_| random.random_bool(share)).collect();
            let run = Run::of(&mut executor, &input);
            assert_eq!(run.outcome, Outcome::Exited(input.len() as u8), "{input:?}: {}", run.stderr_text());
        }
    }
}

#[test]
fn what_outlives_a_worker_costs_a_new_start() {
    if !has_namespaces() {
        return;
    }
    let subject = Subject::new(sample("lasting"), &[]);
    for input in *b"suqmvf" {
        let mut executor = subject.start(Mode::USUAL);
        for _ in 0..3 {
            let run = Run::of(&mut executor, &[input]);
            assert_eq!(run.outcome, Outcome::Exited(0), "{}", run.stderr_text());
        }
        let obstacle = executor.restores().main_obstacle().unwrap();
        assert_eq!(obstacle.starts_with("restart"), input != b'u', "{obstacle}");
    }
}

/// A worker that restores itself remembers what paths have led to, and one that is forked does not.
#[test]
fn files_are_found_as_in_a_new_process_whatever_earlier_runs_did() {
    let host = folder();
    fs::write(host.path().join("file"), "0123456789").unwrap();
    std::os::unix::fs::symlink("absent", host.path().join("link")).unwrap();
    let subject = Subject::new(sample("lookups"), &[]).env("FOLDER", host.path());
    let mut forking = subject.start(Mode { reset: Reset::Fork, ..Mode::USUAL });
    let mut random = StdRng::seed_from_u64(2);
    // A worker stops keeping files after a few changes, so each kind gets a new one.
    for disturbance in *b"rdflnCWU" {
        let mut restoring = subject.start(Mode::USUAL);
        for _ in 0..40 {
            let mut letter = || *b"rrkeasp".get(random.random_range(0..8)).unwrap_or(&disturbance);
            let input = [(); 6].map(|()| letter());
            let (ours, fresh) = (Run::of(&mut restoring, &input), Run::of(&mut forking, &input));
            assert_eq!(fresh.outcome, Outcome::Exited(0), "{}", fresh.stderr_text());
            assert_eq!(ours.difference_from(&fresh), None, "{}", input.escape_ascii());
        }
    }
}
