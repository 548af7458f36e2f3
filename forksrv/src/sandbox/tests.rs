//! Older kernels, whose Landlock covers less, imitated by asking this one for less.

use std::assert_matches;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use landlock::ABI;

use super::{Sandbox, SandboxKind, policy};
use crate::{Error, Native, Outcome, Target};

/// Exits with the number of the first check that fails.
const PROGRAM: &str = r#"
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
int main(int argc, char **argv) {
    int outsider = atoi(argv[1]), status;
    if (kill(outsider, SIGKILL) == 0) return 1;
    fcntl(0, F_SETOWN, outsider);
    truncate(argv[2], 0);
    open(argv[2], O_RDONLY | O_TRUNC);
    if (fcntl(0, F_SETOWN, getpid())) return 2;
    int child = fork();
    if (!child) for (setsid();;) pause();
    if (kill(child, SIGTERM) || wait(&status) != child || WTERMSIG(status) != SIGTERM) return 3;
    abort();
}"#;

#[test]
fn every_landlock_version_confines_signals_and_truncation() {
    let Ok(newest) = policy::landlock_version() else {
        return writeln!(io::stderr(), "SKIPPED: this test needs Landlock").unwrap();
    };
    let directory = tempfile::tempdir().unwrap();
    let [source, program, victim] = ["main.c", "main", "victim"].map(|name| directory.path().join(name));
    std::fs::write(&source, PROGRAM).unwrap();
    std::fs::write(&victim, "kept").unwrap();
    assert!(Command::new("cc").arg("-w").arg(source).arg("-o").arg(&program).status().unwrap().success());
    let mut outsider = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let args = vec![outsider.id().to_string().into(), victim.clone().into()];
    let target = Target { program: program.into(), args, ..Target::default() };

    for landlock in (1..=newest as i32).map(ABI::from) {
        let sandbox = Sandbox { landlock, ..Sandbox::with_kind(&target, SandboxKind::Landlock).unwrap() };
        let run = Native::from(sandbox).run(b"", Duration::from_secs(60), false).unwrap();
        assert_eq!(run.outcome, Outcome::Crashed(libc::SIGABRT), "version {landlock}");
        assert_eq!(std::fs::read(&victim).unwrap(), b"kept", "version {landlock}");
    }
    assert!(outsider.wait().unwrap().success());
}

/// Runs one test again in a process id namespace with its own `/proc`, through the command `wrapper`.
fn assert_passes_in_namespace(wrapper: &[&str], test: &str) {
    let in_namespace = || {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--pid", "--fork", "--mount-proc"]).args(wrapper);
        unshare
    };
    if !in_namespace().arg("true").output().is_ok_and(|probe| probe.status.success()) {
        return writeln!(io::stderr(), "SKIPPED: this test needs user namespaces").unwrap();
    }
    let run =
        in_namespace().arg(std::env::current_exe().unwrap()).args([test, "--nocapture"]).output().unwrap();
    assert!(String::from_utf8_lossy(&run.stdout).contains("ok. 1 passed"), "{run:?}");
}

/// In a new process id namespace the session's leader is out of sight, so `getsid` gives zero.
#[test]
fn the_same_holds_for_an_outsider_in_no_session() {
    assert_passes_in_namespace(&[], "every_landlock_version");
}

#[test]
fn the_proc_of_an_outer_namespace_is_refused() {
    if std::env::var_os("PTFUZZ_TEST_NESTED").is_none() {
        let nested = ["env", "PTFUZZ_TEST_NESTED=1", "unshare", "--pid", "--fork"];
        return assert_passes_in_namespace(&nested, "the_proc_of_an_outer_namespace");
    }
    let refusal = Sandbox::new(&Target { program: "true".into(), ..Target::default() });
    assert_matches!(refusal, Err(Error::ForeignProc));
}
