//! Campaigns against guards that only solving comparisons gets past.

use std::path::Path;

use crate::support::command::Campaign;
use crate::support::sample::{MUSL, build, sample};

const SEED: &str = "hello world";

#[track_caller]
fn assert_crashes(program: &Path, guard: &str, options: &[&str]) {
    let campaign = Campaign::new(&[SEED]);
    let options = [&["--until-crash", "-E", "100000", "-t", "5000"], options].concat();
    campaign.finish(&options, program, &["@@", guard]);
    assert_eq!(campaign.finds("crashes").len(), 1, "{guard}: {:#?}", campaign.stats());
}

macro_rules! guards {
    ($($guard:ident),+) => {$(
        #[test]
        fn $guard() {
            assert_crashes(&sample("guards"), stringify!($guard), &[]);
        }
    )+};
}

guards!(constant, big_endian, off_by_one, decimal, hex_setting, jump_table);
guards!(string, substring, inlined_memcmp, case_blind);
guards!(checksum, nested_checksums, length_field);

#[test]
fn a_loop_is_followed_letter_by_letter() {
    assert_crashes(&sample("guards"), "loop", &[]);
}

#[test]
fn functions_need_no_names_in_a_static_program() {
    for arguments in [&["guards.c", "-static"][..], &["guards.c", "-static", MUSL]] {
        for guard in ["string", "case_blind"] {
            assert_crashes(&build("guards", arguments), guard, &[]);
        }
    }
}

#[test]
fn a_pt_campaign_borrows_the_software_tracer() {
    assert_crashes(&sample("guards"), "checksum", &["--tracer", "pt-emulated", "--reset", "fork"]);
}

#[test]
fn a_program_that_the_run_executes_is_solved() {
    let campaign = Campaign::new(&[SEED]);
    let script = format!("{} \"$0\" string; exit", sample("guards").display());
    let options = ["--until-crash", "-E", "3000", "-t", "5000"];
    campaign.finish(&options, "/bin/sh".as_ref(), &["-c", &script, "@@"]);
    assert_eq!(campaign.finds("crashes").len(), 1, "{:#?}", campaign.stats());
}

#[test]
fn solving_is_repeatable() {
    let [first, second] = [(); 2].map(|()| {
        let campaign = Campaign::new(&[SEED]);
        campaign.finish(&["-E", "20000", "-t", "5000"], &sample("guards"), &["@@", "nested_checksums"]);
        (campaign.finds("queue"), campaign.finds("crashes"))
    });
    assert!(!first.1.is_empty());
    assert_eq!(first, second);
}
