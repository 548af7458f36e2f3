//! The shell command that starts a daemon and holds a conversation with it, without ptfuzz.

use forksrv::conversation::messages;
use forksrv::{Activation, Listen};

use super::quote;

/// The kernel takes no longer argument.
const MAX_SCRIPT_LEN: usize = 120_000;

/// What gives a service its socket, if it does not open one itself.
pub fn activator(listen: &Listen, activation: Activation) -> String {
    let address = match listen {
        Listen::Tcp(port) => format!("-l 127.0.0.1:{port}"),
        Listen::Udp(port) => format!("--datagram -l 127.0.0.1:{port}"),
        Listen::Unix(path) => format!(
            "-l {}",
            quote(std::path::absolute(path).ok().filter(|_| !is_abstract(listen)).as_ref().unwrap_or(path))
        ),
    };
    let style = match (activation, listen) {
        (Activation::Systemd, _) => "",
        (Activation::Inetd, Listen::Udp(_)) => " --inetd",
        (Activation::Inetd, _) => " --inetd --accept",
    };
    format!("systemd-socket-activate {address}{style}")
}

fn is_abstract(listen: &Listen) -> bool {
    matches!(listen, Listen::Unix(path) if path.as_os_str().as_encoded_bytes().starts_with(b"@"))
}

fn literal(bytes: &[u8]) -> String {
    format!("b\"{}\"", bytes.escape_ascii())
}

/// Runs `daemon` beside a client, and ends with its status. `None` if the conversation is too long for that.
pub fn beside(daemon: &str, listen: &Listen, input: &[u8]) -> Option<String> {
    let on_ip = |kind: &str, port: &u16| {
        format!(r#"[(AF_INET, {kind}, ("127.0.0.1", {port})), (AF_INET6, {kind}, ("::1", {port}))]"#)
    };
    let ways = match listen {
        Listen::Tcp(port) => on_ip("SOCK_STREAM", port),
        Listen::Udp(port) => on_ip("SOCK_DGRAM", port),
        Listen::Unix(path) => {
            let mut name = path.as_os_str().as_encoded_bytes().to_vec();
            if is_abstract(listen) {
                name[0] = 0;
            }
            format!("[(AF_UNIX, k, {}) for k in (SOCK_STREAM, SOCK_SEQPACKET, SOCK_DGRAM)]", literal(&name))
        }
    };
    // Nothing tells a UDP client whether the daemon is ready.
    let head_start = if matches!(listen, Listen::Udp(_)) { 2.0 } else { 0.1 };
    let script = format!(
        "from socket import *; from time import sleep; \
         s = next(s for _ in range(100) for f, k, a in {ways} for s in [socket(f, k)] \
         if not (sleep({head_start}) or s.connect_ex(a))); \
         [(sleep(0.2), s.sendall(m)) for m in [{}]]; sleep(0.2); s.shutdown(SHUT_WR); sleep(1)",
        Vec::from_iter(messages(input).map(literal)).join(", "),
    );
    (script.len() <= MAX_SCRIPT_LEN)
        .then(|| format!("({daemon} & python3 -c {}; kill $! 2>/dev/null; wait $!)", quote(script)))
}
