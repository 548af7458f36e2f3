//! The client's end of a real socket to a daemon.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ptfuzz_abi::conversation::CLIENT_PORT;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketAddrAny, SocketAddrUnix, SocketType, sockopt,
};

use crate::Listen;
use crate::config::MAX_OUTPUT_LEN;
use crate::sandbox::{Census, ClientSockets, OpenSocket, ShortPath, unix_address};

/// The most that UDP carries over IPv4. A longer message is cut.
const MAX_DATAGRAM: usize = 65_507;

pub(super) struct Connection {
    socket: OwnedFd,
    kind: SocketType,
    /// UDP stays unconnected, since a reply may come from another port.
    destination: Option<SocketAddrAny>,
    is_closed: bool,
    buffer: Vec<u8>,
    pub replies: Vec<u8>,
}

impl Connection {
    pub(super) fn new(socket: OwnedFd, destination: Option<SocketAddrAny>) -> io::Result<Self> {
        // Only TCP has the option.
        let _ = sockopt::set_tcp_nodelay(&socket, true);
        let kind = sockopt::socket_type(&socket)?;
        Ok(Self {
            socket,
            kind,
            destination,
            is_closed: false,
            buffer: vec![0; 1 << 18],
            replies: Vec::new(),
        })
    }

    /// `None` if the named socket is not among the daemon's `sockets`.
    pub(super) fn open(
        listen: &Listen,
        sockets: &[OpenSocket],
        census: &Census,
        blanks: &mut ClientSockets,
    ) -> io::Result<Option<Self>> {
        if let Listen::Unix(path) = listen {
            return Self::open_unix(path, sockets, census, blanks);
        }
        let named = sockets.iter().filter(|socket| socket.name == *listen);
        let preference = |ip: IpAddr| (ip.is_ipv6(), !ip.is_unspecified(), ip);
        let best = named.filter_map(|socket| Some((socket.address?, socket.kind)));
        let Some((mut server, kind)) = best.min_by_key(|(address, _)| preference(address.ip())) else {
            return Ok(None);
        };
        if server.ip().is_unspecified() {
            let on_v4 = SocketAddr::from((Ipv4Addr::LOCALHOST, server.port()));
            // An IPv6 socket takes IPv4 too if it keeps others from that port. On the host's network it
            // may be another program that does.
            let takes_v4 = server.is_ipv4()
                || census.has_own_network()
                    && net::bind(blanks.take_blank(AddressFamily::INET, kind)?, &on_v4)
                        == Err(Errno::ADDRINUSE);
            server.set_ip(if takes_v4 { on_v4.ip() } else { Ipv6Addr::LOCALHOST.into() });
        }
        let family = if server.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = blanks.take_blank(family, kind)?;
        if census.has_own_network() {
            // It fails if the daemon has that very port.
            let _ = net::bind(&socket, &SocketAddr::new(server.ip(), CLIENT_PORT));
        }
        if kind == SocketType::DGRAM {
            return Self::new(socket, Some(server.into())).map(Some);
        }
        net::connect(&socket, &server)?;
        Self::new(socket, None).map(Some)
    }

    fn open_unix(
        path: &Path,
        sockets: &[OpenSocket],
        census: &Census,
        blanks: &mut ClientSockets,
    ) -> io::Result<Option<Self>> {
        let name = path.as_os_str().as_bytes();
        let is_abstract = name.starts_with(b"@");
        let file = if is_abstract { None } else { census.find(path) };
        // The daemon may spell it another way, as /var/run for /run.
        let identity =
            |file: &OwnedFd| rustix::fs::fstat(file).ok().map(|found| (found.st_dev, found.st_ino));
        let is_named = |socket: &&OpenSocket| match (&socket.name, &file) {
            (Listen::Unix(bound), Some(file)) => {
                census.find(bound).is_some_and(|at| identity(&at) == identity(file))
            }
            (Listen::Unix(bound), None) => is_abstract && bound == path,
            _ => false,
        };
        let Some(server) = sockets.iter().find(is_named) else { return Ok(None) };
        let socket = blanks.take_blank(AddressFamily::UNIX, server.kind)?;
        if server.kind == SocketType::DGRAM {
            // The kernel picks a name, without which no reply could come.
            net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
        }
        // With a full backlog the daemon could keep `connect` waiting for ever.
        rustix::io::ioctl_fionbio(&socket, true)?;
        let from_here = file.as_ref().map(ShortPath::of_descriptor);
        net::connect(
            &socket,
            &unix_address(from_here.as_ref().map_or(name, |path| path.as_c_str().to_bytes()))?,
        )?;
        Self::new(socket, None).map(Some)
    }

    /// Whether the daemon accepts it, and learns of its end.
    pub(super) fn is_stream(&self) -> bool {
        self.kind != SocketType::DGRAM
    }

    /// The socket, until the daemon has closed its end.
    pub(super) fn open_socket(&self) -> Option<BorrowedFd<'_>> {
        (!self.is_closed).then(|| self.socket.as_fd())
    }

    /// Sends what there is room for, and gives the rest. `None` if a stream takes nothing.
    pub(super) fn send<'a>(&self, message: &'a [u8]) -> Option<&'a [u8]> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        if self.kind == SocketType::STREAM {
            return net::send(&self.socket, message, flags).ok().map(|sent| &message[sent..]);
        }
        let datagram = &message[..message.len().min(MAX_DATAGRAM)];
        // A datagram may be lost.
        let _ = match &self.destination {
            Some(destination) => net::sendto(&self.socket, datagram, flags, destination),
            None => net::send(&self.socket, datagram, flags),
        };
        Some(&[])
    }

    /// Takes some of what has come, and tells whether anything had.
    pub(super) fn receive(&mut self) -> bool {
        // A late acknowledgement would hold back the daemon's next small segment.
        let _ = sockopt::set_tcp_quickack(&self.socket, true);
        match net::recv(&self.socket, &mut self.buffer[..], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => false,
            Ok((len, _)) if len > 0 || !self.is_stream() => {
                self.replies.extend(&self.buffer[..len.min(MAX_OUTPUT_LEN - self.replies.len())]);
                true
            }
            _ => !std::mem::replace(&mut self.is_closed, true),
        }
    }

    /// Ends the sending side, and tells whether that is news to the daemon.
    pub(super) fn finish(&self) -> bool {
        net::shutdown(&self.socket, Shutdown::Write).is_ok() && !self.is_closed
    }
}
