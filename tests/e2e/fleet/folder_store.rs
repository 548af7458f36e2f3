//! `--sync` with a shared folder.

use std::fs::{self, File};
use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::stat::Mode;
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::{Host, Running, bomb, key, pack, paths_of};
use crate::support::command::{Campaign, files_in, ptfuzz};
use crate::support::folder;
use crate::support::sample::{sample, succeed};

fn put(store: &Path, path: &str, bytes: &[u8]) {
    let path = store.join(path);
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, bytes)).unwrap();
}

fn assert_syncs_on_other_cores(running: &Running) {
    let cores = |thread: i32| {
        let set = sched_getaffinity(Pid::from_raw(thread)).unwrap();
        Vec::from_iter((0..CpuSet::count()).filter(|&core| set.is_set(core).unwrap()))
    };
    let mut threads = fs::read_dir(format!("/proc/{}/task", running.pid())).unwrap().flatten();
    let sync =
        threads.find(|thread| fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"sync\n"));
    let sync = cores(sync.unwrap().file_name().to_str().unwrap().parse().unwrap());
    let fuzzing = cores(running.pid().as_raw());
    assert!(cores(0).len() == 1 || !sync.contains(&fuzzing[0]), "{sync:?} {fuzzing:?}");
}

#[test]
fn a_mistyped_store_is_refused() {
    for (place, message) in
        [("s3:/bucket", "lacks a slash"), ("/bin/sh", "is a file"), ("s4://bucket", "unknown kind")]
    {
        let output = Host::new(&[]).command(&["--sync", place, "-E", "1"]).output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(message),
            "{output:?}"
        );
    }
}

#[test]
fn a_host_with_nothing_gets_everything_and_nothing_goes_up_twice() {
    let root = folder();
    let store = root.path().join("new/store");
    let (path, url) = (store.to_str().unwrap(), format!("file://{}", store.display()));
    for _ in 0..2 {
        let first = Host::new(&["dull", &key(0), &bomb(0)]);
        succeed(&mut first.command(&["--sync", path, "-E", "1"]));
    }
    // Too long a period for anything but the start and the end.
    let second = Host::new(&[]);
    let running = second.start(&["--sync", &url, "--sync-every", "9999"]);
    assert!(second.wait_for("queue", &key(0)).contains(",sync:seeds+"));
    second.wait_for("crashes", &bomb(0));
    second.find("default", "queue", &key(1));
    assert_syncs_on_other_cores(&running);
    running.stop();
    assert_eq!(files_in(&store.join("seeds")).len(), 1);
    assert_eq!(files_in(&store.join("findings")).len(), 1);
    let status = ptfuzz().args(["status", path]).output().unwrap();
    assert!(String::from_utf8_lossy(&status.stdout).contains("in all: 0 of 3 running"), "{status:?}");

    let before = files_in(&store.join("inputs"));
    let third = Host::new(&["dull", &key(0), &bomb(0)]);
    let running = third.start(&["--sync", path, "-j", "2"]);
    assert!(third.wait_for("queue", &key(1)).contains(",sync:inputs+"));
    running.stop();
    succeed(&mut second.command(&["--sync", path, "-E", "1"]));
    assert_eq!(files_in(&store.join("inputs")), before);
}

#[test]
fn a_store_of_another_target_is_refused_and_left_alone() {
    let store = folder();
    let options = ["--sync", store.path().to_str().unwrap(), "-E", "1"];
    // A campaign that cannot start makes no claim.
    let other = Host::new(&["other"]);
    assert!(!other.0.run(&options, "/no/such/program".as_ref(), &[]).status.success());
    succeed(&mut Host::new(&["dull"]).command(&options));
    let output = other.0.run(&options, &sample("magic"), &["@@"]);
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && message.contains("for another command (vault @@)"), "{message}");
    assert_eq!(files_in(&store.path().join("seeds")).len(), 1);
}

#[test]
fn bad_objects_are_skipped() {
    let store = folder();
    let store = store.path();
    let mut generation = 0;
    let mut announce = |object: &[u8]| {
        generation += 200;
        let [path, marker] = paths_of(object, generation);
        put(store, &path, object);
        put(store, &marker, b"");
        store.join(path)
    };
    fs::write(announce(&pack([key(1)])), pack([key(2)])).unwrap();
    announce(b"no gzip");
    File::create(announce(b"huge")).and_then(|file| file.set_len(1 << 40)).unwrap();
    fs::remove_file(announce(b"missing")).unwrap();
    let fifo = announce(b"FIFO");
    fs::remove_file(&fifo).unwrap();
    nix::unistd::mkfifo(&fifo, Mode::S_IRWXU).unwrap();
    announce(&pack([key(0)]));
    put(store, "log/00000000000000/no marker", b"");

    let host = Host::new(&["dull"]);
    let running = host.start(&["--sync", store.to_str().unwrap()]);
    host.wait_for("queue", &key(0));
    running.stop();
    assert_eq!((host.0.count("corpus_imported"), host.log().matches("skipping").count()), (1, 5));
}

#[test]
fn triage_groups_every_hosts_findings_and_keeps_a_forged_command_in_the_sandbox() {
    let (store, home) = (folder(), folder());
    let path = store.path().to_str().unwrap();
    for number in 0..2 {
        succeed(
            &mut Host::new(&["dull", &bomb(number)])
                .command(&["--sync", path, "-E", "1", "--env", "AWS_A=b"]),
        );
    }
    let triage = |target: &[&str]| {
        let output =
            ptfuzz().current_dir(&home).args(["triage", "--json", path]).args(target).output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        ["bugs", "not_reproduced"].map(|list| report[list].as_array().unwrap().len())
    };
    assert_eq!(triage(&[]), [2, 0]);

    let (file, witness) = (store.path().join("campaign.json"), home.path().join("witness"));
    let text = fs::read_to_string(&file).unwrap();
    assert!(!text.contains("AWS_A"));
    let mut description: Value = serde_json::from_str(&text).unwrap();
    description["target_options"] = json!(["/", "/../x", "--no-sandbox", "--", "/bin/touch", witness]);
    fs::write(&file, description.to_string()).unwrap();
    assert_eq!((triage(&[]), witness.exists()), ([0, 2], false));
    assert_eq!(triage(&["--", sample("vault").to_str().unwrap(), "@@"]), [2, 0]);
}

#[test]
fn a_memory_error_goes_up_like_a_crash() {
    let (store, campaign) = (folder(), Campaign::new(&["j0"]));
    let path = store.path().to_str().unwrap();
    campaign.finish(&["--sync", path, "-E", "20", "-t", "5000"], &sample("bugs"), &["@@"]);
    assert!(!campaign.finds("memory-errors").is_empty());
    succeed(ptfuzz().current_dir(&store).args(["triage", path]));
    let fetched = walkdir::WalkDir::new(&store).into_iter().flatten().map(walkdir::DirEntry::into_path);
    let fetched: Vec<_> = fetched.filter(|file| file.parent().unwrap().ends_with("memory-errors")).collect();
    assert_eq!(fetched.len(), campaign.finds("memory-errors").len());
}
