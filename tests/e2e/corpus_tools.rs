//! `ptfuzz cmin` and `ptfuzz tmin`.

use std::fs;
use std::path::Path;
use std::process::Output;

use crate::support::command::{Campaign, files_in, ptfuzz};
use crate::support::folder;
use crate::support::run::DELIVERIES;
use crate::support::sample::sample;

/// Runs a tool with the words of `line`, then `target` if there is one.
fn tool(line: &str, input: &Path, output: &Path, target: Option<(&str, &[&str])>) -> Output {
    let mut command = ptfuzz();
    command.args(line.split(' ')).arg("-i").arg(input).arg("-o").arg(output);
    if let Some((program, arguments)) = target {
        command.arg("--").arg(sample(program)).args(arguments);
    }
    command.output().unwrap()
}

/// The result, and the tool's own account.
#[track_caller]
fn tmin(options: &str, input: &[u8], target: (&str, &[&str])) -> (String, String) {
    let home = folder();
    let [large, small] = ["large", "small"].map(|name| home.path().join(name));
    fs::write(&large, input).unwrap();
    let output = tool(&format!("tmin {options}"), &large, &small, Some(target));
    assert!(output.status.success(), "{output:?}");
    (fs::read_to_string(small).unwrap(), String::from_utf8(output.stdout).unwrap())
}

#[test]
fn tmin_leaves_what_a_crash_needs_after_two_native_runs() {
    for arguments in DELIVERIES {
        let (result, account) = tmin("-Q -t 5000", &b"AFL and more".repeat(50), ("magic", arguments));
        assert!(result == "AFL" && account.contains(" 2 native"), "{result} {account}");
    }
}

#[test]
fn tmin_does_not_slip_to_another_bug_with_the_same_signal() {
    // Each of these letters aborts, in a place of its own, when it comes first.
    assert_eq!(tmin("-t 5000", b"cbcb", ("bugs", &[])).0, "c");
    assert_eq!(tmin("-t 5000", b"dddeeeee", ("bugs", &[])).0, "d");
}

#[test]
fn tmin_keeps_coverage_a_status_or_a_hang() {
    assert_eq!(tmin("-t 5000", b"AFxyz", ("magic", &[])).0, "AF");
    assert_eq!(tmin("-x -t 5000", b"hello", ("endings", &[])).0, "00000");
    assert_eq!(tmin("-H -t 300", b"Hang!", ("sluggish", &[])).0, "Hang");
}

#[test]
fn tmin_says_why_it_cannot_start() {
    let home = folder();
    let [input, output] = ["input", "output"].map(|name| home.path().join(name));
    for (line, content, advice) in
        [("tmin -t 50", "Hang", "-H"), ("tmin -H -t 5000", "a", "leave out -H"), ("tmin", "", "empty")]
    {
        fs::write(&input, content).unwrap();
        let refusal = tool(line, &input, &output, Some(("sluggish", &[])));
        assert!(String::from_utf8_lossy(&refusal.stderr).contains(advice), "{refusal:?}");
        assert!(refusal.status.code() == Some(1) && !output.exists());
    }
}

#[test]
fn cmin_keeps_the_smallest_file_for_each_path_and_sorts_out_crashes() {
    let corpus = Campaign::new(&["zzzz", "z", "AFz", "AFzz", "", "AFL!!", "AFL"]);
    fs::create_dir(corpus.seeds().join("deep")).unwrap();
    fs::write(corpus.seeds().join("deep/1"), "Az").unwrap();
    for (line, wanted) in [("cmin -Q", "AFz Az z"), ("cmin -C", "AFL"), ("cmin -A -e", "AFL AFz Az z")] {
        let home = folder();
        let run = || tool(line, &corpus.seeds(), home.path(), Some(("magic", &["@@"]))).status.code();
        assert_eq!(run(), Some(0));
        let mut kept =
            Vec::from_iter(files_in(home.path()).iter().map(|file| fs::read_to_string(file).unwrap()));
        kept.sort();
        assert_eq!(kept.join(" "), wanted);
        assert_eq!(run(), Some(1), "the folder is no longer empty");
    }
}

#[test]
fn a_campaign_lends_its_target_and_cmin_keeps_all_its_coverage() {
    let (campaign, home) = (Campaign::new(&[]), folder());
    campaign.finish(&["-E", "5000", "-t", "5000"], &sample("flow"), &["@@"]);
    let (queue, kept) = (campaign.out().join("default/queue"), home.path().join("kept"));
    assert!(tool("cmin", &campaign.out(), &kept, None).status.success());
    assert!(files_in(&kept).len() < files_in(&queue).len());
    let extremes_of = |corpus: &Path| {
        let maps = tool("showmap -q", corpus, "-".as_ref(), Some(("flow", &["@@"]))).stdout;
        let mut extremes = std::collections::BTreeMap::<String, (u8, u8)>::new();
        for (slot, bucket) in str::from_utf8(&maps).unwrap().lines().filter_map(|line| line.split_once(':')) {
            let (bucket, known) =
                (bucket.parse().unwrap(), extremes.entry(slot.into()).or_insert((u8::MAX, 0)));
            *known = (known.0.min(bucket), known.1.max(bucket));
        }
        extremes
    };
    assert!(extremes_of(&kept).len() > 20 && extremes_of(&kept) == extremes_of(&queue));

    let (seed, small) = (&files_in(&queue)[0], home.path().join("small"));
    assert!(tool("tmin -t 5000", seed, &small, None).status.success());
    assert_eq!(extremes_of(&small), extremes_of(seed));
    assert_eq!(tool("tmin -m 5", seed, &small, None).status.code(), Some(1));
}

#[test]
fn both_tools_take_conversations() {
    let conversation = |messages: &[&str]| {
        messages
            .iter()
            .fold("ptfuzz conversation\n".to_owned(), |text, message| text + &format!("{message:?}\n"))
    };
    let server = ("server", &["blocking", "tcp:8080"][..]);
    let crash = conversation(&["peer", "HI there", "ID me", "GO on", "quit"]);
    let result = tmin("--listen tcp:8080 -t 5000", crash.as_bytes(), server).0;
    assert_eq!(result, conversation(&["HI", "ID", "GO"]));

    let [short, long] = [["HI", "x"], ["HI", "x, at length"]].map(|messages| conversation(&messages));
    let (corpus, kept) = (Campaign::new(&[&long, &short, &crash]), folder());
    assert!(tool("cmin --listen tcp:8080", &corpus.seeds(), kept.path(), Some(server)).status.success());
    assert_eq!(files_in(kept.path()), [kept.path().join("1")]);
}
