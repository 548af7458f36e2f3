//! No state survives from one run to the next. `targets/fresh.c` lists the kinds.

use std::fs;
use std::process::Command;

use forksrv::Outcome;
use nix::libc::SIGABRT;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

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
