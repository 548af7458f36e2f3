//! A target changes no file outside its scratch space.

use std::fs;
use std::os::unix::fs::MetadataExt;

use forksrv::Outcome;
use tempfile::TempDir;

use crate::support::command::files_in;
use crate::support::folder;
use crate::support::mode::Mode;
use crate::support::run::{Run, Subject};
use crate::support::sample::sample;

test_in_every_mode!(a_vandal_changes_nothing);

/// The letters that `targets/vandal.c` knows.
const WAYS: &str = "wamtcfulnrd";

fn vandal() -> (Subject, TempDir) {
    let host = folder();
    fs::write(host.path().join("victim"), "precious").unwrap();
    (Subject::new(sample("vandal"), &["@@"]).env("VANDAL_FOLDER", host.path()), host)
}

/// Everything about the folder's files that a vandal could change.
fn describe(host: &TempDir) -> Vec<String> {
    let files = files_in(host.path()).into_iter().map(|path| {
        let (status, content) = (path.metadata().unwrap(), fs::read(&path).unwrap());
        format!("{path:?} {:o} {} \"{}\"", status.mode(), status.mtime(), content.escape_ascii())
    });
    files.collect()
}

#[test]
fn native_vandalism_is_noticed() {
    for way in WAYS.bytes() {
        let (subject, host) = vandal();
        let before = describe(&host);
        subject.native(&[way]);
        assert_ne!(describe(&host), before, "{}", way as char);
    }
}

fn a_vandal_changes_nothing(mode: Mode) {
    for early in ["", WAYS] {
        let (subject, host) = vandal();
        let before = describe(&host);
        let subject = subject.env("VANDAL_EARLY", early);
        {
            let mut executor = subject.start(mode);
            assert_eq!(describe(&host), before, "at the start");
            for way in WAYS.chars() {
                let run = Run::of(&mut executor, &[way as u8]);
                assert_eq!(run.outcome, Outcome::Exited(0), "{way}: {}", run.stderr_text());
                assert!(
                    String::from_utf8_lossy(&run.stdout).contains(&format!("{way}: ")),
                    "{way} was not tried"
                );
                assert_eq!(describe(&host), before, "after {way}");
            }
        }
        assert_eq!(describe(&host), before, "after the executor has gone");
    }
}
