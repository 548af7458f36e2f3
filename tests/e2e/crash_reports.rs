//! What a campaign keeps of its crashes, and what it says about each.

use std::assert_matches;
use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use crate::support::command::{Campaign, files_in};
use crate::support::processes::{Running, wait_until};
use crate::support::sample::{sample, succeed};

type Report = BTreeMap<String, String>;

fn reports(campaign: &Campaign) -> Vec<Report> {
    let fields = |page: String| {
        page.lines()
            .filter_map(|line| line.split_once(": "))
            .map(|(key, value)| (key.into(), value.into()))
            .collect()
    };
    let pages = files_in(&campaign.out().join("default/reports"));
    pages.iter().map(|page| fields(fs::read_to_string(page).unwrap())).collect()
}

#[test]
fn a_few_inputs_are_kept_of_each_bug_with_a_label_and_a_command() {
    let campaign = Campaign::new(&["n0", "j1", "k2", "l3"]);
    for _session in 0..2 {
        campaign.finish(
            &["--no-heap-check", "-E", "15000", "-G", "2", "-t", "5000"],
            &sample("bugs"),
            &["@@"],
        );
    }
    let crashes = campaign.finds("crashes");
    let kept = |bug: u8| crashes.iter().filter(|input| input[0] == bug).count();
    assert!((b'a'..=b'h').all(|bug| (1..=3).contains(&kept(bug))), "{crashes:?}");
    assert!((b'a'..=b'h').any(|bug| kept(bug) == 3));

    let unconfirmed = campaign.finds("unconfirmed");
    assert!(!unconfirmed.is_empty());
    let (inputs, reports) = ([crashes, unconfirmed].concat(), reports(&campaign));
    assert_eq!(inputs.len(), reports.len());
    for (input, report) in inputs.iter().zip(reports) {
        let label = match input[0] {
            b'h' => "flaky",
            b'i' => "tracer-only",
            _ => "confirmed",
        };
        assert_eq!(report["label"], label, "{report:?}");
        assert_eq!(report.contains_key("fatal"), b"fg".contains(&input[0]), "its stderr: {report:?}");
        let replay = Command::new("sh").args(["-c", &report["replay"]]).output().unwrap();
        assert_eq!(replay.status.success(), label != "confirmed", "{report:?}");
    }
}

#[test]
fn a_named_exit_status_is_saved_as_signal_zero() {
    // The program exits with the length of its input. The names of its other endings are longer than 2.
    let campaign = Campaign::new(&["a"]);
    let options = ["--crash-exit-code", "2", "-G", "2", "--until-crash", "-E", "100000", "-t", "5000"];
    campaign.finish(&options, &sample("endings"), &["@@"]);
    assert_matches!(&campaign.finds("crashes")[..], [input] if input.len() == 2);
    assert!(reports(&campaign)[0]["input"].starts_with("id:000000,sig:00,"));
}

#[test]
fn a_replaced_program_is_warned_of_at_the_next_crash() {
    let campaign = Campaign::new(&["dull"]);
    let [program, given, log] = ["program", "given", "log"].map(|name| campaign.out().with_file_name(name));
    let install =
        |name| succeed(Command::new("cp").arg("--remove-destination").arg(sample(name)).arg(&program));
    install("vault");
    fs::create_dir(&given).unwrap();
    let options = ["-t", "5000", "-F", given.to_str().unwrap()];
    let running = Running::start(&mut campaign.command(&options, &program, &["@@"]), &log);
    campaign.await_fuzzing();

    install("magic");
    fs::write(given.join("input"), "broken compass").unwrap();
    wait_until("the crash is saved", || {
        campaign.out().join("default/unconfirmed").exists() && !campaign.finds("unconfirmed").is_empty()
    });
    running.stop();
    assert_eq!(fs::read_to_string(log).unwrap().matches("has been replaced").count(), 1);
}

#[test]
fn afls_variable_names_the_exit_status_too() {
    let mut showmap = crate::support::command::ptfuzz();
    showmap.args(["showmap", "-o", "/dev/null", "-t", "30000", "--"]).arg(sample("faults"));
    assert_eq!(showmap.output().unwrap().status.code(), Some(0));
    assert_eq!(showmap.env("AFL_CRASH_EXITCODE", "3").output().unwrap().status.code(), Some(2));
}
