//! A target that attacks its surroundings or takes too much costs one run. See `targets/unruly.c`.

use std::assert_matches;
use std::time::Duration;

use forksrv::Outcome::{self, Crashed, Exited, Killed, TimedOut};
use forksrv::{Executor, Native, Reset, SandboxKind, Tracer};
use nix::libc::{SIGKILL, SIGSEGV, SIGTERM};
use nix::sys::signal::{Signal, kill};

use crate::support::coverage::last_run;
use crate::support::kinds::{KINDS, under};
use crate::support::mode::Mode;
use crate::support::processes::{MARK, marked};
use crate::support::run::{AMPLE_TIME, Run, Subject};
use crate::support::sample::{build, sample};

test_in_every_mode!(
    signals_for_its_parent_and_group,
    leftovers_end_with_the_run,
    a_killed_server_is_replaced,
    scribbles
);

const USUAL: Mode = Mode { tracer: Tracer::Soft, reset: Reset::Snapshot };
const BRIEFLY: Duration = Duration::from_millis(100);

fn unruly() -> Subject {
    let subject = Subject::new(sample("unruly"), &["@@"]);
    let mark = subject.input_path();
    subject.env(MARK, mark)
}

#[track_caller]
fn assert_is_fit(executor: &mut Executor, after: &str) {
    let run = Run::of(executor, b"nothing");
    assert_eq!((run.outcome, &run.stdout[..]), (Exited(0), &b"fine\n"[..]), "after {after}");
}

#[track_caller]
fn assert_costs_one_run(executor: &mut Executor, input: &str, expected: Outcome) {
    let limit = if expected == TimedOut { BRIEFLY } else { AMPLE_TIME };
    assert_eq!(executor.run(input.as_bytes(), limit).unwrap(), expected, "{input}");
    assert_is_fit(executor, input);
}

fn assert_signals_stay_inside(subject: &Subject, mode: Mode) {
    let executor = &mut subject.start(mode);
    assert_costs_one_run(executor, "killing_its_parent", Exited(0));
    assert_costs_one_run(executor, "killing_its_parent!", Crashed(SIGSEGV));
    assert_costs_one_run(executor, "killing_its_group", Killed(SIGKILL));
    assert_costs_one_run(executor, "terminating_its_group", Killed(SIGTERM));
    assert_costs_one_run(executor, "stopping", TimedOut);
}

fn signals_for_its_parent_and_group(mode: Mode) {
    assert_signals_stay_inside(&unruly(), mode);
}

fn assert_leftovers_end(subject: &Subject, mode: Mode) {
    let mut executor = subject.start(mode);
    let count = || marked(&subject.input_path()).len();
    let at_rest = count();
    assert_costs_one_run(&mut executor, "leaving_children", Exited(0));
    assert_eq!(count(), at_rest);
    let outcome = executor.run(b"leaving_a_busy_child", BRIEFLY).unwrap();
    assert_matches!(outcome, Exited(0) | TimedOut);
    assert_eq!(count(), at_rest);
    assert_is_fit(&mut executor, "a busy child");
    drop(executor);
    assert!(at_rest > 0 && count() == 0);
}

fn leftovers_end_with_the_run(mode: Mode) {
    assert_leftovers_end(&unruly(), mode);
}

fn a_killed_server_is_replaced(mode: Mode) {
    let subject = unruly();
    let mut executor = subject.start(mode);
    assert_is_fit(&mut executor, "the start");
    // The server and its worker, as the kernel might pick them when memory runs out.
    for (pid, _) in marked(&subject.input_path()) {
        let _ = kill(pid, Signal::SIGKILL);
    }
    assert_costs_one_run(&mut executor, "nothing", Killed(SIGKILL));
}

fn scribbles(mode: Mode) {
    let mut executor = unruly().start(mode);
    assert_is_fit(&mut executor, "the start");
    let edges = last_run(&executor);
    for byte in [0, 1, 255] {
        for area in 0.. {
            let input = format!("scribbling {area} {byte}");
            // Translating this far does not count against the limit, but a busy machine does.
            if executor.run(input.as_bytes(), 3 * BRIEFLY).unwrap() == Exited(2) {
                assert!(area >= 5, "only {area} areas were found");
                break;
            }
            assert!(area < 50);
            assert_is_fit(&mut executor, &input);
            assert_eq!(last_run(&executor), edges, "after {input}");
        }
    }
}

#[test]
fn greed_is_bounded_in_every_kind_of_sandbox() {
    for kind in KINDS {
        under(kind, |no_sandbox| {
            let mut subject = unruly();
            (subject.target.no_sandbox, subject.target.resident_limit) = (no_sandbox, Some(100 << 20));
            let executor = &mut subject.start(USUAL);
            assert_costs_one_run(executor, "reserving_memory", Exited(0));
            for input in ["taking_memory", "filling_a_nameless_file", "taking_process_ids"] {
                assert_costs_one_run(executor, input, Killed(SIGKILL));
            }
            let has_own_disk = kind == SandboxKind::Namespaces;
            assert_costs_one_run(
                executor,
                "filling_the_disk",
                if has_own_disk { Exited(0) } else { Killed(SIGKILL) },
            );

            let run = Native::new(&subject.target).unwrap().run(b"taking_memory", AMPLE_TIME, false).unwrap();
            assert_eq!(run.outcome, Killed(SIGKILL));
        });
    }
}

#[test]
fn signals_and_leftovers_without_namespaces() {
    for kind in [SandboxKind::Landlock, SandboxKind::None] {
        under(kind, |no_sandbox| {
            let mut subject = unruly();
            subject.target.no_sandbox = no_sandbox;
            assert_signals_stay_inside(&subject, USUAL);
            assert_leftovers_end(&subject, USUAL);
        });
    }
}

#[test]
fn a_sanitizer_does_not_notice_the_bounds() {
    let subject = Subject::new(build("endings", &["endings.c", "-fsanitize=address"]), &["@@"]);
    let mut executor = subject.start(USUAL);
    // Long enough for the watch to look.
    assert_eq!(executor.run(b"spin", 2 * BRIEFLY).unwrap(), TimedOut);
    assert_eq!(Run::of(&mut executor, b"allocate").outcome, Exited(0));
}
