//! When the suite runs as root, the tests of awkward targets run again as a user with no rights.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::crashes::{RUST_SAMPLE, build_with};
use crate::support::sample::succeed;
use crate::support::{OTHER_HOME, in_checkout, ptfuzz_path, skip};

const NOBODY: u32 = 65534;
const REPEATED: &[&str] = &[
    "awkward::",
    "bad_input::",
    "crash_reports::",
    "crashes::",
    "endings::",
    "daemons::",
    "observer::",
    "recipes::",
    "runtimes::",
    "sandbox::",
    "steadiness::",
    "surroundings::",
    "survival::",
    "transparency::",
    "unruly::",
];

#[test]
fn all_of_this_holds_for_nobody() {
    // SAFETY: the call takes no argument.
    if unsafe { nix::libc::geteuid() } != 0 {
        return skip("the second pass as another user needs root");
    }
    let home = tempfile::tempdir().unwrap();
    let tests = std::env::current_exe().unwrap();
    // Were this process to write the copies, a child of another test could still hold them open.
    succeed(
        Command::new("cp")
            .arg("-r")
            .args([&tests, &ptfuzz_path()])
            .args(["targets", "examples", "docs"].map(in_checkout))
            .arg(home.path()),
    );
    // Root's Rust toolchain is in root's home.
    if let Some((_work, built)) = build_with(RUST_SAMPLE) {
        succeed(Command::new("cp").arg(built.program).arg(home.path().join("targets/panics.built")));
    }
    succeed(Command::new("chown").arg("-R").arg(format!("{NOBODY}:{NOBODY}")).arg(home.path()));

    let mut command = Command::new(home.path().join(tests.file_name().unwrap()));
    // How a run is reset does not depend on who asks.
    command.args(REPEATED).args(["-q", "--skip", "emulated_fork", "--skip", "none_fork"]);
    command
        .uid(NOBODY)
        .gid(NOBODY)
        .current_dir(&home)
        .env_clear()
        .env("PATH", "/usr/local/bin:/usr/bin:/bin");
    assert!(command.env("HOME", home.path()).env(OTHER_HOME, home.path()).status().unwrap().success());
}
