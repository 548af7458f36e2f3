//! Policies, stages, dictionaries and custom mutators in whole campaigns.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use forksrv::{Config, Executor, Outcome};

use crate::support::command::{Campaign, files_in};
use crate::support::run::{AMPLE_TIME, Subject};
use crate::support::sample::{build, sample};

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

fn dictionary(campaign: &Campaign, content: &str) -> String {
    let path = campaign.seeds().with_file_name("words.dict");
    fs::write(&path, content).unwrap();
    path.to_str().unwrap().to_owned()
}

#[test]
fn the_same_seed_gives_the_same_corpus_with_every_stage_at_work() {
    let queue = |options: &[&str]| {
        let campaign = Campaign::new(&["a seed that is long enough to be trimmed, probed and swept"]);
        let words = dictionary(&campaign, "\"word\"\n");
        campaign.finish(&[&["-E", "40000", "-x", &words], options].concat(), &sample("flow"), &["@@"]);
        let stats = campaign.stats();
        let runs = |stage: &str| campaign.count(&format!("stage_{stage}_runs"));
        for stage in ["trim", "flip", "arith", "interest", "tokens", "havoc"] {
            assert!(runs(stage) > 0, "{stage}: {stats:#?}");
        }
        let stages = stats.keys().filter_map(|key| key.strip_circumfix("stage_", "_runs"));
        assert_eq!(stages.map(runs).sum::<u64>(), campaign.count("execs_done"));
        campaign.finds("queue")
    };
    let first = queue(&[]);
    assert!(first.len() > 5);
    assert!(first == queue(&[]));
    assert!(queue(&["--policy", "desc"]) == queue(&["--policy", "desc"]));
}

#[test]
fn a_second_opinion_does_not_count_the_wait_for_a_busy_core() {
    let script = "read line; i=0; while [ $i -lt $line ]; do i=$((i + 1)); done";
    let target = Subject::new("/bin/sh", &["-c", script]).target;
    let mut executor = Executor::start(&Config { target, ..Config::default() }).unwrap();
    let mut time = || {
        let started = Instant::now();
        assert_eq!(executor.run(b"3000\n", AMPLE_TIME).unwrap(), Outcome::Exited(0));
        started.elapsed()
    };
    let limit = 4 * (0..5).map(|_| time()).min().unwrap();
    let is_over = AtomicBool::new(false);
    // The executor has pinned this thread, and so its new ones, to the target's core.
    let outcome = std::thread::scope(|scope| {
        for _ in 0..12 {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let outcome = executor.run_patiently(b"3000\n", limit);
        is_over.store(true, Relaxed);
        outcome
    });
    assert_eq!(outcome.unwrap(), Outcome::Exited(0));
    assert_eq!(executor.run_patiently(b"999999999\n", limit).unwrap(), Outcome::TimedOut);
}

#[test]
fn a_dictionary_is_used_and_its_bad_line_named() {
    let campaign = Campaign::new(&["aaaaaaaa"]);
    let words = dictionary(&campaign, "\u{feff}# words\r\noops\r\n  magic@1 = \"A\\x46L\" \r\n") + "@1";
    let options = ["--tracer", "none", "--until-crash", "-E", "5000", "-t", "5000", "-x", &words];
    let output = campaign.run(&options, &sample("magic"), &["@@"]);
    assert!(stderr(&output).contains("words.dict:2: expected a token between"), "{output:?}");
    assert_eq!(campaign.count("saved_crashes"), 1);
}

fn mutator(flags: &[&str]) -> PathBuf {
    build("mutator.so", &[&["mutator.c", "-shared", "-fPIC"], flags].concat())
}

fn fuzz_sealed(campaign: &Campaign, options: &[&str], variables: &[(&str, &str)]) -> Output {
    let options = [&["-t", "5000"], options].concat();
    campaign.command(&options, &sample("sealed"), &["@@"]).envs(variables.iter().copied()).output().unwrap()
}

fn assert_crash_is_sealed(campaign: &Campaign) -> PathBuf {
    let crash = files_in(&campaign.out().join("default/crashes")).pop().unwrap();
    assert_eq!(Command::new(sample("sealed")).arg(&crash).status().unwrap().signal(), Some(6));
    assert!(campaign.finds("queue").iter().all(|input| !input.starts_with(b"SEAL")));
    crash
}

#[test]
fn a_custom_mutator_alone_makes_the_queue_and_crashes_are_saved_as_the_target_got_them() {
    let (campaign, library) = (Campaign::new(&["abcdefg", "no!"]), mutator(&[]));
    let variables =
        [("AFL_CUSTOM_MUTATOR_LIBRARY", library.to_str().unwrap()), ("AFL_CUSTOM_MUTATOR_ONLY", "1")];
    for _session in 0..2 {
        let output = fuzz_sealed(&campaign, &["-E", "500"], &variables);
        assert!(stderr(&output).contains("1 is turned down by afl_custom_post_process"), "{output:?}");
        assert!(assert_crash_is_sealed(&campaign).to_str().unwrap().ends_with("op:custom,how:bug"));
    }
    let trimmed = &campaign.finds("queue")[0];
    assert!(b"abcdef".starts_with(trimmed), "{trimmed:?}");
    assert_eq!(["stage_havoc_runs", "stage_flip_runs"].map(|key| campaign.count(key)), [0, 0]);
    assert!(campaign.count("stage_custom_finds") > 0);
}

#[test]
fn every_function_of_a_custom_mutator_is_called() {
    let (campaign, library) = (Campaign::new(&["abc"]), mutator(&[]));
    let output = fuzz_sealed(
        &campaign,
        &["-E", "2000", "-z"],
        &[("AFL_CUSTOM_MUTATOR_LIBRARY", library.to_str().unwrap())],
    );
    let said = String::from_utf8_lossy(&output.stdout);
    let called: BTreeSet<_> = said.lines().filter_map(|line| line.strip_prefix("afl_custom_")).collect();
    let all = "deinit describe fuzz fuzz_count havoc_mutation havoc_mutation_probability init init_trim \
               post_process post_trim queue_get queue_new_entry trim";
    assert_eq!(called, all.split(' ').collect(), "{output:?}");
}

#[test]
fn post_processing_applies_to_the_built_in_stages_and_libraries_are_chained() {
    let library = mutator(&["-DONLY_POST_PROCESS"]);
    let (campaign, library) = (Campaign::new(&["(bud)"]), library.to_str().unwrap());
    fuzz_sealed(&campaign, &["-E", "20000", "--until-crash"], &[("AFL_CUSTOM_MUTATOR_LIBRARY", library)]);
    assert_crash_is_sealed(&campaign);

    // Sealed twice, the body no longer starts with what crashes.
    let (campaign, twice) = (Campaign::new(&["(bug)"]), format!("{library}; {library};"));
    let output = fuzz_sealed(&campaign, &["-E", "10"], &[("AFL_CUSTOM_MUTATOR_LIBRARY", &twice)]);
    assert!(output.status.success() && campaign.count("saved_crashes") == 0, "{output:?}");
}

#[test]
fn an_unusable_dictionary_or_mutator_is_refused_before_anything_is_written() {
    let campaign = Campaign::new(&["a"]);
    for (options, variable, expected) in [
        (&["-x", "missing.dict"][..], ("UNUSED", ""), "cannot read the dictionary missing.dict"),
        (&[], ("AFL_CUSTOM_MUTATOR_LIBRARY", "./missing.so"), "missing.so: cannot open shared object file"),
        (&[], ("AFL_CUSTOM_MUTATOR_LIBRARY", "libm.so.6"), "it must export afl_custom_init"),
        (&[], ("AFL_CUSTOM_MUTATOR_ONLY", "1"), "no library in AFL_CUSTOM_MUTATOR_LIBRARY exports"),
    ] {
        let output = fuzz_sealed(&campaign, &[&["-E", "10"], options].concat(), &[variable]);
        assert!(output.status.code() == Some(1) && stderr(&output).contains(expected), "{output:?}");
        assert!(!campaign.out().exists());
    }
}
