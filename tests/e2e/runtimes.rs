//! What a program sets up before it reads its input neither slows its runs nor makes them differ.

use forksrv::{Outcome, Reset};

use crate::support::mode::Mode;
use crate::support::run::{Run, Subject};
use crate::support::sample::sample;

test_in_every_mode!(an_event_loop_needs_no_restart, each_start_reads_the_same_cycle_counter);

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
