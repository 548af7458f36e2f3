//! The options that change what a target finds around it: `--env`, `AFL_PRELOAD` and `--rootfs`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use forksrv::SandboxKind;
use tempfile::TempDir;

use crate::support::command::Campaign;
use crate::support::folder;
use crate::support::kinds::under;
use crate::support::sample::{build, succeed};

const UNTIL_CRASH: [&str; 5] = ["--until-crash", "-E", "200000", "-t", "5000"];

fn library(name: &str, key: &str) -> std::path::PathBuf {
    build(name, &["appliance.c", "-shared", "-fPIC", "-Wl,-soname,libgate.so", &format!("-DKEY=\"{key}\"")])
}

#[test]
fn a_variable_or_afl_preload_picks_the_library() {
    let (usual, other) = (library("libgate.so", "ab"), library("other.so", "ac"));
    let program = build("appliance", &["appliance.c", usual.to_str().unwrap()]);
    let search_path = format!("LD_LIBRARY_PATH={}", usual.parent().unwrap().display());
    for (preload, key) in [(None, b"ab"), (Some(("AFL_PRELOAD", &other)), b"ac")] {
        let campaign = Campaign::new(&["aa"]);
        let options = [&UNTIL_CRASH[..], &["--env", &search_path]].concat();
        succeed(campaign.command(&options, &program, &["@@"]).envs(preload));
        assert!(campaign.finds("crashes")[0].starts_with(key));
    }
}

/// A program with a loader, libraries and absolute links at paths that the host does not have.
fn image() -> TempDir {
    let (root, gate) = (folder(), library("libgate.so", "ab"));
    let linking = ["-Wl,--dynamic-linker=/vendor/loader", "-Wl,-rpath,/vendor/lib"];
    let program = build("appliance", &[&["appliance.c", gate.to_str().unwrap()], &linking[..]].concat());
    let of_compiler = |name: &str| {
        let output = Command::new("cc").arg(format!("-print-file-name={name}")).output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim().into()
    };
    let store = root.path().join("opt/store");
    for directory in [&store, &root.path().join("vendor"), &root.path().join("bin")] {
        fs::create_dir_all(directory).unwrap();
    }
    let files = [program, gate, of_compiler("libc.so.6"), "/lib64/ld-linux-x86-64.so.2".into()];
    succeed(Command::new("cp").args(files).arg(&store));
    for (link, to) in
        [("vendor/lib", ""), ("vendor/loader", "ld-linux-x86-64.so.2"), ("bin/appliance", "appliance")]
    {
        symlink(Path::new("/opt/store").join(to), root.path().join(link)).unwrap();
    }
    root
}

#[test]
fn a_program_from_an_image_is_covered_and_its_crash_confirmed() {
    under(SandboxKind::Namespaces, |_| {
        let root = image();
        let options = [&UNTIL_CRASH[..], &["--rootfs", root.path().to_str().unwrap()]].concat();
        let on_host = root.path().join("bin/appliance");
        for (program, more) in
            [(Path::new("/bin/appliance"), &[][..]), (&on_host, &["-f", "/etc/new/settings"])]
        {
            let campaign = Campaign::new(&["xx"]);
            campaign.finish(&[&options[..], more].concat(), program, &["@@"]);
            // Only the library's edges lead from the seed to the key.
            assert!(campaign.finds("queue").iter().any(|input| input[0] == b'a'));
            assert!(campaign.finds("crashes")[0].starts_with(b"ab"));
        }
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 3);
    });
}

#[test]
fn an_image_that_cannot_be_used_says_why() {
    let root = image();
    let refusal = |options: &[&str], program: &Path| {
        let output = Campaign::new(&["aa"]).run(&[options, &["-E", "10"]].concat(), program, &["@@"]);
        assert!(!output.status.success());
        String::from_utf8_lossy(&output.stderr).into_owned()
    };
    let options = ["--rootfs", root.path().to_str().unwrap()];
    assert!(refusal(&[], &root.path().join("opt/store/appliance")).contains("--rootfs"));
    assert!(refusal(&["--rootfs", "/no/such/folder"], Path::new("/bin/sh")).contains("is no folder"));
    assert!(refusal(&options, Path::new("/bin/sh")).contains("does not exist"));
    under(SandboxKind::Landlock, |_| {
        assert!(refusal(&options, Path::new("/bin/appliance")).contains("needs user namespaces"));
    });
}
