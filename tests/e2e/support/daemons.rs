//! Daemons to talk to: the sample server, and Debian's with the configuration that they come with.

use std::path::Path;

use forksrv::conversation::SEPARATOR;
use forksrv::{Activation, Sandbox, SandboxKind, Target};

use super::sample::sample;
use super::skip;

/// Every style of `targets/server.c` that opens or is passed a listening socket.
pub const STYLES: [&str; 9] =
    ["blocking", "select", "poll", "epoll", "epoll-edge", "threads", "forks", "pool", "prefork"];

pub fn conversation<M: AsRef<[u8]>>(messages: &[M]) -> Vec<u8> {
    messages.iter().map(M::as_ref).collect::<Vec<_>>().join(&SEPARATOR[..])
}

/// The sample server with these arguments, activated if they name inetd or systemd.
pub fn server(listen: &str, arguments: &str) -> Target {
    let activations = [("inetd", Activation::Inetd), ("systemd", Activation::Systemd)];
    Target {
        program: sample("server").into(),
        args: arguments.split(' ').map(Into::into).collect(),
        listen: Some(listen.parse().unwrap()),
        activation: activations.into_iter().find(|(name, _)| arguments.contains(name)).map(|(_, kind)| kind),
        ..Target::default()
    }
}

/// Whether daemons get a network of their own here. If not, it says that the test is skipped.
pub fn has_namespaces() -> bool {
    let trial =
        Sandbox::with_kind(&Target { program: "true".into(), ..Target::default() }, SandboxKind::Namespaces);
    trial.inspect_err(|error| skip(&format!("daemons need namespaces: {error}"))).is_ok()
}

pub struct Packaged {
    pub listen: &'static str,
    pub command: &'static str,
    pub messages: &'static [&'static [u8]],
    /// A part of what it answers to the last message.
    pub reply: &'static [u8],
}

const TWO_REQUESTS: &[&[u8]] =
    &[b"HEAD / HTTP/1.1\r\nHost: a\r\n\r\n", b"GET /missing HTTP/1.1\r\nHost: a\r\n\r\n"];

pub const PACKAGED: [Packaged; 6] = [
    Packaged {
        listen: "udp:53",
        command: "/usr/sbin/dnsmasq --no-resolv --address=/test/192.0.2.7",
        messages: &[b"ab\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01"],
        reply: b"\0\x04\xc0\0\x02\x07",
    },
    Packaged {
        listen: "tcp:80",
        command: "/usr/sbin/lighttpd -f /etc/lighttpd/lighttpd.conf",
        messages: TWO_REQUESTS,
        reply: b"404 Not Found",
    },
    Packaged {
        listen: "tcp:11211",
        command: "/usr/bin/memcached -u memcache",
        messages: &[b"set k 0 0 2\r\n", b"hi\r\n", b"get k\r\n"],
        reply: b"VALUE k 0 2\r\nhi\r\nEND\r\n",
    },
    Packaged {
        listen: "tcp:6379",
        command: "/usr/bin/redis-server",
        messages: &[b"SET k 41\r\n", b"INCR k\r\n"],
        reply: b":42\r\n",
    },
    Packaged {
        listen: "tcp:1883",
        command: "/usr/sbin/mosquitto -c /etc/mosquitto/mosquitto.conf",
        messages: &[
            b"\x10\x0d\0\x04MQTT\x04\x02\0\x3c\0\x01c",
            b"\x82\x06\0\x01\0\x01t\0",
            b"\x30\x05\0\x01thi",
        ],
        reply: b"\x30\x05\0\x01thi",
    },
    Packaged {
        listen: "tcp:80",
        command: "/usr/sbin/nginx",
        messages: TWO_REQUESTS,
        reply: b"404 Not Found",
    },
];

impl Packaged {
    /// `None`, with a note, if it is not installed.
    pub fn target(&self) -> Option<Target> {
        let mut words = self.command.split(' ');
        let program = words.next()?;
        if !Path::new(program).exists() {
            skip(&format!("{program} is missing; scripts/test installs it"));
            return None;
        }
        let (args, listen) = (words.map(Into::into).collect(), self.listen.parse().ok());
        Some(Target { program: program.into(), args, listen, ..Target::default() })
    }
}
