//! Whole campaigns of the `ptfuzz` command.

use crate::support::command::Campaign;
use crate::support::mode::Mode;
use crate::support::run::DELIVERIES;
use crate::support::sample::sample;

test_with_coverage!(a_magic_prefix_is_found);

fn a_magic_prefix_is_found(mode: Mode) {
    for arguments in DELIVERIES {
        let campaign = Campaign::new(&["aaa"]);
        let options = [&["--until-crash", "-E", "500000", "-t", "5000"], &mode.options()[..]].concat();
        campaign.finish(&options, &sample("magic"), arguments);

        let (crashes, stats) = (campaign.finds("crashes"), campaign.stats());
        assert!(crashes.len() == 1 && crashes[0].starts_with(b"AFL"), "{crashes:?} {stats:#?}");
        assert!(campaign.count("execs_done") <= 500_000);
        assert_eq!([&stats["tracer"], &stats["reset"]], [mode.tracer_name(), mode.reset_name()]);
    }
}

#[test]
fn no_seeds_are_needed_and_the_same_command_resumes() {
    let campaign = Campaign::new(&[]);
    let fuzz = || {
        campaign.finish(&["-E", "5000"], &sample("flow"), &["@@"]);
        (campaign.finds("queue"), campaign.count("execs_done"))
    };
    let (first_queue, first_runs) = fuzz();
    assert!(first_queue.len() > 5);
    assert_eq!(campaign.stats()["stability"], "100.00%");

    let (queue, runs) = fuzz();
    assert!(queue.len() >= first_queue.len() && runs > first_runs);
    assert_eq!(campaign.stats()["restore_obstacle"], "none");
    // The program recovers from its faults.
    assert_eq!(campaign.count("saved_crashes"), 0);
}

#[test]
fn a_crashing_seed_is_saved_and_the_others_are_fuzzed() {
    let campaign = Campaign::new(&["AFL seed", "aaa"]);
    campaign.finish(&["-E", "1000"], &sample("magic"), &["@@"]);
    assert!(campaign.finds("crashes").contains(&b"AFL seed".to_vec()));
    assert!(campaign.count("execs_done") >= 1000);
}

#[test]
fn a_campaign_says_why_runs_are_not_restored_in_place() {
    let campaign = Campaign::new(&["a"]);
    let script = "read line; (true)";
    let output = campaign.run(&["-E", "50"], "/bin/sh".as_ref(), &["-c", script]);
    let summary = String::from_utf8_lossy(&output.stdout);
    assert!(summary.contains("only 0% of runs were restored in place (the target forks)"), "{output:?}");
    let stats = campaign.stats();
    assert_eq!([&stats["restored_in_place"], &stats["restore_obstacle"]], ["0.00%", "the target forks"]);
}
