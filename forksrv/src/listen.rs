//! The socket on which a daemon takes its input.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::printable_path;

/// A daemon's socket, on any address of either IP version.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Listen {
    /// A TCP port.
    Tcp(u16),
    /// A UDP port.
    Udp(u16),
    /// A Unix socket of any type. A leading `@` stands for the abstract namespace.
    Unix(PathBuf),
}

/// How a service that does not open its own socket is given one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// Its stdin and stdout are the connection.
    Inetd,
    /// Descriptor 3 is the listening socket, as `LISTEN_FDS` says.
    Systemd,
}

impl Listen {
    /// The socket's path, unless it has no file.
    pub(crate) fn file(&self) -> Option<&Path> {
        match self {
            Self::Unix(path) if !path.as_os_str().as_encoded_bytes().starts_with(b"@") => Some(path),
            _ => None,
        }
    }
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str = "expected tcp:PORT, udp:PORT or unix:PATH";
        let (kind, place) = text.trim().split_once(':').ok_or(FORMS)?;
        let port = || {
            let port = place.trim().parse().ok().filter(|&port| port != 0);
            port.ok_or("expected a port from 1 to 65535, with no host name")
        };
        match &*kind.to_ascii_lowercase() {
            "tcp" => port().map(Self::Tcp),
            "udp" => port().map(Self::Udp),
            "unix" if place.len() >= size_of::<libc::sockaddr_un>() - 2 => {
                Err("a Unix socket's path has at most 107 bytes")
            }
            "unix" if !place.is_empty() => Ok(Self::Unix(place.into())),
            _ => Err(FORMS),
        }
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(port) => write!(formatter, "tcp:{port}"),
            Self::Udp(port) => write!(formatter, "udp:{port}"),
            Self::Unix(path) => write!(formatter, "unix:{}", printable_path(path)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sockets_are_read_as_people_type_them() {
        assert_eq!(" TCP:80 ".parse(), Ok(Listen::Tcp(80)));
        assert_eq!("udp:53".parse(), Ok(Listen::Udp(53)));
        assert_eq!("unix:/run/a:b".parse(), Ok(Listen::Unix("/run/a:b".into())));
        for bad in ["80", "tcp:", "tcp:0", "tcp:65536", "tcp:localhost:80", "unix:", "sctp:9"] {
            assert!(bad.parse::<Listen>().is_err(), "{bad}");
        }
    }
}
