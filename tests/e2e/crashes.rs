//! What counts as a crash. The executor, with and without the observer, and the native runner must agree.

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::Command;

use forksrv::Outcome::{self, Crashed, Exited, Killed};
use forksrv::{Config, Executor, Native, Reset, Target};
use nix::libc::{SIGABRT, SIGPIPE, SIGSEGV};
use tempfile::TempDir;

use crate::support::command::{Campaign, files_in};
use crate::support::mode::Mode;
use crate::support::run::AMPLE_TIME;
use crate::support::sample::{build, sample, succeed};
use crate::support::{folder, in_checkout, skip};

const SEGV: Outcome = Crashed(SIGSEGV);

fn target(program: PathBuf) -> Target {
    Target { program: program.into(), ..Target::default() }
}

/// Output is discarded, as in a campaign. Gives the number of places at which the native runs crashed.
#[track_caller]
fn assert_outcomes(target: &Target, cases: &[(&str, Outcome)]) -> usize {
    let (native, mut places) = (Native::new(target).unwrap(), HashSet::new());
    for (input, expected) in cases {
        let run = native.run(input.as_bytes(), AMPLE_TIME, true).unwrap();
        assert_eq!(run.outcome, *expected, "natively, {input}: {}", String::from_utf8_lossy(&run.stderr));
        places.extend(run.fault);
    }
    for mode in Mode::all() {
        let (tracer, reset, no_observer) = (Some(mode.tracer), Some(mode.reset), mode.reset == Reset::Fork);
        let config = Config { target: target.clone(), tracer, reset, no_observer, ..Config::default() };
        let mut executor = Executor::start(&config).unwrap_or_else(|error| panic!("{mode}: {error}"));
        for (input, expected) in cases.iter().chain(cases) {
            assert_eq!(executor.run(input.as_bytes(), AMPLE_TIME).unwrap(), *expected, "{mode}, {input}");
        }
    }
    places.len()
}

/// Builds a sample with a compiler that the machine may lack, whose last option is `-o`.
pub fn build_with(command: &str) -> Option<(TempDir, Target)> {
    let (work, words) = (folder(), command.split(' ').collect::<Vec<_>>());
    let (program, (source, words)) = (work.path().join("sample"), words.split_last().unwrap());
    let mut compiler = Command::new(words[0]);
    compiler.current_dir(in_checkout("targets")).args(&words[1..]).arg(&program).arg(source);
    let output = compiler.output().inspect_err(|why| skip(&format!("{command}: {why}"))).ok()?;
    assert!(output.status.success(), "{}; run scripts/test", String::from_utf8_lossy(&output.stderr));
    Some((work, target(program)))
}

#[test]
fn a_fault_counts_in_any_thread_or_process() {
    let inputs = [
        "fault",
        "block fault",
        "thread-fault",
        "block thread-fault",
        "child fault",
        "child block thread-fault",
        "child exec-fault",
        "ignore-children child fault",
        "orphan fault",
        "orphan sleep exec-fault",
        "orphan child orphan sleep fault",
    ];
    let mut cases: Vec<_> = inputs.map(|input| (input, SEGV)).into();
    cases.extend([("", Exited(3)), ("orphan sleep", Exited(3))]);
    assert_eq!(assert_outcomes(&target(sample("faults")), &cases), 1);
}

#[test]
fn a_stack_overflow_counts() {
    let inputs = ["overflow", "thread-overflow", "handler-exits overflow", "handler-raises overflow"];
    assert_outcomes(&target(sample("faults")), &inputs.map(|input| (input, SEGV)));
}

#[test]
fn a_handler_that_ends_the_process_hides_nothing() {
    let handlers = ["exits", "raises", "aborts", "kills", "unmasks"];
    let inputs = handlers.map(|how| ["", "child "].map(|place| format!("{place}handler-{how} fault")));
    let cases: Vec<_> = inputs.as_flattened().iter().map(|input| (input.as_str(), SEGV)).collect();
    assert_eq!(assert_outcomes(&target(sample("faults")), &cases), 1);
}

#[test]
fn a_fault_that_the_program_recovers_from_is_none() {
    let inputs = [
        "handler-unguards fault deep-exit",
        "handler-unguards thread-fault buffer-exit",
        "handler-jumps try try",
        "handler-jumps try deep-exit",
        "handler-jumps try buffer-exit",
        "handler-jumps try-quietly deep-exit",
        "handler-jumps-stacks try buffer-exit",
        "child handler-jumps try deep-exit",
        "probe-cpu buffer-exit",
    ];
    let mut cases: Vec<_> = inputs.map(|input| (input, Exited(3))).into();
    cases.push(("handler-jumps try handler-exits fault", SEGV));
    assert_outcomes(&target(sample("faults")), &cases);
}

#[test]
fn a_program_may_lock_itself_in_before_it_crashes() {
    assert_outcomes(
        &target(sample("faults")),
        &[("strict-prctl fault", SEGV), ("probe-seccomp strict-seccomp fault", SEGV)],
    );
}

#[test]
fn an_exit_status_counts_only_when_it_is_named() {
    let mut target = target(sample("faults"));
    let mut cases = [
        ("exit-86", Exited(86)),
        ("exit-23", Exited(23)),
        ("quote-rust", Exited(101)),
        ("quote-go", Exited(2)),
        ("child exit-86", Exited(3)),
        ("broken-pipe", Killed(SIGPIPE)),
    ];
    assert_outcomes(&target, &cases);
    (target.crash_exit_code, cases[0].1) = (Some(86), Crashed(0));
    assert_outcomes(&target, &cases);
}

pub const RUST_SAMPLE: &str = "rustc -O -Cstrip=symbols -o panics.rs";

#[test]
fn a_rust_panic_counts_when_it_ends_the_process() {
    let built_by_root = Some(in_checkout("targets/panics.built")).filter(|path| path.exists());
    let built = built_by_root.map(|path| (folder(), target(path))).or_else(|| build_with(RUST_SAMPLE));
    let Some((_work, target)) = built else { return };
    let [index, long, thread] = ["index", "long", "thread"].map(|input| (input, Crashed(0)));
    let cases = [index, long, thread, ("caught", Exited(0)), ("exit", Exited(101))];
    assert_eq!(assert_outcomes(&target, &cases), 3);
    let in_library = ["allocate", "allocate again", "reserve bytes", "reserve words"];
    assert_eq!(assert_outcomes(&target, &in_library.map(|input| (input, Crashed(0)))), 3);

    let campaign = Campaign::new(&["a", "index"]);
    let mut command = campaign.command(&["-E", "1", "-t", "5000"], target.program.as_ref(), &[]);
    succeed(command.env("RUST_BACKTRACE", "1"));
    let report = std::fs::read_to_string(&files_in(&campaign.out().join("default/reports"))[0]).unwrap();
    assert!(report.contains("panicked at") && !report.contains("stack backtrace"), "{report}");
}

#[test]
fn a_go_panic_counts_when_it_ends_the_process() {
    let Some((_work, target)) = build_with("go build -ldflags=-s -o panics.go") else { return };
    let [index, nil, fatal] = ["index", "nil", "fatal"].map(|input| (input, Crashed(0)));
    assert_eq!(assert_outcomes(&target, &[index, nil, fatal, ("caught", Exited(0)), ("exit", Exited(2))]), 3);
    let misuse = Native::new(&target).unwrap().run(b"misuse", AMPLE_TIME, true).unwrap().bug().unwrap();
    assert!(misuse.0.contains("panics.go:"), "the caller of encoding/binary is to blame: {misuse}");
}

#[test]
fn bugs_that_all_abort_have_a_place_each_whatever_the_path() {
    let inputs = ["b0", "b1", "c0", "c1", "d0", "d1", "e0", "e1", "f0", "f1", "g0", "g1"];
    for program in [sample("bugs"), build("bugs", &["bugs.c", "-static"])] {
        assert_eq!(assert_outcomes(&target(program), &inputs.map(|input| (input, Crashed(SIGABRT)))), 6);
    }
}

const HEAP_OVERFLOWS: [(&str, Outcome); 4] =
    [("j0", Crashed(SIGABRT)), ("j1", Crashed(SIGABRT)), ("k0", Crashed(SIGABRT)), ("", Exited(0))];

#[test]
fn reports_of_gccs_sanitizers_count() {
    let address = target(build("bugs", &["bugs.c", "-fsanitize=address"]));
    assert_eq!(assert_outcomes(&address, &HEAP_OVERFLOWS), 2);
    let undefined = target(build("bugs", &["bugs.c", "-fsanitize=undefined"]));
    assert_outcomes(&undefined, &[("l0", Crashed(SIGABRT)), ("", Exited(0))]);
}

#[test]
fn reports_of_clangs_sanitizers_count() {
    let Some((_work, address)) = build_with("clang -O1 -s -fsanitize=address -o bugs.c") else { return };
    assert_eq!(assert_outcomes(&address, &HEAP_OVERFLOWS), 2);
    let Some((_work, memory)) = build_with("clang -O0 -s -fsanitize=memory -o bugs.c") else { return };
    assert_outcomes(&memory, &[("m0", Crashed(SIGABRT)), ("", Exited(0))]);
}

#[test]
fn a_sanitizer_that_has_lost_its_options_and_merely_exits_counts() {
    let args = vec!["-i".into(), build("bugs", &["bugs.c", "-fsanitize=address"]).into()];
    let mut target = Target { args, ..target("env".into()) };
    target.args.insert(1, "ASAN_OPTIONS=detect_leaks=0:symbolize=0".into());
    assert_outcomes(&target, &[("j0", Crashed(0)), ("", Exited(0))]);
}
