//! Small targets, and the sandboxes to try them in.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use forksrv::{Error, Native, NativeRun, Outcome, Sandbox, SandboxKind, Target};
use tempfile::TempDir;

/// Never reached unless a test fails.
pub const LIMIT: Duration = Duration::from_secs(60);

const HEADERS: &str = "arpa/inet.h errno.h fcntl.h grp.h pthread.h setjmp.h signal.h stdio.h stdlib.h \
    string.h sys/auxv.h sys/mman.h sys/ptrace.h sys/random.h sys/resource.h sys/socket.h sys/stat.h \
    sys/statvfs.h sys/syscall.h sys/uio.h sys/un.h sys/wait.h sys/xattr.h time.h unistd.h utime.h";
const CHECK: &str = r#"#define CHECK(x) if (!(x)) fprintf(stderr, "%s: %m\n", #x), _exit(99)"#;

pub fn temporary() -> TempDir {
    tempfile::tempdir().unwrap()
}

/// Compiles C that may use the usual headers and `CHECK`.
pub fn compile(directory: &Path, name: &str, source: &str, flags: &[&str]) -> PathBuf {
    let path = directory.join(name);
    let mut command = Command::new("cc");
    command.args(["-w", "-D_GNU_SOURCE", "-pthread", "-xc", "-", "-o"]).arg(&path).args(flags);
    let mut compiler = command.stdin(Stdio::piped()).spawn().unwrap();
    let includes: String = HEADERS.split_whitespace().map(|name| format!("#include <{name}>\n")).collect();
    write!(compiler.stdin.take().unwrap(), "{includes}{CHECK}\n{source}").unwrap();
    assert!(compiler.wait().unwrap().success());
    path
}

pub fn target(program: impl AsRef<OsStr>, args: &[&dyn AsRef<OsStr>]) -> Target {
    Target {
        program: (&program).into(),
        args: args.iter().map(|arg| arg.into()).collect(),
        ..Target::default()
    }
}

pub fn shell(script: &str) -> Target {
    target("sh", &[&"-ec", &script])
}

/// `None`, with a note, if this machine forbids the kind. Any other failure is the test's.
pub fn sandbox(target: &Target, kind: SandboxKind) -> Option<Sandbox> {
    let allowed = match kind {
        SandboxKind::Namespaces => {
            let probe = Command::new("unshare").args(["-Urmpfn", "--mount-proc", "true"]).output();
            probe.is_ok_and(|probe| probe.status.success())
        }
        _ => true,
    };
    match Sandbox::with_kind(target, kind) {
        Err(Error::Setup { action, cause }) if !allowed || action == "use Landlock" => {
            let _ = writeln!(io::stderr(), "SKIPPED: no {kind} sandbox here: cannot {action}: {cause}");
            None
        }
        sandbox => Some(sandbox.unwrap()),
    }
}

/// The kinds that confine a target.
pub fn confining(target: &Target) -> impl Iterator<Item = Sandbox> {
    [SandboxKind::Namespaces, SandboxKind::Landlock].into_iter().filter_map(|kind| sandbox(target, kind))
}

pub fn every_kind(target: &Target) -> impl Iterator<Item = Sandbox> {
    confining(target).chain(sandbox(target, SandboxKind::None))
}

pub fn run(sandbox: &Sandbox, input: &[u8]) -> NativeRun {
    Native::from(sandbox.clone()).run(input, LIMIT, true).unwrap()
}

/// The stdout of a run that must exit with 0.
pub fn output(sandbox: &Sandbox, input: &[u8]) -> String {
    let run = run(sandbox, input);
    assert_eq!(
        run.outcome,
        Outcome::Exited(0),
        "{}: {}",
        sandbox.kind(),
        String::from_utf8_lossy(&run.stderr)
    );
    String::from_utf8(run.stdout).unwrap()
}
