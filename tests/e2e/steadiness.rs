//! Equal inputs give equal runs, and what still varies does not fill the corpus.

use forksrv::{Native, Outcome, Sandbox, SandboxKind};

use crate::support::command::Campaign;
use crate::support::mode::Mode;
use crate::support::run::{AMPLE_TIME, Run, Subject};
use crate::support::sample::sample;

test_in_every_mode!(every_run_and_the_confirming_one_see_the_same, sleeps_cost_no_time);

const CASES: [&str; 4] = ["clocks", "random_bytes", "process_ids", "addresses"];

fn steady() -> Subject {
    Subject::new(sample("steady"), &["@@"])
}

#[test]
fn native_runs_differ() {
    for case in &CASES[..3] {
        let [first, second] = [(); 2].map(|()| steady().native(case.as_bytes()));
        assert_eq!(first.outcome, Outcome::Exited(0));
        assert_ne!(first.stdout, second.stdout, "{case}");
    }
}

fn every_run_and_the_confirming_one_see_the_same(mode: Mode) {
    assert_steady(&steady(), mode);
    assert_steady(&steady().env("HELPER", "1"), mode);
}

fn assert_steady(subject: &Subject, mode: Mode) {
    let sandbox = Sandbox::new(&subject.target).unwrap();
    let has_own_ids = sandbox.kind() == SandboxKind::Namespaces;
    let (native, mut executor) = (Native::from(sandbox), subject.start(mode));
    for case in CASES.repeat(3).into_iter().filter(|&case| has_own_ids || case != "process_ids") {
        let run = Run::of(&mut executor, case.as_bytes());
        assert_eq!(run.outcome, Outcome::Exited(0), "{case}: {}", run.stderr_text());
        let expected = native.run(case.as_bytes(), AMPLE_TIME, true).unwrap().stdout;
        assert_eq!(run.stdout.escape_ascii().to_string(), expected.escape_ascii().to_string(), "{case}");
    }
}

fn sleeps_cost_no_time(mode: Mode) {
    let run = Run::of(&mut steady().start(mode), b"long_sleeps");
    assert_eq!((run.outcome, &run.stdout[..]), (Outcome::Exited(0), &b"3\n"[..]));
}

#[test]
fn edges_that_vary_are_masked() {
    let campaign = Campaign::new(&["aa"]);
    campaign.finish(&["--until-crash", "-E", "300000", "-t", "5000"], &sample("jitter"), &["@@"]);
    assert!(campaign.finds("crashes")[0].starts_with(b"ok"));
    assert_ne!(campaign.stats()["stability"], "100.00%");
    // Unmasked, the counts of its six loops alone give some forty entries.
    assert!(campaign.count("corpus_count") <= 12, "{:#?}", campaign.stats());
}
