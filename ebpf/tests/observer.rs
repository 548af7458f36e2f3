//! The observer in the running kernel, on shells that the tests start.

use std::assert_matches;
use std::io::Write;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};

use ebpf::{Event, Faults, Kind, Observer, Unavailable};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

const TREE: u32 = 7;

fn load(ignored_handlers: std::ops::Range<u64>) -> Option<Observer> {
    match Observer::load(&Faults { signals: 1 << (libc::SIGSEGV - 1), ignored_handlers }) {
        Ok(mut observer) => {
            observer.report_faults().unwrap();
            Some(observer)
        }
        Err(Unavailable::Rejected(why)) => panic!("{why}"),
        Err(why) => writeln!(std::io::stderr(), "SKIPPED: the observer: {why}").map(|()| None).unwrap(),
    }
}

/// Runs `script` in a followed shell, and gives the shell's id and the events.
fn watch(observer: &mut Observer, script: &str) -> (i32, Vec<Event>) {
    let script = format!("ulimit -c 0; echo; read go; {script}");
    let mut shell = Command::new("sh");
    shell.args(["-c", &script]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut shell = shell.spawn().unwrap();
    std::io::Read::read_exact(shell.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    let pidfd = pidfd_open(Pid::from_child(&shell), PidfdFlags::empty()).unwrap();
    observer.follow(pidfd.as_fd(), TREE).unwrap();
    Command::new("sh").args(["-c", "not_followed=$(exit 9)"]).status().unwrap();
    shell.wait().unwrap();
    (shell.id() as i32, std::iter::from_fn(|| observer.next_event()).collect())
}

#[test]
fn the_followed_tree_is_reported_and_nothing_else() {
    let Some(mut observer) = load(0..0) else { return };
    let (shell, events) = watch(&mut observer, "sh -c 'kill -SEGV $$'; exit 3");
    let seen: Vec<_> = events.iter().map(|event| (event.process == shell, event.kind)).collect();
    assert_matches!(
        seen[..],
        [
            (false, Kind::Fork),
            (false, Kind::Exec),
            (false, Kind::Fault { signal: libc::SIGSEGV, address: 0, caught: false }),
            (false, Kind::Exit { status, last: true, .. }),
            (true, Kind::Exit { status: 0x300, last: true, .. }),
        ] if libc::WTERMSIG(status) == libc::SIGSEGV
    );
    assert!(events.iter().all(|event| event.tree == TREE && event.thread == event.process));
    let at_fault = events[2].registers;
    assert_eq!([at_fault.orig_rax, at_fault.rsi], [libc::SYS_kill as u64, libc::SIGSEGV as u64]);
    assert_eq!(observer.dropped(), 0);
}

#[test]
fn a_caught_signal_is_reported_unless_its_handler_is_ignored() {
    for (ignored_handlers, expected) in [(0..0, 1), (2..u64::MAX, 0)] {
        let Some(mut observer) = load(ignored_handlers) else { return };
        let (_, events) = watch(&mut observer, "trap : SEGV USR1; kill -SEGV $$; kill -USR1 $$");
        let caught = events.iter().filter(|event| matches!(event.kind, Kind::Fault { caught: true, .. }));
        assert_eq!(caught.count(), expected);
    }
}

#[test]
fn events_that_do_not_fit_are_counted() {
    let Some(mut observer) = load(0..0) else { return };
    let flood = "trap : SEGV; n=0; while [ $n -lt 3000 ]; do kill -SEGV $$; n=$((n + 1)); done";
    let (_, events) = watch(&mut observer, flood);
    assert!(observer.dropped() > 0);
    assert_eq!(events.len() as u64 + observer.dropped(), 3000 + 1);
}
