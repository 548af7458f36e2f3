//! What the eBPF observer adds, shown on a 32-bit helper, which gets no agent.

use std::assert_matches;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use forksrv::Outcome::{Crashed, Exited, TimedOut};
use forksrv::{Config, Executor, Native, Target, Tracer};
use nix::libc::SIGSEGV;

use crate::support::command::{Campaign, ptfuzz};
use crate::support::run::AMPLE_TIME;
use crate::support::sample::{build, sample};
use crate::support::{folder, skip};

/// The sandbox refuses 32-bit system calls, so this runs without it.
fn spawner(helper_name: &str) -> Option<(Target, PathBuf)> {
    let helper = build(
        helper_name,
        &["helper32.c", "-m32", "-nostdlib", "-static", "-fno-pie", "-fno-stack-protector"],
    );
    if let Err(why) = Command::new(&helper).arg("h").status() {
        skip(&format!("this kernel runs no 32-bit programs: {why}"));
        return None;
    }
    let env = vec![("HELPER".into(), helper.clone().into())];
    Some((Target { program: sample("spawner").into(), env, no_sandbox: true, ..Target::default() }, helper))
}

/// Under each tracer, without the observer and, where it is permitted, with it.
fn each_executor(target: &Target, check: impl Fn(Executor, bool)) {
    let is_permitted = ebpf::probe().inspect_err(|why| skip(&why.to_string())).is_ok();
    for tracer in [Tracer::Soft, Tracer::PtEmulated, Tracer::None].map(Some) {
        for observed in [false, true].into_iter().filter(|&observed| is_permitted || !observed) {
            let config =
                Config { target: target.clone(), tracer, no_observer: !observed, ..Config::default() };
            check(Executor::start(&config).unwrap(), observed);
        }
    }
}

#[test]
fn only_the_observer_sees_a_crash_that_a_helper_keeps_to_itself() {
    let Some((target, _)) = spawner("helper32") else { return };
    // The helper faults plainly, under a handler that exits, and in a child that it waits for.
    let cases = [("wf", true), ("nf", true), ("wh", false), ("nh", false), ("wc", false), ("nc", false)];
    let native = Native::new(&target).unwrap();
    for (input, _) in cases {
        assert_eq!(
            native.run(input.as_bytes(), AMPLE_TIME, true).unwrap().outcome,
            Crashed(SIGSEGV),
            "{input}"
        );
    }
    each_executor(&target, |mut executor, observed| {
        for (input, is_plain) in cases {
            let expected = if observed || is_plain { Crashed(SIGSEGV) } else { Exited(0) };
            assert_eq!(executor.run(input.as_bytes(), AMPLE_TIME).unwrap(), expected, "{input} {observed}");
            assert_eq!(executor.run(b"", AMPLE_TIME).unwrap(), Exited(0));
        }
    });
}

#[test]
fn a_32_bit_helper_that_the_sandbox_cannot_run_is_no_crash() {
    let Some((target, _)) = spawner("helper32") else { return };
    let target = Target { no_sandbox: false, ..target };
    assert_eq!(Native::new(&target).unwrap().run(b"wf", AMPLE_TIME, true).unwrap().outcome, Exited(0));
    each_executor(&target, |mut executor, _| assert_eq!(executor.run(b"wf", AMPLE_TIME).unwrap(), Exited(0)));
}

fn is_running(program: &Path) -> bool {
    let (program, processes) = (program.canonicalize().unwrap(), fs::read_dir("/proc").unwrap().flatten());
    processes.filter_map(|process| fs::read_link(process.path().join("exe")).ok()).any(|exe| exe == program)
}

#[test]
fn a_process_that_leaves_the_group_ends_with_the_run() {
    let Some((target, helper)) = spawner("daemon32") else { return };
    each_executor(&target, |mut executor, _| {
        let outcome = executor.run(b"wd", Duration::from_millis(200)).unwrap();
        assert_matches!(outcome, Exited(0) | TimedOut);
        assert!(!is_running(&helper));
    });
}

#[test]
fn the_statistics_and_the_first_lines_name_what_ran() {
    let usual = if ebpf::probe().is_ok() { "ebpf" } else { "none" };
    for (options, expected) in [(&["-E", "100"][..], usual), (&["-E", "100", "--no-observer"], "none")] {
        let campaign = Campaign::new(&["a"]);
        let said = String::from_utf8(campaign.run(options, &sample("magic"), &["@@"]).stderr).unwrap();
        assert!(said.contains(&format!("observer: {expected}")), "{said}");
        assert_eq!(said.contains("goes unseen"), expected == "none", "{said}");
        assert_eq!((&*campaign.stats()["observer"], campaign.count("observer_dropped")), (expected, 0));
    }
}

#[test]
fn nothing_stays_loaded_after_a_kill() {
    if let Err(why) = ebpf::probe() {
        return skip(&why.to_string());
    }
    let (out, mut command) = (folder(), ptfuzz());
    command.arg("-o").arg(out.path().join("out")).arg(sample("faults")).stderr(Stdio::null());
    let mut fuzzer = command.spawn().unwrap();
    let wait_until = |done: &dyn Fn() -> bool| {
        (0..AMPLE_TIME.as_millis() / 10).any(|_| {
            done() || {
                thread::sleep(Duration::from_millis(10));
                false
            }
        })
    };
    let has_started = wait_until(&|| out.path().join("out/default/fuzzer_stats").exists());
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", fuzzer.id())).unwrap().flatten();
    let infos: String = descriptors.filter_map(|info| fs::read_to_string(info.path()).ok()).collect();
    let held: Vec<u32> =
        infos.lines().filter_map(|line| line.strip_prefix("prog_id:")?.trim().parse().ok()).collect();
    let loaded = || {
        let ids = aya::programs::loaded_programs().map_while(Result::ok).map(|program| program.id());
        ids.filter(|id| held.contains(id)).count()
    };
    let before = loaded();
    fuzzer.kill().unwrap();
    fuzzer.wait().unwrap();
    assert!(has_started && !held.is_empty());
    if before == 0 {
        return skip("listing eBPF programs needs CAP_SYS_ADMIN");
    }
    assert!(wait_until(&|| loaded() == 0));
}
