//! Telling the socket that the user has named from a daemon's others.

use linux_raw_sys::general::{__NR_getsockname, __NR_getsockopt};
use linux_raw_sys::net::{
    AF_INET, AF_INET6, AF_UNIX, IPPROTO_IPV6, IPV6_V6ONLY, SO_TYPE, SOCK_DGRAM, SOCK_STREAM, SOL_SOCKET,
};
use ptfuzz_abi::daemon::{PATH_LEN, Socket};

use crate::machine::kernel::Reply;

const IPV4_LOOPBACK: [u8; 4] = [127, 0, 0, 1];
const IPV4_IN_IPV6: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];

/// A `sockaddr` of any family.
#[derive(Clone, Copy)]
pub struct Address {
    bytes: [u8; 2 + PATH_LEN],
    len: u32,
}

impl Address {
    /// One of the `parts` after another, behind the family.
    pub fn new(family: u32, parts: &[&[u8]]) -> Self {
        let mut address = Self { bytes: [0; _], len: 2 };
        address.bytes[0] = family as u8;
        for (to, from) in address.bytes[2..].iter_mut().zip(parts.iter().copied().flatten()) {
            *to = *from;
            address.len += 1;
        }
        address
    }

    fn ipv4(port: u16, host: &[u8]) -> Self {
        Self::new(AF_INET, &[&port.to_be_bytes(), host, &[0; 8]])
    }

    /// The one that `fd` is bound to.
    fn of(fd: i32) -> Option<Self> {
        let mut address = Self { bytes: [0; _], len: 2 + PATH_LEN as u32 };
        syscall!(__NR_getsockname, fd, &mut address.bytes, &mut address.len).ok().map(|_| address)
    }

    pub fn family(&self) -> u32 {
        self.bytes[0].into()
    }

    fn port(&self) -> Option<u16> {
        matches!(self.family(), AF_INET | AF_INET6)
            .then(|| u16::from_be_bytes([self.bytes[2], self.bytes[3]]))
    }

    /// A Unix socket's path with its zero byte, unless its name is abstract.
    pub fn path(&self) -> Option<&[u8]> {
        Some(&self.bytes[2..]).filter(|path| self.family() == AF_UNIX && path[0] != 0)
    }

    pub fn with_port(mut self, port: u16) -> Self {
        self.bytes[2..4].copy_from_slice(&port.to_be_bytes());
        self
    }

    /// Makes `bind` or `connect` with it.
    pub fn give_to(&self, call: u32, fd: u64) -> Reply {
        syscall!(call, fd, &self.bytes, self.len)
    }

    /// Where to reach `fd`, which is bound to this address and `port`. IPv4 is preferred.
    fn as_destination(mut self, fd: i32, port: u16) -> Self {
        let is_any = |host: &[u8]| host.iter().all(|&byte| byte == 0);
        let host = if self.family() == AF_INET { &self.bytes[4..8] } else { &self.bytes[8..24] };
        if let Some(mapped) = host.strip_prefix(&IPV4_IN_IPV6) {
            return Self::ipv4(port, if is_any(mapped) { &IPV4_LOOPBACK } else { mapped });
        }
        if is_any(host) && socket_option(fd, IPPROTO_IPV6 as u32, IPV6_V6ONLY) != Some(1) {
            return Self::ipv4(port, &IPV4_LOOPBACK);
        }
        self.bytes[23] |= u8::from(is_any(host));
        self
    }

    /// Whether it is the Unix socket at `wanted`. The daemon may have spelt the folder in another way.
    fn has_path(&self, wanted: &[u8]) -> bool {
        let own = self.bytes.get(2..self.len as usize).unwrap_or(&self.bytes[2..]);
        if own.first() == Some(&0) || wanted.first() == Some(&0) {
            return own == wanted;
        }
        let own = own.split(|&byte| byte == 0).next().unwrap_or_default();
        own.rsplit(|&byte| byte == b'/').next() == wanted.rsplit(|&byte| byte == b'/').next()
    }
}

/// An option that is an integer.
pub fn socket_option(fd: i32, level: u32, name: u32) -> Option<u32> {
    let mut value = 0_u32;
    syscall!(__NR_getsockopt, fd, level, name, &mut value, &mut 4_u32).ok().map(|_| value)
}

/// What a client needs to reach the named socket.
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub address: Address,
    /// A `SOCK_*`.
    pub kind: u32,
}

impl Endpoint {
    /// `None` unless `fd` is the `named` socket, or a connection to it.
    pub fn of(fd: i32, named: &Socket) -> Option<Self> {
        let own = Address::of(fd)?;
        let kind = socket_option(fd, SOL_SOCKET, SO_TYPE)?;
        let address = match (named, kind) {
            (&Socket::Tcp(port), SOCK_STREAM) | (&Socket::Udp(port), SOCK_DGRAM) if own.port()? == port => {
                own.as_destination(fd, port)
            }
            (Socket::Unix(path, len), _) if own.family() == AF_UNIX && own.has_path(path.get(..*len)?) => {
                Address::new(AF_UNIX, &[&path[..*len]])
            }
            _ => return None,
        };
        Some(Self { address, kind })
    }

    pub fn is_ipv6(&self) -> bool {
        self.address.family() == AF_INET6
    }
}
