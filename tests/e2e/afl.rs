//! AFL++'s command lines, variables and tools, used with ptfuzz.

use std::fs;
use std::process::{Command, Output};

use crate::support::command::{Campaign, files_in};
use crate::support::sample::{sample, succeed};
use crate::support::{folder, skip};

#[track_caller]
fn log_of(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn harmless_flags_and_variables_are_named_and_ignored() {
    let line = "-Q -c 0 -l 2AT -p fast -L -1 -P explore -a binary -d -Z -N -m none -t 5000+ -T label -E 50";
    let campaign = Campaign::new(&["aaa"]);
    let mut command = campaign.command(&Vec::from_iter(line.split(' ')), &sample("magic"), &["@@"]);
    command.envs([
        ("AFL_CRASH_EXITCODE", ""),
        ("AFL_AUTORESUME", "1"),
        ("AFL_ENTRYPOINT", "0x1"),
        ("AFL_X", "1"),
    ]);
    let log = log_of(command.output().unwrap());
    for name in ["-Q", "-c", "-l", "-p", "-L", "-P", "-a", "-d", "-Z", "-N", "AFL_ENTRYPOINT", "AFL_X"] {
        assert!(log.contains(&format!("ignoring {name}: ")), "{name}\n{log}");
    }
    assert!(!log.contains("AFL_AUTORESUME") && !log.contains("ignoring -O"), "{log}");
    assert_eq!(campaign.stats()["afl_banner"], "label");
}

#[test]
fn the_flags_for_core_coverage_and_a_crash_hook_work() {
    let (campaign, home) = (Campaign::new(&["aaa", "AFL"]), folder());
    let core = nix::sched::sched_getcpu().unwrap().to_string();
    let mut command = campaign.command(&["-n", "-b", &core, "-I", "touch called"], &sample("magic"), &[]);
    log_of(command.env("AFL_BENCH_UNTIL_CRASH", "1").current_dir(&home).output().unwrap());
    let stats = campaign.stats();
    assert_eq!([&stats["tracer"], &stats["cpu_affinity"]], ["none", &core]);
    assert!(home.path().join("called").exists());
    assert_eq!(campaign.run(&["-b", "99999"], &sample("magic"), &[]).status.code(), Some(1));
}

#[test]
fn variables_reach_the_target_and_end_a_dry_campaign() {
    let campaign = Campaign::new(&["a"]);
    let mut command = campaign.command(&[], "/bin/sh".as_ref(), &["-c", r#"[ "$A" = "b c" ] && read line"#]);
    log_of(command.envs([("AFL_TARGET_ENV", "A='b c' D=e"), ("AFL_EXIT_ON_TIME", "1")]).output().unwrap());
    assert!(campaign.count("time_wo_finds") >= 1);
}

#[test]
fn trimming_can_be_turned_off() {
    let seed = "a".repeat(100);
    for (value, is_whole) in [("1", true), ("", false)] {
        let campaign = Campaign::new(&[&seed]);
        let mut command = campaign.command(&["-E", "300", "-t", "5000"], &sample("magic"), &[]);
        log_of(command.env("AFL_DISABLE_TRIM", value).output().unwrap());
        assert_eq!(campaign.finds("queue")[0] == seed.as_bytes(), is_whole);
    }
}

#[test]
fn exploring_a_crash_queues_only_crashes() {
    let campaign = Campaign::new(&["a0", "zz"]);
    campaign.finish(&["-C", "-E", "1500", "-G", "2", "-t", "5000"], &sample("bugs"), &[]);
    let queue = campaign.finds("queue");
    assert!(queue.len() > 3 && queue.iter().all(|input| (b'a'..=b'i').contains(&input[0])), "{queue:?}");
    assert!(campaign.count("saved_crashes") > 0);

    let refused = Campaign::new(&["zz"]).run(&["-C"], &sample("bugs"), &[]);
    assert!(String::from_utf8_lossy(&refused.stderr).contains("no seed crashes"), "{refused:?}");
}

fn finished_campaign() -> Campaign {
    let campaign = Campaign::new(&["aaa", "AFL"]);
    campaign.finish(&["-E", "2000", "-T", "$(touch run)<b>"], &sample("magic"), &["@@"]);
    campaign
}

#[test]
fn afl_whatsup_and_afl_plot_read_our_folder() {
    let (campaign, plots) = (finished_campaign(), folder());
    let whatsup = Command::new("afl-whatsup").arg("-d").arg(campaign.out()).env("TERM", "xterm").output();
    let whatsup = whatsup.expect("run scripts/test, which installs AFL++");
    let report = String::from_utf8_lossy(&whatsup.stdout);
    let [corpus, crashes] = ["corpus_count", "saved_crashes"].map(|key| campaign.count(key));
    for wanted in
        [format!("/{corpus} ("), format!("Crashes saved : {crashes}"), "Total execs : 2 thousands".into()]
    {
        assert!(whatsup.status.success() && report.contains(&wanted), "{wanted}\n{whatsup:?}");
    }
    assert!(!campaign.out().join("run").exists());

    succeed(Command::new("afl-plot").arg(campaign.out().join("default")).arg(plots.path()));
    for picture in ["edges.png", "exec_speed.png", "high_freq.png", "low_freq.png"] {
        assert!(fs::read(plots.path().join(picture)).unwrap().starts_with(b"\x89PNG"), "{picture}");
    }
    assert!(
        fs::read_to_string(plots.path().join("index.html")).unwrap().contains("<td>__touch_run__b_</td>")
    );
}

#[test]
fn casr_afl_reports_our_crashes() {
    if ["casr-afl", "gdb"].iter().any(|tool| Command::new(tool).arg("--version").output().is_err()) {
        return skip("casr-afl or gdb is not installed (cargo install casr)");
    }
    let (campaign, home) = (finished_campaign(), folder());
    let reports = home.path().join("reports");
    succeed(
        Command::new("casr-afl").arg("--no-cluster").arg("-i").arg(campaign.out()).arg("-o").arg(&reports),
    );
    let report =
        files_in(&reports).into_iter().find(|file| file.extension().is_some_and(|it| it == "casrep"));
    assert!(fs::read_to_string(report.unwrap()).unwrap().contains("AbortSignal"));
}
