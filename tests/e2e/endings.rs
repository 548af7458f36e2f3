//! Each way for a run to end is reported as what it is, and leaves the executor fit for the next.

use std::time::Duration;

use forksrv::Outcome::{self, Crashed, Exited, Killed, TimedOut};
use nix::libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV, SIGSYS, SIGTERM, SIGTRAP};

use crate::support::mode::Mode;
use crate::support::run::{Run, Subject};
use crate::support::sample::sample;

test_in_every_mode!(fatal_signals, faults_hidden_from_the_exit_status, hangs, the_memory_limit);

const SIGNALS: &[(&str, Outcome)] = &[
    ("segv", Crashed(SIGSEGV)),
    ("wild-call", Crashed(SIGSEGV)),
    ("data-call", Crashed(SIGSEGV)),
    ("code-write", Crashed(SIGSEGV)),
    ("stack", Crashed(SIGSEGV)),
    ("bus", Crashed(SIGBUS)),
    ("fpe", Crashed(SIGFPE)),
    ("ill", Crashed(SIGILL)),
    ("trap", Crashed(SIGTRAP)),
    ("abort", Crashed(SIGABRT)),
    ("sys", Crashed(SIGSYS)),
    ("term", Killed(SIGTERM)),
    ("kill", Killed(SIGKILL)),
];

fn endings() -> Subject {
    Subject::new(sample("endings"), &["@@"])
}

fn assert_outcomes(subject: &Subject, mode: Mode, cases: &[(&str, Outcome)]) {
    let mut executor = subject.start(mode);
    for &(input, expected) in cases.iter().chain(cases) {
        let outcome = match expected {
            TimedOut => executor.run(input.as_bytes(), Duration::from_millis(50)).unwrap(),
            _ => Run::of(&mut executor, input.as_bytes()).outcome,
        };
        assert_eq!(outcome, expected, "{input}");
        assert_eq!(Run::of(&mut executor, b"fine").outcome, Exited(4), "after {input}");
    }
}

#[test]
fn native_endings_are_as_the_table_says() {
    let subject = endings();
    for (input, expected) in SIGNALS.iter().chain(&[("allocate", Exited(0)), ("child", Exited(5))]) {
        assert_eq!(subject.native(input.as_bytes()).outcome, *expected, "{input}");
    }
}

fn fatal_signals(mode: Mode) {
    assert_outcomes(&endings(), mode, SIGNALS);
}

fn faults_hidden_from_the_exit_status(mode: Mode) {
    assert_outcomes(&endings(), mode, &[("handled", Crashed(SIGSEGV)), ("child", Crashed(SIGSEGV))]);
}

fn hangs(mode: Mode) {
    assert_outcomes(&endings(), mode, &[("spin", TimedOut), ("deaf-spin", TimedOut), ("pause", TimedOut)]);
}

fn the_memory_limit(mode: Mode) {
    // The program asks for 512 MB, and exits with 100 if it is refused.
    for (megabytes, status) in [(None, 0), (Some(700), 0), (Some(100), 100)] {
        let mut subject = endings();
        subject.target.memory_limit = megabytes.map(|limit: u64| limit << 20);
        assert_outcomes(&subject, mode, &[("allocate", Exited(status))]);
    }
}
