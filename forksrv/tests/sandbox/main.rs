//! The preflight check, the sandbox, the journal and the native runner, tried on real processes.

mod confinement;
mod journal;
mod launch;
mod native;
mod preflight;
mod support;

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

const NOBODY: u32 = 65534;

#[test]
fn all_of_this_holds_for_an_ordinary_user_too() {
    if !rustix::process::geteuid().is_root() {
        return writeln!(io::stderr(), "SKIPPED: the second pass as another user needs root").unwrap();
    }
    // The build directory may be closed to that user.
    let home = support::temporary();
    let tests = home.path().join("tests");
    // Were this process to write the copy, a child of another test could still hold it open.
    assert!(Command::new("cp").arg(std::env::current_exe().unwrap()).arg(&tests).status().unwrap().success());
    std::os::unix::fs::chown(home.path(), Some(NOBODY), Some(NOBODY)).unwrap();
    let mut command = Command::new(tests);
    command.args(["--skip", "ordinary_user", "--nocapture"]).uid(NOBODY).gid(NOBODY).current_dir(&home);
    command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").env("HOME", home.path());
    assert!(command.status().unwrap().success());
}
