//! Whatever ends a campaign, nothing is lost and nothing is left behind, and the same command goes on.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::command::{Campaign, files_in};
use crate::support::kinds::{KINDS, under};
use crate::support::processes::{MARK, Running, marked, wait_until};
use crate::support::sample::{build, sample, succeed};
use crate::support::{folder, skip};

/// Signals the group, and tells whether the campaign then ends in good order.
fn ends_well_on(running: Running, signal: Signal) -> bool {
    killpg(running.pid(), signal).unwrap();
    running.succeeds()
}

/// The numbered inputs on every shelf.
fn saved(campaign: &Campaign) -> BTreeMap<PathBuf, Vec<u8>> {
    let shelves =
        ["queue", "crashes", "unconfirmed", "hangs"].map(|name| campaign.out().join("default").join(name));
    let files = shelves.iter().filter(|shelf| shelf.exists()).flat_map(|shelf| files_in(shelf));
    files
        .filter(|path| !path.ends_with("README.txt"))
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect()
}

/// Trimming may shorten an entry of the queue. A finding never changes.
#[track_caller]
fn assert_kept(before: &BTreeMap<PathBuf, Vec<u8>>, after: &BTreeMap<PathBuf, Vec<u8>>) {
    for (path, bytes) in before {
        let is_entry = path.parent().unwrap().ends_with("queue");
        assert!(after.get(path).is_some_and(|now| is_entry || now == bytes), "{path:?} was lost");
    }
}

#[test]
fn signals_leave_no_process_mount_or_scratch_behind() {
    for kind in KINDS {
        under(kind, |no_sandbox| {
            for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL] {
                let campaign = Campaign::new(&["orphan", "fork"]);
                let options = if no_sandbox { &["-t5000", "--no-sandbox"][..] } else { &["-t5000"] };
                let running = campaign.start(options, &sample("children"));
                campaign.await_fuzzing();
                let mut scratch = None;
                wait_until("the target is seen", || {
                    let mut variables =
                        marked(&campaign.out()).into_iter().flat_map(|(_, variables)| variables);
                    scratch = variables.find(|line| line.starts_with("TMPDIR=") && line.ends_with("tmp.d"));
                    scratch.is_some()
                });
                wait_until("both seeds are saved", || saved(&campaign).len() >= 2);
                let before = saved(&campaign);

                assert_eq!(ends_well_on(running, signal), signal != Signal::SIGKILL, "{kind}, {signal}");
                wait_until("every process has gone", || marked(&campaign.out()).is_empty());
                let scratch = Path::new(&scratch.as_ref().unwrap()["TMPDIR=".len()..]).parent().unwrap();
                assert!(!scratch.exists(), "{kind}, {signal}: {scratch:?}");
                assert!(
                    !fs::read_to_string("/proc/self/mountinfo").unwrap().contains(scratch.to_str().unwrap())
                );
                assert_kept(&before, &saved(&campaign));
            }
        });
    }
}

#[test]
fn a_second_fuzzer_is_refused_and_a_later_one_goes_on_counting() {
    let (campaign, program) = (Campaign::new(&["aaa", "AFL"]), sample("magic"));
    let first = campaign.start(&[], &program);
    campaign.await_fuzzing();
    let second = campaign.run(&["-E", "10"], &program, &["@@"]);
    assert!(!second.status.success() && String::from_utf8_lossy(&second.stderr).contains("another fuzzer"));
    assert!(ends_well_on(first, Signal::SIGINT));

    let (runs, crashes) = (campaign.count("execs_done"), campaign.count("saved_crashes"));
    campaign.finish(&["-E", "100"], &program, &["@@"]);
    assert!(campaign.count("execs_done") >= runs + 100 && crashes >= 1);
    assert_eq!(campaign.count("saved_crashes"), crashes);
}

#[test]
fn fifty_kills_lose_no_file_and_tear_none() {
    // Every whole input has this length, which spans pages.
    const LEN: usize = 9000;
    let options = ["-g", "9000", "-G", "9000", "-t", "5000"];
    let (campaign, program) = (Campaign::new(&[&"a".repeat(LEN), &"!".repeat(LEN)]), sample("maze"));
    let mut random = StdRng::seed_from_u64(1);
    let mut before = BTreeMap::new();
    for round in 0..50 {
        let running = campaign.start(&options, &program);
        // Two kills in three fall among writes, and the rest anywhere in the start.
        if round % 3 != 0 {
            wait_until("a file is added", || saved(&campaign).len() > before.len());
        }
        std::thread::sleep(Duration::from_micros(
            random.random_range(0..if round % 3 == 0 { 60_000 } else { 5000 }),
        ));
        drop(running);

        let after = saved(&campaign);
        assert_kept(&before, &after);
        assert!(after.values().all(|bytes| bytes.len() == LEN), "round {round}");
        if campaign.out().join("default/fuzzer_stats").exists() {
            assert!(campaign.stats().contains_key("command_line"), "round {round}");
        }
        // Pruning the queue leaves something to find again.
        before = after;
        before.retain(|path, _| {
            let is_pruned = path.parent().unwrap().ends_with("queue") && random.random_bool(0.5);
            !is_pruned || fs::remove_file(path).is_err()
        });
    }
    campaign.finish(&[&options[..], &["-E", "100"]].concat(), &program, &["@@"]);
    assert_kept(&before, &saved(&campaign));
    assert!(campaign.finds("crashes").contains(&vec![b'!'; LEN]));
    wait_until("every process has gone", || marked(&campaign.out()).is_empty());
}

#[test]
fn a_full_disk_stops_the_campaign_and_more_room_lets_it_go_on() {
    let private = || {
        let mut command = Command::new("unshare");
        command.args(["--user", "--map-root-user", "--mount", "sh", "-c"]);
        command
    };
    let (campaign, rescued) = (Campaign::new(&["aaa", "!"]), folder());
    fs::create_dir(campaign.out()).unwrap();
    if !private()
        .arg(r#"mount -t tmpfs none "$0""#)
        .arg(campaign.out())
        .status()
        .is_ok_and(|status| status.success())
    {
        return skip("a full disk needs a mount namespace");
    }
    let script =
        r#"mount -t tmpfs -o size=80k none "$0" && { "$@"; echo "status $?"; cp -r "$0/default" "$COPY"; }"#;
    let fuzz = campaign.command(&["-E", "300000", "-t", "5000"], &sample("maze"), &["@@"]);
    let mut command = private();
    command.arg(script).arg(campaign.out()).arg(fuzz.get_program()).args(fuzz.get_args());
    let output = command
        .env("COPY", rescued.path())
        .env("TMPDIR", rescued.path())
        .env(MARK, campaign.out())
        .output()
        .unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.stdout.ends_with(b"status 1\n") && message.contains("free some space"), "{message}");
    assert!(marked(&campaign.out()).is_empty() && files_in(&campaign.out()).is_empty());

    fs::rename(rescued.path().join("default"), campaign.out().join("default")).unwrap();
    let before = saved(&campaign);
    assert!(before.len() > 5 && before.values().all(|bytes| !bytes.is_empty()));
    campaign.finish(&["-E", "2000", "-t", "5000"], &sample("maze"), &["@@"]);
    assert_kept(&before, &saved(&campaign));
    assert!(campaign.finds("crashes").contains(&b"!".to_vec()) && saved(&campaign).len() > before.len());
}

#[test]
fn a_rebuilt_target_is_noticed_and_calibrated_again() {
    let (campaign, home) = (Campaign::new(&["aaa", "!!!"]), folder());
    let program = home.path().join("program");
    let fuzz = |build: PathBuf| {
        succeed(Command::new("cp").arg(build).arg(&program));
        let output = campaign.run(&["-E", "300", "-t", "5000"], &program, &["@@"]);
        assert!(output.status.success());
        (String::from_utf8_lossy(&output.stderr).contains("has changed"), campaign.count("edges_found"))
    };
    let (noticed, many_edges) = fuzz(sample("flow"));
    assert!(!noticed && campaign.finds("crashes").is_empty());
    let before = saved(&campaign);

    // Entries with '!' now crash, and the old edges are gone.
    let (noticed, edges) = fuzz(build("threads", &["threads.c"]));
    assert!(noticed && edges < many_edges && !campaign.finds("crashes").is_empty());
    assert_kept(&before, &saved(&campaign));
    assert!(!fuzz(build("threads", &["threads.c"])).0);
}

#[test]
fn an_unconfirmed_crash_is_tried_again_in_each_session_and_saved_once() {
    let campaign = Campaign::new(&["aaa"]);
    let fuzz = || campaign.finish(&["-E", "1", "-t", "5000"], &sample("magic"), &["@@"]);
    fuzz();
    let shelf = campaign.out().join("default/unconfirmed");
    fs::create_dir_all(&shelf).and_then(|()| fs::write(shelf.join("id:000000,sig:06"), "AFL")).unwrap();
    for _ in 0..2 {
        fuzz();
        assert_eq!(["crashes", "unconfirmed"].map(|shelf| campaign.finds(shelf)), [[b"AFL"], [b"AFL"]]);
    }
}

#[test]
fn only_an_input_that_hangs_natively_is_saved_as_a_hang() {
    let campaign = Campaign::new(&["Late", "Hang", "aaa"]);
    campaign.finish(&["-E", "50", "-t", "200"], &sample("sluggish"), &["@@"]);
    let hangs = campaign.finds("hangs");
    assert!(!hangs.is_empty() && hangs.iter().all(|input| input.starts_with(b"Hang")), "{hangs:?}");
}

#[test]
fn a_slow_input_does_not_take_over() {
    let (campaign, home) = (Campaign::new(&["Slow, and mostly still slow after a change", "aaa"]), folder());
    let tally = home.path().join("tally");
    fs::write(&tally, "").unwrap();
    // The sandbox would hide the tally.
    let variable = format!("TALLY={}", tally.display());
    let options = ["-E", "10000", "-t", "5000", "--no-sandbox", "--env", &variable];
    campaign.finish(&options, &sample("sluggish"), &["@@"]);
    let slow_runs = fs::read(&tally).unwrap().len();
    assert!((1..300).contains(&slow_runs), "{slow_runs}");
}
