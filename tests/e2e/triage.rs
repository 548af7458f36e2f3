//! `ptfuzz triage` and `ptfuzz replay`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use forksrv::{Native, Target};
use serde_json::Value;

use crate::support::command::{Campaign, ptfuzz};
use crate::support::daemons::has_namespaces;
use crate::support::folder;
use crate::support::run::AMPLE_TIME;
use crate::support::sample::{WITH_SYMBOLS, build, sample, succeed};

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// From another directory than the campaign's.
fn triage(out: &Path, options: &[&str]) -> String {
    let output = ptfuzz().current_dir("/").arg("triage").arg(out).args(options).output().unwrap();
    assert!(output.status.success(), "{}", text(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn bugs_in(out: &Path) -> Vec<Value> {
    serde_json::from_str::<Value>(&triage(out, &["--json"])).unwrap()["bugs"].as_array().unwrap().clone()
}

/// The signal that ends a reproducing command.
fn signal_from(bug: &Value) -> Option<i32> {
    let status = Command::new("bash").args(["-c", bug["command"].as_str().unwrap()]).output().unwrap().status;
    status.signal().or(status.code().map(|code| code - 128))
}

/// Every way to each planted bug, each by some path.
fn planted_inputs() -> impl Iterator<Item = [u8; 4]> {
    let ways = [(b'a', 2, 2), (b'b', 2, 1), (b'c', 4, 2), (b'd', 3, 3), (b'e', 2, 2)];
    ways.into_iter().flat_map(|(bug, thirds, fourths): (u8, u8, u8)| {
        (0..thirds * fourths).map(move |way| [bug, way, way % thirds, way / thirds])
    })
}

fn planted(flags: &[&str]) -> std::path::PathBuf {
    build("planted", &[&["planted.c", "-g", "-fno-stack-protector"], flags].concat())
}

#[test]
fn five_planted_bugs_are_five_in_every_kind_of_build() {
    for flags in [&[][..], &["-static"], &["-O0"], &["-fstack-protector-all"]] {
        let native = Native::new(&Target { program: planted(flags).into(), ..Target::default() }).unwrap();
        let mut planted_by_found: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for input in planted_inputs() {
            let bug = native.confirm(&input, AMPLE_TIME).unwrap().run.bug();
            planted_by_found.entry(bug.map(|bug| bug.0)).or_default().insert(input[0] as char);
        }
        let mut groups = Vec::from_iter(planted_by_found.values().map(String::from_iter));
        groups.sort();
        assert_eq!(groups, ["a", "b", "c", "d", "e"], "{flags:?}: {planted_by_found:#?}");
    }
}

#[test]
fn triage_reports_each_bug_once_with_names_from_a_debug_file() {
    let (home, campaign) = (folder(), Campaign::new(&["fine"]));
    let in_home =
        |program: &str, arguments: &[&str]| succeed(Command::new(program).current_dir(&home).args(arguments));
    fs::copy(planted(&[]).with_file_name(WITH_SYMBOLS), home.path().join("full")).unwrap();
    in_home("objcopy", &["--only-keep-debug", "full", "planted.debug"]);
    in_home("objcopy", &["--strip-all", "--add-gnu-debuglink=planted.debug", "full", "planted"]);
    succeed(campaign.command(&["-E", "1", "-t", "5000"], "./planted".as_ref(), &["@@"]).current_dir(&home));
    let crashes = campaign.out().join("default/crashes");
    for (id, input) in planted_inputs().chain([*b"fine"]).enumerate() {
        fs::write(crashes.join(format!("id:{id:06}")), [&input[..], b"and a tail"].concat()).unwrap();
    }

    let bugs = bugs_in(&campaign.out());
    let of_kind =
        |kind: &str| bugs.iter().find(|bug| bug["kind"] == kind).unwrap_or_else(|| panic!("{bugs:#?}"));
    let inputs = bugs.iter().map(|bug| bug["inputs"].as_array().unwrap().len());
    assert_eq!((bugs.len(), inputs.sum()), (5, planted_inputs().count()));
    for bug in &bugs {
        assert!(fs::read(bug["minimised"].as_str().unwrap()).unwrap().len() <= 4, "{bug:#}");
        assert_eq!(bug["stderr"], "reading");
        assert_eq!(signal_from(bug), Some(if bug["kind"] == "SIGFPE" { 8 } else { 11 }), "{bug:#}");
    }
    let store = of_kind("SIGSEGV");
    let (frame, instruction) = (&store["frames"][0], store["instruction"].as_str().unwrap());
    assert!(store["access"]["kind"] == "write" && instruction.starts_with("mov [r"), "{store:#}");
    assert!(frame["module"] == "planted" && frame["function"] == "stores_through_junk" && frame["line"] == 9);
    assert_eq!(of_kind("SIGFPE")["frames"][0]["function"], "divides");
    assert_eq!(of_kind("smashed stack")["overwritten_at"][0]["function"], "smashes");
    assert_eq!(of_kind("smashed stack")["function"], "smashes");
    assert_eq!(of_kind("wild jump")["frames"][0]["function"], "jumps_to_junk");
    assert_eq!(of_kind("stack exhaustion")["signal"], "SIGSEGV");

    // What is known is not run again, until the target changes.
    let known = campaign.out().join("default/triage/known.json");
    let mut memo: Value = serde_json::from_slice(&fs::read(&known).unwrap()).unwrap();
    let remembered = memo["bugs"].as_object_mut().unwrap().values_mut();
    remembered
        .filter(|bug| !bug.as_str().is_some_and(|bug| bug.starts_with("arith")))
        .for_each(|bug| *bug = Value::Null);
    fs::write(&known, memo.to_string()).unwrap();
    assert!(triage(&campaign.out(), &[]).contains("\n1 bug in 2 inputs\n"));
    in_home("touch", &["-d", "yesterday", "planted"]);
    let report = triage(&campaign.out(), &[]);
    assert!(report.contains("\n5 bugs in ") && report.contains("1 input with no bug now"), "{report}");
}

#[test]
fn a_finding_that_times_out_is_not_taken_for_one_without_a_bug() {
    let campaign = Campaign::new(&["true"]);
    campaign.finish(&["-E", "1", "-t", "5000"], "/bin/sh".as_ref(), &["@@"]);
    fs::write(campaign.out().join("default/crashes/id:000000"), "while :; do :; done").unwrap();
    let report: Value = serde_json::from_str(&triage(&campaign.out(), &["--json", "-t", "1"])).unwrap();
    let lengths = ["timed_out", "not_reproduced"].map(|list| report[list].as_array().unwrap().len());
    assert_eq!(lengths, [1, 0], "{report:#}");
}

#[test]
fn hostile_names_stay_text() {
    let (home, campaign) = (folder(), Campaign::new(&["fine", "a\0\0\0\x1b[2J$(touch pwned)"]));
    let name = "<script>$(touch pwned)`touch pwned`'\x1b[31m\n";
    let program = home.path().join(name);
    let mut objcopy = Command::new("objcopy");
    objcopy.args(["--strip-debug", "--redefine-sym", &format!("stores_through_junk={name}")]);
    succeed(objcopy.arg(planted(&[]).with_file_name(WITH_SYMBOLS)).arg(&program));
    succeed(campaign.command(&["-E", "1", "-t", "5000"], &program, &["@@", name]).current_dir(&home));

    let (report, bugs) = (triage(&campaign.out(), &[]), bugs_in(&campaign.out()));
    assert!(report.contains(r" in <script>$(touch pwned)`touch pwned`'\u{1b}[31m\n"), "{report}");
    assert!(!report.contains(|character: char| character.is_control() && character != '\n'), "{report}");
    assert_eq!(signal_from(&bugs[0]), Some(11));
    assert!(!home.path().join("pwned").exists());
}

#[test]
fn replay_shows_the_output_and_how_the_run_ended() {
    let (home, campaign) = (folder(), Campaign::new(&["fine", "b123 and more"]));
    let replay = |file: &Path, rest: &[&str]| {
        let output = ptfuzz().arg("replay").arg(file).args(rest).output().unwrap();
        (output.status.code().unwrap(), text(&output.stdout) + &text(&output.stderr))
    };
    campaign.finish(&["-E", "1", "-t", "5000"], &planted(&[]), &[]);
    let crash = crate::support::command::files_in(&campaign.out().join("default/crashes")).pop().unwrap();
    let (status, said) = replay(&crash, &[]);
    assert!(
        status == 2 && said.starts_with("reading  and more\n") && said.contains("SIGFPE at planted+0x"),
        "{said}"
    );
    let fine = crate::support::command::files_in(&campaign.out().join("default/queue")).remove(0);
    assert_eq!(replay(&fine, &[]).0, 0);
    assert_eq!(replay(&fine, &["--crash-exit-code", "0"]).0, 2);

    let loose = home.path().join("loose");
    fs::write(&loose, "text\n").unwrap();
    let (status, said) = replay(&loose, &[]);
    assert!(status == 1 && said.contains("name its target"), "{said}");
    let (status, said) = replay(&loose, &["--", "cat", "@@"]);
    assert!(status == 0 && said.starts_with("text\n") && said.contains("exit status 0"), "{said}");
    let piped = ptfuzz().args(["replay", "/dev/stdin", "cat"]).stdin(Stdio::piped()).output().unwrap();
    assert!(piped.status.success(), "{piped:?}");
    assert_eq!(replay(&loose, &["-t", "50", "--", "tail", "-f", "@@"]).0, 1);
}

#[test]
fn gdb_stops_at_a_heap_error_inside_the_sandbox() {
    let home = folder();
    let input = home.path().join("input");
    fs::write(&input, "e").unwrap();
    let mut replay = ptfuzz();
    replay.args(["replay", "--gdb"]).arg(&input).arg(sample("heap").with_file_name(WITH_SYMBOLS)).arg("@@");
    let mut replay =
        replay.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    replay.stdin.take().unwrap().write_all(b"continue\nbacktrace\ninfo proc cmdline\nquit\n").unwrap();
    let output = replay.wait_with_output().unwrap();
    let said = text(&output.stdout) + &text(&output.stderr);
    assert!(
        said.contains("SIGSEGV") && said.contains("in reads_freed") && said.contains("/ptfuzz-"),
        "{said}"
    );
}

#[test]
fn a_daemons_crash_is_minimised_and_shown_by_a_plain_client() {
    if !has_namespaces() {
        return;
    }
    let (home, campaign) = (folder(), Campaign::new(&["hello"]));
    let options = ["-E", "1", "-t", "5000", "--listen", "unix:socket"];
    succeed(campaign.command(&options, &sample("server"), &["poll", "unix:socket"]).current_dir(&home));
    let crash = campaign.out().join("default/crashes/id:000000");
    fs::write(&crash, "ptfuzz conversation\n\"HI there\"\n\"ID '$(x)\"\n\"GO on\"\n\"more\"\n").unwrap();
    let replay = ptfuzz().arg("replay").arg(&crash).output().unwrap();
    assert_eq!((replay.status.code(), text(&replay.stdout)), (Some(2), "hello\nok 1\nok 2\n".into()));

    let bugs = bugs_in(&campaign.out());
    let minimised = fs::read_to_string(bugs[0]["minimised"].as_str().unwrap()).unwrap();
    assert_eq!(minimised, "ptfuzz conversation\n\"HI\"\n\"ID\"\n\"GO\"\n");
    assert_eq!(signal_from(&bugs[0]), Some(11), "{bugs:#?}");
}
