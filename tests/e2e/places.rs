//! `--snapshot-at` and `--exit-at`.

use std::path::PathBuf;

use forksrv::{Config, Executor, Outcome, Target};

use crate::support::command::Campaign;
use crate::support::coverage::last_run;
use crate::support::mode::Mode;
use crate::support::run::{AMPLE_TIME, DELIVERIES};
use crate::support::sample::{WITH_SYMBOLS, build, own_symbols};

fn program() -> PathBuf {
    build("places", &["places.c", "-O1", "-fPIE", "-pie"]).with_file_name(WITH_SYMBOLS)
}

test_in_every_mode!(a_run_goes_from_one_place_to_the_other);

fn a_run_goes_from_one_place_to_the_other(mode: Mode) {
    let symbols = own_symbols(&program(), "places.c");
    for arguments in DELIVERIES {
        let mut executor = Executor::start(&Config {
            target: Target {
                program: program().into(),
                args: arguments.iter().map(Into::into).collect(),
                ..Target::default()
            },
            tracer: Some(mode.tracer),
            reset: Some(mode.reset),
            snapshot_at: Some(format!("{WITH_SYMBOLS}+{:#x}", symbols["serve"].start).parse().unwrap()),
            exit_at: Some("linger".parse().unwrap()),
            ..Config::default()
        })
        .unwrap();
        for (input, outcome) in [
            ("a", Outcome::Exited(0)),
            ("!", Outcome::Crashed(nix::libc::SIGABRT)),
            ("b", Outcome::Exited(0)),
        ] {
            assert_eq!(executor.run(input.as_bytes(), AMPLE_TIME).unwrap(), outcome, "{input}");
        }
        // Neither loop has run.
        let edges = last_run(&executor);
        assert!(edges.values().all(|&count| count == 1), "{edges:?}");
        assert_eq!(edges.is_empty(), !mode.has_coverage());
    }
}

#[test]
fn a_campaign_finds_the_crash_and_no_hang() {
    let campaign = Campaign::new(&["a"]);
    campaign.finish(
        &["--snapshot-at", "serve", "--exit-at", "linger", "--until-crash", "-E", "200000"],
        &program(),
        &["@@"],
    );
    assert!(campaign.finds("crashes")[0].starts_with(b"!"));
    assert_eq!(campaign.count("saved_hangs"), 0);
}

#[test]
fn a_wrong_place_is_explained() {
    let magic = build("places-magic", &["magic.c"]);
    for (option, place, expected) in [
        ("--snapshot-at", "no_such_name", "--snapshot-at no_such_name is in no code"),
        ("--exit-at", "places-magic+0xffffff", "--exit-at places-magic+0xffffff is in no code"),
        ("--snapshot-at", "qsort", "before it reached --snapshot-at qsort"),
        ("--exit-at", "places-magic+1200", "hexadecimal"),
    ] {
        let output = Campaign::new(&["a"]).run(&[option, place, "-E", "10"], &magic, &["@@"]);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(expected), "{said}");
    }
}
