//! A program does under ptfuzz what it does natively.

use std::collections::HashSet;

use forksrv::{Outcome, Reset, Tracer};

use crate::support::mode::Mode;
use crate::support::run::{DELIVERIES, Run, Subject};
use crate::support::sample::{build, sample};

test_in_every_mode!(
    registers_flags_and_red_zone_survive,
    signals_longjmp_and_exceptions,
    input_by_mapping_seeking_and_stat,
    threads_started_after_the_first_read,
    threads_started_before_the_first_read,
    child_processes,
    an_orphan_does_not_hold_up_the_next_run,
    sigsys_blocked_ignored_or_handled,
    sigsys_in_threads_children_and_after_exec,
    system_calls_reach_the_agent_in_threads_children_and_after_exec,
    every_descriptor_closed,
    much_memory_hardly_written,
);

/// The layout of `struct record` in `machine.c`.
const NAME_BYTES: usize = 32;
const RECORD_BYTES: usize = NAME_BYTES + 65 * 8;

fn word_name(index: usize) -> String {
    const FIRST: &str = "rax rcx rdx rbx rbp rsi rdi r8 r9 r10 r11 r12 r13 r14 r15 rsp flags";
    match index {
        ..17 => FIRST.split(' ').nth(index).unwrap().to_owned(),
        17..49 => format!("xmm{}", (index - 17) / 2),
        _ => format!("-{}(%rsp)", (65 - index) * 8),
    }
}

fn registers_flags_and_red_zone_survive(mode: Mode) {
    for linkage in ["-pie", "-no-pie", "-static"] {
        let subject = Subject::new(build("machine", &["machine.c", "machine.S", linkage]), &["@@"]);
        let expected: Vec<Run> = (0..64).map(|flags| subject.native(&[flags])).collect();
        let mut executor = subject.start(mode);
        // Enough runs for the translator to lay the code out again, with guesses for returns and indirect branches.
        let runs = if mode.tracer == Tracer::Soft && mode.reset == Reset::Snapshot { 640 } else { 64 };
        for (flags, native) in (0..).zip(&expected).cycle().take(runs) {
            let run = Run::of(&mut executor, &[flags]);
            assert_eq!(
                (run.outcome, run.stdout.len()),
                (Outcome::Exited(0), native.stdout.len()),
                "{linkage}"
            );
            for (ours, theirs) in run.stdout.chunks(RECORD_BYTES).zip(native.stdout.chunks(RECORD_BYTES)) {
                let case = String::from_utf8_lossy(&theirs[..NAME_BYTES]).replace('\0', "");
                let [ours, theirs] = [ours, theirs].map(|record| record[NAME_BYTES..].as_chunks::<8>().0);
                for (index, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
                    let [ours, theirs] = [*ours, *theirs].map(u64::from_le_bytes);
                    assert!(
                        ours == theirs,
                        "{linkage}, flags {flags:#x}, case {case}: {} is {ours:#x}, natively {theirs:#x}",
                        word_name(index)
                    );
                }
            }
        }
    }
}

#[test]
fn native_machine_state_depends_on_the_flags_alone() {
    let subject = Subject::new(build("machine", &["machine.c", "machine.S", "-pie"]), &["@@"]);
    let runs = [0, 1, 8, 63, 0].map(|flags| subject.native(&[flags]));
    assert!(runs[0] == runs[4]);
    assert!(!runs[0].stdout.is_empty() && runs[0].stdout.len().is_multiple_of(RECORD_BYTES));
    assert_eq!(runs.iter().map(|run| &run.stdout).collect::<HashSet<_>>().len(), 4);
}

fn signals_longjmp_and_exceptions(mode: Mode) {
    for source in ["flow.c", "exceptions.cpp"] {
        for linkage in ["-pie", "-static"] {
            let subject = Subject::new(build("sample", &[source, linkage]), &["@@"]);
            subject.assert_runs_as_native(mode, &[b"0", b"1 and more", b"2", b"3", b"+", b""]);
        }
    }
}

fn input_by_mapping_seeking_and_stat(mode: Mode) {
    let long: Vec<u8> = (0..200_000u32).map(|index| (index % 251) as u8 + 1).collect();
    let inputs = [&long[..5000], b"short", b"", &long, &long[1..4097], b"x"];
    for arguments in DELIVERIES {
        Subject::new(sample("access"), arguments).assert_runs_as_native(mode, &inputs);
    }
}

/// One makes a worker abort.
const THREAD_INPUTS: &[&[u8]] = &[b"several workers", b"", b"ab!", b"after a crash"];

fn threads_started_after_the_first_read(mode: Mode) {
    Subject::new(sample("threads"), &["@@"]).assert_runs_as_native(mode, THREAD_INPUTS);
}

fn threads_started_before_the_first_read(mode: Mode) {
    let binary = build("threads", &["threads.c", "-DEARLY"]);
    Subject::new(binary, &["@@"]).assert_runs_as_native(mode, THREAD_INPUTS);
}

fn child_processes(mode: Mode) {
    Subject::new(sample("children"), &["@@"])
        .assert_runs_as_native(mode, &[b"fork", b"-", b"vfork", b"shell"]);
}

fn an_orphan_does_not_hold_up_the_next_run(mode: Mode) {
    let subject = Subject::new(sample("children"), &["@@"]);
    let mut executor = subject.start(mode);
    for (input, status) in [("orphan", 0), ("fork", 3), ("orphan", 0), ("-", 0)] {
        assert_eq!(Run::of(&mut executor, input.as_bytes()).outcome, Outcome::Exited(status), "{input}");
    }
}

fn sigsys_blocked_ignored_or_handled(mode: Mode) {
    for early in ["-", "b", "i", "h"] {
        let subject = Subject::new(sample("sigsys"), &["@@"]).env("SIGSYS_EARLY", early);
        subject.assert_runs_as_native(mode, &[b"b", b"-", b"i", b"-", b"h"]);
    }
}

const PLACES: [u8; 5] = *b"-tfes";

fn sigsys_in_threads_children_and_after_exec(mode: Mode) {
    let inputs: Vec<[u8; 2]> = PLACES.iter().flat_map(|&place| b"bih-".map(|way| [way, place])).collect();
    let inputs: Vec<&[u8]> = inputs.iter().map(|input| &input[..]).collect();
    for linkage in ["-pie", "-static"] {
        Subject::new(build("sigsys", &["sigsys.c", linkage]), &["@@"]).assert_runs_as_native(mode, &inputs);
    }
}

/// The kernel ends syscall user dispatch at `clone` and `execve`. Only the agent's random bytes repeat.
fn system_calls_reach_the_agent_in_threads_children_and_after_exec(mode: Mode) {
    let subject = Subject::new(sample("sigsys"), &["@@"]);
    let mut executor = subject.start(mode);
    for input in PLACES.iter().flat_map(|&place| b"b-".map(|way| [way, place, b'r'])) {
        let [first, second] = [(); 2].map(|()| Run::of(&mut executor, &input));
        assert!(first.outcome == Outcome::Exited(0) && !first.stdout.is_empty(), "{}", input.escape_ascii());
        assert_eq!(first, second, "{}", input.escape_ascii());
        assert_ne!(subject.native(&input), subject.native(&input));
    }
}

fn every_descriptor_closed(mode: Mode) {
    for binary in [sample("closer"), build("closer", &["closer.c", "-DEARLY"])] {
        for arguments in DELIVERIES {
            Subject::new(&binary, arguments).assert_runs_as_native(mode, &[b"one", b"another"]);
        }
    }
}

fn much_memory_hardly_written(mode: Mode) {
    Subject::new(sample("ballast"), &["@@"]).assert_runs_as_native(mode, &[b"0", b"1"]);
}
