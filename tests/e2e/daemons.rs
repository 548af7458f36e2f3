//! The sample server in each of its styles, served by the agent.

use std::time::Duration;

use forksrv::conversation::CLIENT_PORT;
use forksrv::{Executor, Outcome, Target};

use crate::support::command::Campaign;
use crate::support::daemons::{STYLES, conversation, has_namespaces, quick_server, server};
use crate::support::mode::Mode;
use crate::support::run::{AMPLE_TIME, start};
use crate::support::sample::sample;

test_in_every_mode!(
    every_style_gives_each_message_its_reply,
    every_kind_of_socket_is_reached,
    habits_of_daemons_change_nothing,
    activated_services_are_served,
);

fn talk(executor: &mut Executor, messages: &[&str]) -> (Outcome, String) {
    let outcome = executor.run(&conversation(messages), AMPLE_TIME).unwrap();
    (outcome, String::from_utf8_lossy(executor.replies()).into_owned())
}

fn sorted_hits(executor: &Executor) -> Vec<(u32, u8)> {
    let mut hits: Vec<_> = executor.hits().iter().map(|hit| (hit.slot, hit.count)).collect();
    hits.sort_unstable();
    hits
}

/// `peer` is what the server should see of its client.
#[track_caller]
fn check(target: &Target, mode: Mode, is_stream: bool, peer: &str) {
    let (mut executor, name) = (start(target, mode), &target.args);
    let greeting = if is_stream { "hello\n" } else { "" };
    let mut first_hits = None;
    for _ in 0..2 {
        let expected = (Outcome::Exited(0), format!("{greeting}ok 1\npeer {peer}\nok 3\n"));
        assert_eq!(talk(&mut executor, &["HI", "peer", "ID"]), expected, "{name:?}");
        let hits = sorted_hits(&executor);
        assert_eq!(hits.is_empty(), !mode.has_coverage());
        assert_eq!(&hits, first_hits.get_or_insert_with(|| hits.clone()), "{name:?}");
        assert_eq!(
            talk(&mut executor, &["HI", "ID", "GO"]).0,
            Outcome::Crashed(nix::libc::SIGSEGV),
            "{name:?}"
        );
        if is_stream {
            assert_eq!(talk(&mut executor, &["quit", "HI"]).1, "hello\nbye\n", "{name:?}");
        }
    }
}

fn client_at(host: &str) -> String {
    format!("{host} {CLIENT_PORT}")
}

fn every_style_gives_each_message_its_reply(mode: Mode) {
    if !has_namespaces() {
        return;
    }
    for style in STYLES.into_iter().chain(["napping", "relay"]) {
        check(&server("tcp:80", &format!("{style} tcp:80")), mode, true, &client_at("127.0.0.1"));
    }
}

#[test]
fn calls_that_the_kernel_would_hold_up_let_the_client_go_on() {
    if !has_namespaces() {
        return;
    }
    let mut executor = start(&server("tcp:80", "blocking tcp:80"), Mode::USUAL);
    assert_eq!(talk(&mut executor, &["more", "12345", "678"]), (Outcome::Exited(0), "hello\nok 8\n".into()));
    assert_eq!(talk(&mut executor, &["more", "123"]), (Outcome::Exited(0), "hello\nok 3\n".into()));
    assert_eq!(talk(&mut executor, &["file", "HI", "ID", "GO"]).0, Outcome::Crashed(nix::libc::SIGSEGV));
}

#[test]
fn a_thread_that_ticks_does_not_keep_another_asleep() {
    if has_namespaces() {
        let mut executor = start(&server("tcp:80", "blocking tcp:80 housekeeper restless"), Mode::USUAL);
        assert_eq!(talk(&mut executor, &["doze long", "HI"]).1, "hello\nok 1\nok 2\n");
    }
}

#[test]
fn a_worker_that_sleeps_long_gets_to_a_connection_that_is_left_open() {
    if has_namespaces() {
        let mut executor = start(&server("tcp:80", "relay tcp:80 drowsy"), Mode::USUAL);
        assert_eq!(talk(&mut executor, &["HI"]), (Outcome::Exited(0), "hello\nok 1\n".into()));
    }
}

fn every_kind_of_socket_is_reached(mode: Mode) {
    if !has_namespaces() {
        return;
    }
    for (listen, socket, is_stream, peer) in [
        ("tcp:80", "tcp6:80", true, client_at("::1")),
        ("tcp:80", "tcp46:80", true, client_at("::ffff:127.0.0.1")),
        ("tcp:80", "tcp:80@127.0.0.2", true, client_at("127.0.0.2")),
        ("udp:53", "udp:53", false, client_at("127.0.0.1")),
        ("udp:53", "udp6:53", false, client_at("::1")),
        ("unix:/run/sample", "unix:/run/sample", true, "unix 0".into()),
        ("unix:@sample", "unix:@sample", true, "unix 0".into()),
        ("unix:/run/sample", "unixgram:/run/sample", false, "unix 0".into()),
    ] {
        check(&server(listen, &format!("epoll {socket}")), mode, is_stream, &peer);
    }
}

fn habits_of_daemons_change_nothing(mode: Mode) {
    if !has_namespaces() {
        return;
    }
    let habits = "background pid=/run/sample.pid log=/var/log/sample options timer housekeeper";
    for style in ["blocking", "epoll", "prefork"] {
        check(&server("tcp:80", &format!("{style} tcp:80 {habits}")), mode, true, &client_at("127.0.0.1"));
    }
    assert!(!std::path::Path::new("/run/sample.pid").exists());
}

/// Each fork is a chance for a parent that ends to miss its grandchild.
#[test]
fn a_daemon_is_not_lost_on_its_way_into_the_background() {
    if has_namespaces() {
        let mut executor = start(&server("tcp:80", "blocking tcp:80 background forks=300"), Mode::USUAL);
        assert_eq!(talk(&mut executor, &["HI"]), (Outcome::Exited(0), "hello\nok 1\n".into()));
    }
}

fn activated_services_are_served(mode: Mode) {
    if !has_namespaces() {
        return;
    }
    for arguments in ["inetd -", "poll systemd"] {
        for (listen, peer) in [
            ("tcp:79", client_at("127.0.0.1")),
            ("udp:79", client_at("127.0.0.1")),
            ("unix:/run/sample", "unix 0".into()),
        ] {
            check(&server(listen, arguments), mode, !listen.starts_with("udp"), &peer);
        }
    }
}

#[test]
fn the_sandboxs_tcp_does_not_pace() {
    if has_namespaces() {
        let args = vec!["/proc/sys/net/ipv4/tcp_congestion_control".into()];
        let native =
            forksrv::Native::new(&Target { program: "cat".into(), args, ..Target::default() }).unwrap();
        assert_eq!(native.run(b"", AMPLE_TIME, false).unwrap().stdout, b"reno\n");
    }
}

#[test]
fn more_than_a_socket_holds_goes_through_both_ways() {
    if !has_namespaces() {
        return;
    }
    for style in ["blocking", "epoll-edge", "forks"] {
        let mut executor = start(&server("tcp:80", &format!("{style} tcp:80")), Mode::USUAL);
        let (_, replies) = talk(&mut executor, &["bulk"; 8]);
        assert_eq!(replies.len(), "hello\n".len() + (8 << 20), "{style}");
        let (_, replies) = talk(&mut executor, &[&"x".repeat(8 << 20), "quit"]);
        assert!(replies.ends_with("bye\n") && replies.lines().count() > 2048, "{style}");
    }
}

#[test]
fn a_daemon_that_spins_times_out_and_the_next_run_is_fresh() {
    if !has_namespaces() {
        return;
    }
    for style in ["epoll", "pool", "forks"] {
        let mut executor = start(&server("tcp:80", &format!("{style} tcp:80")), Mode::USUAL);
        assert_eq!(executor.run(b"spin", Duration::from_millis(50)).unwrap(), Outcome::TimedOut);
        assert_eq!(talk(&mut executor, &["a"]), (Outcome::Exited(0), "hello\nok 1\n".into()), "{style}");
    }
}

#[test]
fn timers_and_housekeeping_stay_out_of_the_coverage() {
    if !has_namespaces() {
        return;
    }
    let mut executor = start(&server("tcp:80", "epoll tcp:80 timer housekeeper"), Mode::USUAL);
    let mut slots_after = |messages: usize| {
        talk(&mut executor, &vec!["a"; messages]);
        sorted_hits(&executor).into_iter().map(|(slot, _)| slot).collect::<Vec<_>>()
    };
    assert_eq!(slots_after(2), slots_after(64));
    assert_eq!(executor.restores().percentage(), 100.0);
}

#[test]
fn the_sockets_that_a_daemon_opened_are_named() {
    if !has_namespaces() {
        return;
    }
    for (options, arguments, expected) in [
        (&["--listen", "tcp:81"][..], &["epoll", "tcp:80"][..], "has opened: tcp:80"),
        (&["--listen", "udp:80"], &["prefork", "tcp:80", "background", "timer"], "has opened: tcp:80"),
        (&["--listen", "tcp:80"], &["no-such-style"], "usage: server"),
        (&[], &["epoll", "udp:53", "background"], "pass --listen udp:53"),
        (&[], &["blocking", "tcp:80"], "pass --listen tcp:80"),
    ] {
        let output = Campaign::new(&[]).run(options, &sample("server"), arguments);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(expected), "{arguments:?}: {said}");
    }
}

#[test]
fn a_port_that_is_taken_on_the_host_is_left_alone() {
    if !has_namespaces() {
        return;
    }
    let real_service = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    real_service.set_nonblocking(true).unwrap();
    let socket = format!("tcp:{}", real_service.local_addr().unwrap().port());
    check(&server(&socket, &format!("epoll {socket}")), Mode::USUAL, true, &client_at("127.0.0.1"));
    assert!(real_service.accept().is_err());
}

#[test]
fn a_fault_behind_three_messages_is_found_and_confirmed_in_every_style() {
    if !has_namespaces() {
        return;
    }
    let activated = [(["inetd", "-"], "inetd"), (["epoll", "systemd"], "systemd")];
    let plain = STYLES.map(|style| ([style, "tcp:80"], ""));
    for (arguments, activation) in plain.into_iter().chain(activated) {
        let campaign = Campaign::new(&["aaaa"]);
        let mut options = vec!["--listen", "tcp:80", "--until-crash", "-E", "300000"];
        options.extend(["--activation", activation].into_iter().filter(|_| !activation.is_empty()));
        campaign.finish(&options, &quick_server(), &arguments);
        assert_eq!(campaign.finds("crashes").len(), 1, "{arguments:?}");
    }
}
