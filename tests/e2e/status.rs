//! `ptfuzz status`, the exit status for CI, and the command line's own documents.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::command::{Campaign, ptfuzz};
use crate::support::folder;
use crate::support::sample::{sample, succeed};

fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn status(folder: &Path) -> Value {
    serde_json::from_str(&printed(ptfuzz().args(["status", "--json"]).arg(folder))).unwrap()
}

#[test]
fn status_covers_every_instance_whoever_wrote_it() {
    let campaign = Campaign::new(&["AFL", "aaa"]);
    campaign.finish(&["-E", "100"], &sample("magic"), &[]);
    let peer = campaign.out().join("peer");
    fs::create_dir(&peer).unwrap();
    let stats = "\u{feff}run_time : 61\r\nlast_update : 9\r\nexecs_done : 500\r\nsaved_crashes : 4\r\n\
                 stability : 97.50%\r\nafl_version : ++4.04c\r\nafl_banner : \x1b[2J\r\n";
    fs::write(peer.join("fuzzer_stats"), stats).unwrap();
    let lock = File::open(&peer).unwrap();
    lock.lock().unwrap();

    let report = status(&campaign.out());
    let [ours, theirs] = &report["instances"].as_array().unwrap()[..] else { panic!("{report}") };
    assert!(
        ours["name"] == "default" && ours["bugs"] == 1 && ours["edges"] == campaign.count("edges_found"),
        "{ours}"
    );
    assert!(theirs["running"] == true && theirs["seconds"] == 61 && theirs["bugs"].is_null(), "{theirs}");
    assert_eq!(report["total"]["runs"], campaign.count("execs_done") + 500);
    assert_eq!(&status(&peer)["instances"][0], theirs);

    let table = printed(ptfuzz().arg("status").arg(campaign.out()));
    for wanted in ["peer      running  0:01:01", "97%", "AFL++4.04c on \\u{1b}[2J"] {
        assert!(table.contains(wanted), "{table}");
    }
    assert_eq!(ours["running"], false);
    assert_eq!(ptfuzz().arg("status").arg(campaign.seeds()).output().unwrap().status.code(), Some(1));
}

#[test]
fn only_a_new_bug_fails_a_session() {
    let campaign = Campaign::new(&["zz"]);
    let session = |options: &[&str], seed: &str| {
        fs::write(campaign.seeds().join(seed), seed).unwrap();
        campaign
            .run(&[&["-E", "1", "-t", "5000"], options].concat(), &sample("bugs"), &[])
            .status
            .code()
            .unwrap()
    };
    assert_eq!(session(&["--fail-on-bug"], "yy"), 0);
    assert_eq!(session(&["--fail-on-bug"], "a0"), 2);
    // The same bug by another path.
    assert_eq!(session(&["--fail-on-bug"], "a1"), 0);
    assert_eq!(session(&["--fail-on-bug"], "b0"), 2);
    assert_eq!(session(&[], "c0"), 0);
    assert_eq!(campaign.count("distinct_bugs"), 3);
}

#[test]
fn completions_and_the_man_page_know_the_commands() {
    let home = folder();
    let script = home.path().join("ptfuzz.bash");
    fs::write(&script, printed(ptfuzz().args(["completions", "bash"]))).unwrap();
    succeed(Command::new("bash").arg("-n").arg(&script));
    let complete = r#". "$0"; COMP_WORDS=(ptfuzz tmin --ex); COMP_CWORD=2; _ptfuzz ptfuzz --ex tmin; echo "${COMPREPLY[@]}""#;
    assert!(printed(Command::new("bash").args(["-c", complete]).arg(&script)).contains("--exact"));

    let page = printed(ptfuzz().arg("manual"));
    for wanted in [".TH ptfuzz 1", ".SH \"PTFUZZ CMIN\"", r"\-\-fail\-on\-bug", r"ptfuzz readelf \-a @@"] {
        assert!(page.contains(wanted), "{wanted}");
    }
}
