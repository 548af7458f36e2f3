//! The sample server, and how to talk to it.

use std::path::PathBuf;

use forksrv::conversation::SEPARATOR;
use forksrv::{Activation, Sandbox, SandboxKind, Target};

use super::sample::{build, sample};
use super::skip;

/// Every style of `targets/server.c` that opens or is passed a listening socket.
pub const STYLES: [&str; 9] =
    ["blocking", "select", "poll", "epoll", "epoll-edge", "threads", "forks", "pool", "prefork"];

pub fn conversation<M: AsRef<[u8]>>(messages: &[M]) -> Vec<u8> {
    messages.iter().map(M::as_ref).collect::<Vec<_>>().join(&SEPARATOR[..])
}

/// The sample server without its slow commands, on which a campaign would spend its time.
pub fn quick_server() -> PathBuf {
    build("server", &["server.c", "-DSLOW_COMMANDS=0"])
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
