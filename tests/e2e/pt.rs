//! The PT path where it departs from the easy case, under emulation; `ptfuzz doctor`; the hardware script.

use std::fs;
use std::process::{Command, Output};
use std::time::Duration;

use forksrv::pt::{Flaw, Loss, MIN_RING_SIZE, Setup, Support};
use forksrv::{Config, Executor, Outcome, Reset, Tracer};
use serde_json::Value;

use crate::support::command::{Campaign, ptfuzz};
use crate::support::coverage::{Edges, differences, last_run};
use crate::support::run::{AMPLE_TIME, Subject};
use crate::support::sample::{build, sample};
use crate::support::{folder, in_checkout};

const RESETS: [Reset; 2] = [Reset::Snapshot, Reset::Fork];

fn start(subject: &Subject, tracer: Tracer, reset: Reset, pt: Setup) -> Executor {
    let target = subject.target.clone();
    Executor::start(&Config { target, tracer: Some(tracer), reset: Some(reset), pt, ..Config::default() })
        .unwrap()
}

fn edges(executor: &mut Executor, input: &str) -> Edges {
    executor.run(input.as_bytes(), AMPLE_TIME).unwrap();
    assert_eq!(executor.trace_stats().flaw, None, "{input}");
    last_run(executor)
}

/// Returns the executors with emulated PT.
#[track_caller]
fn assert_agrees_with_soft(subject: &Subject, pt: Setup, inputs: &[&str]) -> [Executor; 2] {
    RESETS.map(|reset| {
        let mut soft = start(subject, Tracer::Soft, reset, Setup::default());
        let mut emulated = start(subject, Tracer::PtEmulated, reset, pt);
        for input in inputs {
            let expected = edges(&mut soft, input);
            let differences = differences(&edges(&mut emulated, input), &expected);
            assert!(!expected.is_empty() && differences.is_empty(), "{reset:?}, {input}:\n{differences}");
        }
        emulated
    })
}

fn turns() -> Subject {
    Subject::new(sample("turns"), &["@@"])
}

#[test]
fn a_cpu_without_filters_gives_the_same_edges() {
    let plugin = build("plugin.so", &["library.c", "-shared", "-fPIC", "-Wl,-rpath,/plugin.so"]);
    let linked = build("liblinked.so", &["library.c", "-shared", "-fPIC", "-Wl,-rpath,/liblinked.so"]);
    let modules = build("modules", &["modules.c", linked.to_str().unwrap(), "-ldl"]);
    let cases: [(_, &[&str]); 5] = [
        (sample("flow"), &["0", "fuzz", "2", "jump tables"]),
        (sample("threads"), &["several workers", "ab!", "x"]),
        (sample("children"), &["fork", "vfork", "-"]),
        (sample("endings"), &["wild-call", "segv", "handled", "fine"]),
        (modules, &["plug", "linked only", "plug again"]),
    ];
    for (program, inputs) in cases {
        let subject = Subject::new(program, &["@@"]).env("PLUGIN", &plugin);
        for mut executor in
            assert_agrees_with_soft(&subject, Setup { no_filters: true, ..Setup::default() }, inputs)
        {
            assert_eq!(executor.traced_code().unwrap().filter, []);
        }
    }
}

#[test]
fn generated_code_in_the_trace_is_decoded_after_it_has_gone() {
    let subject = Subject::new(sample("generated"), &["@@"]);
    let inputs = ["cccc", "-c--cc", "--", "cccc"];
    for executor in assert_agrees_with_soft(&subject, Setup { no_filters: true, ..Setup::default() }, &inputs)
    {
        assert_eq!(executor.trace_stats().repeated, 1, "only the first run finds no code");
    }
}

#[test]
fn two_filters_keep_libc_out_and_cope_with_generated_code() {
    // Libraries are mapped downwards in this order, so libc lies between the two covered ones.
    let [first, last] = ["libfirst.so", "liblast.so"]
        .map(|name| build(name, &["library.c", "-shared", "-fPIC", &format!("-Wl,-rpath,/{name}")]));
    let libraries = [first.to_str().unwrap(), "-lc", last.to_str().unwrap()];
    let program = build("generated", &[&["generated.c", "-Wl,--no-as-needed"], &libraries[..]].concat());
    let subject = Subject::new(program, &["@@"]);
    let traced_bytes = |executor: &mut Executor| -> usize {
        executor.traced_code().unwrap().segments.iter().map(|(_, bytes)| bytes.len()).sum()
    };
    let mut executor = start(&subject, Tracer::PtEmulated, Reset::Snapshot, Setup::default());
    assert!(traced_bytes(&mut executor) < 100 << 10, "libc alone is ten times that");
    assert_agrees_with_soft(&subject, Setup::default(), &["cccc", "-c--cc", "--", "cccc"]);
}

#[test]
fn the_ring_grows_for_a_long_run() {
    let plain = Setup { plain_emulation: true, ..Setup::default() };
    for executor in assert_agrees_with_soft(&turns(), plain, &["5", "400000", "5"]) {
        // Seven bytes a turn, and the ring starts at 1 MiB.
        let stats = executor.trace_stats();
        assert_eq!((stats.ring_size, stats.repeated, stats.lost), (4 << 20, 2, 0));
    }
}

#[test]
fn a_run_that_overflowed_is_made_again() {
    for executor in assert_agrees_with_soft(&turns(), Setup::default(), &["2000"; 130]) {
        let stats = executor.trace_stats();
        assert!(stats.repeated > 0 && stats.lost == 0, "{stats:?}");
    }
}

#[test]
fn a_cut_trace_gives_no_hits_unless_the_run_timed_out() {
    let pt = Setup { fixed_ring: Some(MIN_RING_SIZE), plain_emulation: true, ..Setup::default() };
    let mut executor = start(&turns(), Tracer::PtEmulated, Reset::Snapshot, pt);
    let before = edges(&mut executor, "9");

    assert_eq!(executor.run(b"100000", AMPLE_TIME).unwrap(), Outcome::Exited(0));
    let stats = executor.trace_stats();
    assert_eq!((stats.flaw, stats.lost), (Some(Flaw::Capture(Loss::Truncated)), 1));
    assert!(!executor.trace_is_whole() && executor.hits().is_empty());

    // A busy machine may stop the hang before it has filled the ring.
    let mut limit = Duration::from_millis(10);
    while executor.run(b"-1", limit).unwrap() == Outcome::TimedOut && executor.trace_is_whole() {
        limit *= 2;
    }
    let hang = last_run(&executor);
    assert!(!hang.is_empty() && hang.keys().all(|edge| before.contains_key(edge)));
    assert_eq!(executor.trace_stats().lost, 1);
    assert_eq!(edges(&mut executor, "9"), before);
}

#[test]
fn a_campaign_counts_its_overflows_and_stays_stable() {
    let campaign = Campaign::new(&["fuzz"]);
    campaign.finish(&["--tracer", "pt-emulated", "-E", "1000", "-t", "5000"], &sample("flow"), &["@@"]);
    assert!(campaign.count("traces_repeated") > 0);
    assert_eq!((campaign.count("traces_lost"), &*campaign.stats()["stability"]), (0, "100.00%"));
}

#[track_caller]
fn assert_names_each_cause(output: &Output, stream: &[u8], success: bool) {
    let text = String::from_utf8_lossy(stream);
    assert_eq!(output.status.success(), success, "{text}");
    for missing in Support::probe().unwrap_err().missing {
        assert!(text.contains(&missing.to_string()) && text.contains(missing.fix()), "{text}");
    }
}

fn test_pt(options: &[&str]) -> Output {
    let (work, mut script) = (folder(), Command::new(in_checkout("scripts/test-pt")));
    script.args([
        "--seconds",
        "1",
        "--programs",
        "readelf",
        "--ptfuzz",
        env!("CARGO_BIN_EXE_ptfuzz"),
        "--work",
    ]);
    script.arg(work.path()).args(options).output().unwrap()
}

#[test]
fn pt_is_used_where_it_works_and_explained_where_it_is_absent() {
    let (campaign, program) = (Campaign::new(&["aaa"]), sample("magic"));
    let forced = campaign.run(&["--tracer", "pt", "-E", "10"], &program, &["@@"]);
    let Err(unavailable) = Support::probe() else {
        assert!(forced.status.success(), "{}", String::from_utf8_lossy(&forced.stderr));
        return assert_eq!(campaign.stats()["tracer"], "pt");
    };
    assert_names_each_cause(&forced, &forced.stderr, false);
    let doctor = ptfuzz().arg("doctor").output().unwrap();
    assert_names_each_cause(&doctor, &doctor.stdout, true);
    let script = test_pt(&[]);
    assert_names_each_cause(&script, &script.stdout, false);

    let automatic = campaign.run(&["-E", "10"], &program, &["@@"]);
    assert!(String::from_utf8_lossy(&automatic.stderr).contains(&unavailable.summary()));
    assert_eq!(campaign.stats()["tracer"], "soft");
}

#[test]
fn the_hardware_script_passes_on_emulated_pt() {
    let output = test_pt(&["--emulated"]);
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains("Emulated PT passed"), "{stdout}{stderr}");
}

fn checks(report: &[u8], topic: &str) -> Vec<Value> {
    let report: Value = serde_json::from_slice(report).unwrap();
    report["checks"].as_array().unwrap().iter().filter(|check| check["topic"] == topic).cloned().collect()
}

#[test]
fn doctor_runs_the_self_check_and_saves_its_report() {
    let saved = folder();
    let output =
        ptfuzz().args(["doctor", "--json", "--emulated", "--save"]).arg(saved.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    for topic in ["soft", "pt"] {
        let statuses: Vec<_> =
            checks(&output.stdout, topic).iter().map(|check| check["status"].clone()).collect();
        assert_eq!(statuses, ["ok", "ok"], "{topic}");
    }
    assert_eq!(fs::read(saved.path().join("doctor.json")).unwrap(), output.stdout);
    assert!(fs::read_to_string(saved.path().join("machine.txt")).unwrap().contains("model name"));
}

#[test]
fn doctor_fails_on_a_limit_that_stops_campaigns() {
    for (limit, topic, fix) in
        [("-n 256", "descriptors", "ulimit -n 1024"), ("-f 1000", "file-size", "ulimit -f")]
    {
        let line = format!("ulimit {limit} && exec \"$0\" doctor --json");
        let output = Command::new("sh").args(["-c", &line, env!("CARGO_BIN_EXE_ptfuzz")]).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{limit}");
        let check = &checks(&output.stdout, topic)[0];
        assert!(check["status"] == "broken" && check["fix"].as_str().unwrap().contains(fix), "{check}");
    }
}
