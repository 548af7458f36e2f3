//! Untouched daemons, talked to over real sockets.

use std::assert_matches;
use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use forksrv::Outcome::{Crashed, Exited, TimedOut};
use forksrv::{Error, Native, Outcome, SandboxKind, Target};
use nix::libc::SIGSEGV;

use crate::support::daemons::{STYLES, conversation, has_namespaces, server};
use crate::support::folder;
use crate::support::kinds::under;
use crate::support::run::AMPLE_TIME;

fn talk(native: &Native, messages: &[&str], steady: bool) -> (Outcome, String) {
    let run =
        native.run(&conversation(messages), AMPLE_TIME, steady).unwrap_or_else(|error| panic!("{error}"));
    (run.outcome, String::from_utf8(run.replies).unwrap())
}

fn replies(target: &Target, messages: &[&str]) -> String {
    let (outcome, replies) = talk(&Native::new(target).unwrap().without_observer(true), messages, true);
    assert_eq!(outcome, Exited(0), "{:?}", target.args);
    replies
}

fn refusal(target: &Target) -> String {
    Native::new(target).unwrap().run(b"", AMPLE_TIME, true).unwrap_err().to_string()
}

#[test]
fn every_style_reads_each_message_by_itself() {
    if !has_namespaces() {
        return;
    }
    for (index, style) in STYLES.into_iter().chain(["inetd"]).enumerate() {
        for (socket, greeting) in [("tcp:21", "hello\n"), ("udp:21", "")] {
            let target = server(socket, &format!("{style} {socket} options timer housekeeper"));
            let native = Native::new(&target).unwrap().without_observer(socket.starts_with("udp"));
            let steady = index % 2 == 0;
            let expected = format!("{greeting}peer 127.0.0.1 40404\nok 2\nok 3\nok 4\n");
            let harmless = talk(&native, &["peer", "HIID", "doze", "GO"], steady);
            assert_eq!(harmless, (Exited(0), expected), "{style} {socket}");
            let fatal = talk(&native, &["HI", "ID", "GO", "more"], !steady);
            assert_eq!(fatal, (Crashed(SIGSEGV), format!("{greeting}ok 1\nok 2\n")), "{style} {socket}");
        }
    }
}

#[test]
fn a_daemon_that_sleeps_is_waited_for() {
    if has_namespaces() {
        for style in ["blocking", "napping"] {
            let said =
                replies(&server("tcp:21", &format!("{style} tcp:21")), &["HI", "doze long", "ID", "peer"]);
            assert_eq!(said, "hello\nok 1\nok 2\nok 3\npeer 127.0.0.1 40404\n", "{style}");
        }
    }
}

#[test]
fn the_client_fits_the_socket() {
    if !has_namespaces() {
        return;
    }
    let has_ipv6 = fs::exists("/proc/net/if_inet6").unwrap();
    for (listen, arguments, expected) in [
        ("tcp:7", "poll tcp:7@127.0.0.9", "hello\npeer 127.0.0.9 40404\n"),
        ("tcp:7", "poll tcp6:7", "hello\npeer ::1 40404\n"),
        ("udp:7", "poll udp6:7", "peer ::1 40404\n"),
        ("tcp:7", "poll tcp46:7", "hello\npeer ::ffff:127.0.0.1 40404\n"),
        ("udp:7", "poll udp46:7", "peer ::ffff:127.0.0.1 40404\n"),
        ("unix:/run/new/s", "poll unix:/var/run/new/s", "hello\npeer unix 0\n"),
        ("unix:s", "poll unixgram:s background", "peer unix 0\n"),
        ("unix:@s", "poll unix:@s", "hello\npeer unix 0\n"),
        ("unix:/run/s", "inetd -", "hello\npeer unix 0\n"),
        ("unix:/run/s", "epoll systemd", "hello\npeer unix 0\n"),
        ("tcp:7", "blocking systemd", "hello\npeer 127.0.0.1 40404\n"),
        ("udp:7", "select systemd", "peer 127.0.0.1 40404\n"),
    ] {
        if has_ipv6 || !expected.contains("::") {
            assert_eq!(replies(&server(listen, arguments), &["peer"]), expected, "{listen} {arguments}");
        }
    }
}

#[test]
fn a_conversation_ends_with_the_connection_or_the_time() {
    if !has_namespaces() {
        return;
    }
    let target = server("tcp:7", "epoll tcp:7");
    assert_eq!(replies(&target, &["HI", "", "ID", "quit", "GO"]), "hello\nok 1\nok 2\nbye\n");
    assert_eq!(replies(&server("udp:7", "epoll udp:7"), &["", ""]), "ok 1\nok 2\n");
    // More than the socket's buffers hold, in both directions.
    let local = server("unix:@s", "blocking unix:@s");
    assert_eq!(replies(&local, &["bulk", "."]), format!("hello\n{}ok 2\n", ".".repeat(1 << 20)));
    assert!(replies(&local, &[&".".repeat(1 << 20), "quit"]).ends_with("\nbye\n"));
    for declined in [false, true] {
        let native = Native::new(&target).unwrap().without_observer(declined);
        assert_eq!(native.run(b"spin", Duration::from_millis(50), true).unwrap().outcome, TimedOut);
    }
}

#[test]
fn a_daemon_writes_where_services_do_and_the_real_one_is_left_alone() {
    if !has_namespaces() {
        return;
    }
    let host = folder();
    let (pid_file, socket) = (host.path().join("real.pid"), host.path().join("real.socket"));
    fs::write(&pid_file, "1\n").unwrap();
    let real = UnixListener::bind(&socket).unwrap();
    let listen = format!("unix:{}", socket.display());
    let mut target = server(&listen, &format!("prefork {listen} background user=1 log=/var/log/ptfuzz-test"));
    // Only an option's value is taken for a path.
    target.args.extend([format!("pid={}", pid_file.display()).into(), pid_file.clone().into()]);
    assert_eq!(replies(&target, &["."]), "hello\nok 1\n");
    assert_eq!(fs::read(pid_file).unwrap(), b"1\n");
    assert!(!fs::exists("/var/log/ptfuzz-test").unwrap());
    real.set_nonblocking(true).unwrap();
    assert_eq!(real.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    let elsewhere = server("tcp:7", "poll tcp:7 pid=/var/run/server/pid log=/var/lib/ptfuzz-test");
    assert_eq!(replies(&elsewhere, &["."]), "hello\nok 1\n");
}

#[test]
fn a_daemon_without_the_socket_is_explained() {
    if !has_namespaces() {
        return;
    }
    let said = refusal(&server("tcp:8", "poll udp:7 housekeeper"));
    assert!(said.contains("went idle without opening tcp:8") && said.ends_with("opened: udp:7"), "{said}");
    let said = refusal(&server("tcp:8", "unknown tcp:8"));
    assert!(said.contains("exited with status 2") && said.contains("usage: server"), "{said}");
}

#[test]
fn landlock_is_refused() {
    let target = server("tcp:7", "poll tcp:7");
    under(SandboxKind::Landlock, |_| {
        assert_matches!(Native::new(&target), Err(Error::ListenNeedsNamespaces(_)));
    });
}

#[test]
fn without_a_sandbox_only_the_daemons_own_socket_is_talked_to() {
    let name = format!("unix:@ptfuzz-test-{}", std::process::id());
    let target = Target { no_sandbox: true, ..server(&name, "forks systemd") };
    assert_eq!(replies(&target, &["."]), "hello\nok 1\n");

    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let listen = format!("tcp:{}", other.local_addr().unwrap().port());
    let said = refusal(&Target { no_sandbox: true, ..server(&listen, &format!("poll {name}")) });
    assert!(said.ends_with(&format!("opened: {name}")), "{said}");
    other.set_nonblocking(true).unwrap();
    assert_eq!(other.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}
