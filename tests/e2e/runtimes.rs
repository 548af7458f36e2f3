//! What a program sets up before it reads its input neither slows its runs nor makes them differ.

use forksrv::{Outcome, Reset};

use crate::support::mode::Mode;
use crate::support::run::{Run, Subject};
use crate::support::sample::sample;

test_in_every_mode!(
    an_event_loop_needs_no_restart,
    each_start_reads_the_same_cycle_counter,
    a_helper_that_has_ended_is_part_of_the_start,
    a_helper_that_matters_is_part_of_each_run
);

fn an_event_loop_needs_no_restart(mode: Mode) {
    let subject = Subject::new(sample("event_loop"), &["@@"]);
    assert_eq!(subject.native(b"").outcome, Outcome::Exited(0));
    let mut executor = subject.start(mode);
    for _ in 0..3 {
        let run = Run::of(&mut executor, b"");
        assert_eq!(run.outcome, Outcome::Exited(0), "{}", run.stderr_text());
    }
    let expected = (mode.reset == Reset::Fork).then_some("--reset fork");
    assert_eq!(executor.restores().main_obstacle().as_deref(), expected);
}

fn each_start_reads_the_same_cycle_counter(mode: Mode) {
    let subject = Subject::new(sample("event_loop"), &["@@"]);
    assert_ne!(subject.native(b"seed"), subject.native(b"seed"));
    let [first, second] = [(); 2].map(|()| Run::of(&mut subject.start(mode), b"seed"));
    assert!(!first.stdout.is_empty() && first == second, "{first:?} {second:?}");
}

fn with_helper(command: &str) -> Subject {
    Subject::new(sample("early_helper"), &["@@"]).env("HELPER", command)
}

fn a_helper_that_has_ended_is_part_of_the_start(mode: Mode) {
    let subject = with_helper("uname | cat");
    subject.assert_runs_as_native(mode, &[b"a", b"b"]);
    let mut executor = subject.start(mode);
    Run::of(&mut executor, b"a");
    let expected = (mode.reset == Reset::Fork).then_some("--reset fork");
    assert_eq!(executor.restores().main_obstacle().as_deref(), expected);
}

fn a_helper_that_matters_is_part_of_each_run(mode: Mode) {
    for subject in [with_helper("cat $INPUT"), with_helper("uname").env("LINGER", "1")] {
        subject.assert_runs_as_native(mode, &[b"a", b"b"]);
    }
}
