//! The scheduler hooks in the running kernel, on a shell that the test starts.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use ebpf::{Idleness, Unavailable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, kill_process, pidfd_open, waitid};

/// Never reached unless the test fails.
const LIMIT: Duration = Duration::from_secs(60);

fn await_idleness(observer: &mut Idleness) {
    let (started, limit) = (Instant::now(), Timespec::try_from(LIMIT).unwrap());
    while observer.is_busy() {
        poll(&mut [PollFd::new(observer, PollFlags::IN)], Some(&limit)).unwrap();
        assert!(started.elapsed() < LIMIT, "no signal came");
    }
}

#[test]
fn a_tree_is_idle_only_while_all_of_it_waits() {
    let mut observer = match Idleness::load() {
        Ok(observer) => observer,
        Err(Unavailable::Rejected(why)) => panic!("{why}"),
        Err(why) => return writeln!(std::io::stderr(), "SKIPPED: the observer: {why}").unwrap(),
    };
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"));
    let flag = folder.join(format!("spinning-{}", std::process::id()));
    std::fs::write(&flag, "").unwrap();
    // The parent waits while its child spins, for as long as the file and this process are there.
    let script =
        r#"kill -STOP $$; read go; (echo; while [ -e "$0" ] && [ -e /proc/$PPID ]; do :; done); read end"#;
    let mut shell = Command::new("sh");
    let mut shell =
        shell.args(["-c", script]).arg(&flag).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let pid = Pid::from_child(&shell);
    waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
    observer.follow(pidfd_open(pid, PidfdFlags::empty()).unwrap().as_fd()).unwrap();
    let was_busy_while_stopped = observer.is_busy();
    kill_process(pid, Signal::CONT).unwrap();
    await_idleness(&mut observer);

    writeln!(shell.stdin.as_mut().unwrap()).unwrap();
    shell.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let was_busy_while_spinning = (0..1000).all(|_| observer.is_busy());
    std::fs::remove_file(flag).unwrap();
    await_idleness(&mut observer);
    shell.wait().unwrap();
    assert!(was_busy_while_stopped && was_busy_while_spinning);
}
