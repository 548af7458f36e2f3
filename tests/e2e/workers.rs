//! One campaign with several workers.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use forksrv::BUCKETS;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::command::{Campaign, files_in};
use crate::support::daemons::{has_namespaces, quick_server};
use crate::support::mode::Mode;
use crate::support::processes::{Running, marked, wait_until};
use crate::support::run::{AMPLE_TIME, Subject};
use crate::support::sample::{build, sample};

const SEED: &str = "a seed that is long enough to be trimmed, probed and swept";

fn mutator() -> PathBuf {
    build("suicidal.so", &["suicidal_mutator.c", "-shared", "-fPIC"])
}

fn ids(campaign: &Campaign, shelf: &str) -> Vec<usize> {
    let files = files_in(&campaign.out().join("default").join(shelf));
    files
        .iter()
        .filter_map(|file| file.file_name()?.to_str()?.strip_prefix("id:")?[..6].parse().ok())
        .collect()
}

#[track_caller]
fn assert_gapless(campaign: &Campaign, shelf: &str, figure: &str) {
    assert_eq!(ids(campaign, shelf), Vec::from_iter(0..campaign.count(figure) as usize));
}

#[test]
fn each_find_is_new_to_all_workers_and_the_figures_are_totals() {
    let program = sample("flow");
    let mut judge = Subject::new(&program, &["@@"]).start(Mode::USUAL);
    for (tracer, runs, has_cache) in
        [("soft", 20_000, true), ("soft", 5000, false), ("pt-emulated", 2000, true)]
    {
        let campaign = Campaign::new(&[SEED]);
        let options = ["-j3", "-t5000", "--tracer", tracer, "-E", &runs.to_string()];
        let mut command = campaign.command(&options, &program, &["@@"]);
        let output = command.envs((!has_cache).then_some(("XDG_CACHE_HOME", "/dev/null"))).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && said.matches("starting with 1 in").count() == 1, "{said}");

        let mut seen = BTreeSet::new();
        for (id, input) in campaign.finds("queue").iter().enumerate() {
            judge.run(input, AMPLE_TIME).unwrap();
            let before = seen.len();
            seen.extend(judge.hits().iter().map(|hit| (hit.slot, BUCKETS[usize::from(hit.count)])));
            assert!(seen.len() > before, "{tracer}: entry {id} adds nothing");
        }
        let edges = BTreeSet::from_iter(seen.iter().map(|(slot, _)| slot));
        assert_eq!(campaign.count("edges_found"), edges.len() as u64);
        assert_gapless(&campaign, "queue", "corpus_count");
        let summary = String::from_utf8_lossy(&output.stdout);
        assert!(summary.contains(&format!("corpus: {} in", campaign.count("corpus_count"))), "{summary}");
        assert!(campaign.count("corpus_found") > 5 && campaign.count("workers") == 3);

        let (stats, done) = (campaign.stats(), campaign.count("execs_done"));
        let stages = stats.keys().filter(|key| key.starts_with("stage_") && key.ends_with("_runs"));
        assert_eq!(stages.map(|key| campaign.count(key)).sum::<u64>(), done);
        assert!((runs..runs + 100).contains(&done), "{done}");
    }
}

#[test]
fn seeds_and_a_resumed_queue_are_calibrated_once_in_all() {
    let seeds = Vec::from_iter((0..60).map(|number| format!("seed {}", number % 50)));
    let runs_of_two_sessions = |workers| {
        let campaign = Campaign::new(&Vec::from_iter(seeds.iter().map(String::as_str)));
        [(); 2].map(|()| {
            campaign.finish(&[workers, "-t5000", "-E1"], &sample("magic"), &["@@"]);
            assert_eq!(ids(&campaign, "queue"), Vec::from_iter(0..50));
            campaign.count("stage_calibrate_runs")
        })
    };
    let (alone, together) = (runs_of_two_sessions("-j1"), runs_of_two_sessions("-j4"));
    // A worker that had no part in it may open one turn.
    assert!((0..2).all(|at| (alone[at]..=alone[at] + 2).contains(&together[at])), "{alone:?} {together:?}");
}

#[test]
fn an_entry_is_swept_once_in_all() {
    let runs = |workers| {
        let campaign = Campaign::new(&[SEED]);
        // Without coverage there are no finds, which leaves the one entry.
        campaign.finish(&[workers, "-t5000", "-D", "-n", "-E45000"], &sample("flow"), &["@@"]);
        ["flip", "arith", "interest"].map(|stage| campaign.count(&format!("stage_{stage}_runs")))
    };
    let alone = runs("-j1");
    assert!(alone[0] >= 8 * SEED.len() as u64, "{alone:?}");
    // On a busy machine a run may time out and be made again.
    let together = runs("-j3");
    assert!(
        (0..3).all(|at| (alone[at]..=alone[at] * 21 / 20).contains(&together[at])),
        "{alone:?} {together:?}"
    );
}

#[test]
fn each_bug_is_kept_at_most_three_times_in_all() {
    let campaign = Campaign::new(&["z0"]);
    // Mutants of two bytes soon reach each bug by all eight of its paths.
    campaign.finish(&["-j3", "-t5000", "-G2", "-E3000"], &sample("bugs"), &["@@"]);
    let (bugs, crashes) = (campaign.count("distinct_bugs"), campaign.count("saved_crashes"));
    assert!(bugs >= 1 && (bugs..=3 * bugs).contains(&crashes), "{bugs} {crashes}");
    assert_gapless(&campaign, "crashes", "saved_crashes");
}

#[test]
fn a_crash_that_all_workers_meet_is_saved_once_and_ends_the_campaign() {
    let campaign = Campaign::new(&["AFM"]);
    for _session in 0..2 {
        campaign.finish(&["-j3", "-t5000", "-D", "-E5000"], &sample("magic"), &["@@"]);
        assert_eq!((ids(&campaign, "crashes"), campaign.count("distinct_bugs")), (vec![0], 1));
    }
    let campaign = Campaign::new(&["AFM"]);
    campaign.finish(&["-j3", "-t5000", "--until-crash", "-E2000000"], &sample("magic"), &["@@"]);
    assert!(ids(&campaign, "crashes") == [0] && campaign.count("execs_done") < 2_000_000);
}

fn workers(running: &Running) -> Vec<Pid> {
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", running.pid())).unwrap();
    let is_worker =
        |pid: &&str| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"ptfuzz-worker\n");
    children.split_whitespace().filter(is_worker).map(|pid| Pid::from_raw(pid.parse().unwrap())).collect()
}

#[test]
fn killed_workers_are_replaced_with_nothing_lost() {
    let seeds = Vec::from_iter((0..400).map(|number| format!("seed {number}")));
    let campaign = Campaign::new(&Vec::from_iter(seeds.iter().map(String::as_str)));
    let running = campaign.start(&["-j2", "-t5000"], &sample("flow"));
    let queue = campaign.out().join("default/queue");
    let mut killed = Vec::new();
    for entries in [1, 200] {
        wait_until("seeds are being saved", || queue.exists() && files_in(&queue).len() >= entries);
        let fresh = || Vec::from_iter(workers(&running).into_iter().filter(|pid| !killed.contains(pid)));
        wait_until("both workers are there", || fresh().len() == 2);
        let victims = fresh();
        victims.iter().for_each(|&pid| kill(pid, Signal::SIGKILL).unwrap());
        killed.extend(victims);
    }
    wait_until("the campaign has begun", || {
        campaign.out().join("default/fuzzer_stats").exists() && files_in(&queue).len() > 400
    });
    kill(running.pid(), Signal::SIGINT).unwrap();
    assert!(running.succeeds());
    let files = files_in(&queue);
    let names =
        BTreeSet::from_iter(files.iter().filter_map(|file| Some(file.to_str()?.split_once(",orig:")?.1)));
    assert_eq!((names.len(), campaign.count("workers_replaced")), (400, 4));
    assert_eq!(ids(&campaign, "queue"), Vec::from_iter(0..files.len()));
}

#[test]
fn one_worker_imports_for_all() {
    let campaign = Campaign::new(&["a"]);
    let foreign = campaign.out().with_file_name("foreign");
    fs::create_dir(&foreign).unwrap();
    fs::write(foreign.join("crash"), "AFL").unwrap();
    let options = ["-j3", "-t5000", "--until-crash", "-E2000000", "-F", foreign.to_str().unwrap()];
    // Its own mutants change nothing, so only the import can crash.
    let mut command = campaign.command(&options, &sample("magic"), &["@@"]);
    command.env("AFL_CUSTOM_MUTATOR_LIBRARY", mutator()).env("AFL_CUSTOM_MUTATOR_ONLY", "1").env("FUSE", "");
    assert!(command.output().unwrap().status.success());
    assert_eq!((campaign.finds("crashes"), campaign.count("stage_import_runs")), (vec![b"AFL".to_vec()], 1));
}

#[test]
fn kill_9_of_the_main_process_leaves_no_worker_or_target() {
    let campaign = Campaign::new(&["orphan", "fork"]);
    let running = campaign.start(&["-j3", "-t5000"], &sample("children"));
    campaign.await_fuzzing();
    assert!(workers(&running).len() == 3 && marked(&campaign.out()).len() > 4);
    drop(running);
    wait_until("every process has gone", || marked(&campaign.out()).is_empty());
}

#[test]
fn a_crashing_mutator_costs_a_worker_and_one_that_always_crashes_ends_the_campaign() {
    for has_fuse in [true, false] {
        let campaign = Campaign::new(&["seed"]);
        let fuse = campaign.out().with_file_name("fuse");
        fs::write(&fuse, "").unwrap();
        let mut command = campaign.command(&["-j2", "-t5000", "-z", "-E20000"], &sample("magic"), &["@@"]);
        command.env("AFL_CUSTOM_MUTATOR_LIBRARY", mutator()).envs(has_fuse.then_some(("FUSE", &fuse)));
        let output = command.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        if has_fuse {
            assert!(output.status.success() && campaign.count("workers_replaced") == 1, "{said}");
        } else {
            assert!(
                !output.status.success() && said.contains("in a row, and last it died of SIGABRT"),
                "{said}"
            );
        }
    }
}

#[test]
fn a_workers_error_is_the_campaigns() {
    let output = Campaign::new(&["AFL"]).run(&["-j2", "-t5000"], &sample("magic"), &["@@"]);
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.matches("every seed crashes").count() == 1, "{said}");
}

#[test]
fn each_worker_has_its_own_daemon_on_the_same_port() {
    let (campaign, arguments) =
        (Campaign::new(&["ptfuzz conversation\n\"HI\"\n\"ID\"\n\"GN\"\n"]), ["epoll", "tcp:7777"]);
    let options = ["-j2", "-t5000", "--listen", "tcp:7777", "-D", "--until-crash", "-E3000000"];
    let refused = campaign.run(&[&options[..], &["--no-sandbox"]].concat(), &quick_server(), &arguments);
    assert!(String::from_utf8_lossy(&refused.stderr).contains("leave out -j"), "{refused:?}");
    if has_namespaces() {
        campaign.finish(&options, &quick_server(), &arguments);
        assert_eq!(ids(&campaign, "crashes"), [0]);
    }
}
