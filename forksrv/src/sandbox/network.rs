//! Sockets that are made inside an instance's network as it is launched.
//!
//! A socket stays in the namespace where it was made, so handing a few out lets the fuzzer talk to a daemon
//! with no privilege. The same step gives an activated service its socket.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use ptfuzz_abi::conversation::CLIENT_PORT;
use rustix::io::Result;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};

use super::sys::move_descriptor;
use crate::{Activation, Listen};

/// Where `sd_listen_fds` looks first.
pub(super) const SYSTEMD_FD: RawFd = 3;
const BACKLOG: i32 = 128;

/// What the target's process does about sockets before its `execve`.
pub(super) struct SocketPlan {
    address: SocketAddrAny,
    kind: SocketType,
    activation: Option<Activation>,
    /// On the host's network the client's port may be taken.
    has_own_network: bool,
    /// Where the client's sockets are sent.
    courier: RawFd,
}

/// The address of a Unix socket that is named as in [`Listen::Unix`].
pub(crate) fn unix_address(name: &[u8]) -> Result<SocketAddrUnix> {
    name.strip_prefix(b"@").map_or_else(|| SocketAddrUnix::new(name), SocketAddrUnix::new_abstract_name)
}

/// Two connected sockets, over which the fuzzer and its children send whole messages.
pub(super) fn message_pair() -> Result<(OwnedFd, OwnedFd)> {
    net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
}

fn loopback(port: u16) -> SocketAddrAny {
    SocketAddrV4::new(Ipv4Addr::LOCALHOST, port).into()
}

impl SocketPlan {
    pub(super) fn new(
        listen: &Listen,
        activation: Option<Activation>,
        has_own_network: bool,
        courier: RawFd,
    ) -> Result<Self> {
        let (address, kind) = match listen {
            Listen::Tcp(port) => (loopback(*port), SocketType::STREAM),
            Listen::Udp(port) => (loopback(*port), SocketType::DGRAM),
            Listen::Unix(path) => (unix_address(path.as_os_str().as_bytes())?.into(), SocketType::STREAM),
        };
        Ok(Self { address, kind, activation, has_own_network, courier })
    }

    /// # Safety
    /// Only for a child of the fuzzer: it replaces descriptors.
    pub(super) unsafe fn run(&self) -> Result<()> {
        match self.activation {
            Some(Activation::Inetd) if self.kind == SocketType::STREAM => {
                let listener = self.open_server()?;
                let client = net::socket(self.address.address_family(), self.kind, None)?;
                if self.has_own_network && self.address.address_family() == AddressFamily::INET {
                    // It fails if the service has that very port.
                    let _ = net::bind(&client, &loopback(CLIENT_PORT));
                }
                net::connect(&client, &self.address)?;
                // SAFETY: the caller's promise.
                unsafe { move_descriptor(net::accept(listener)?, &[0, 1]) }?;
                return self.hand_out(client);
            }
            // SAFETY: the caller's promise.
            Some(Activation::Inetd) => unsafe { move_descriptor(self.open_server()?, &[0, 1]) }?,
            // SAFETY: the caller's promise.
            Some(Activation::Systemd) => unsafe { move_descriptor(self.open_server()?, &[SYSTEMD_FD]) }?,
            None => {}
        }
        // Which of these fits shows only once the daemon has bound its own. The second IPv4 one is a probe.
        let blanks = match self.address.address_family() {
            AddressFamily::UNIX => [SocketType::STREAM, SocketType::DGRAM, SocketType::SEQPACKET]
                .map(|kind| (AddressFamily::UNIX, kind)),
            _ => [AddressFamily::INET, AddressFamily::INET, AddressFamily::INET6].map(|ip| (ip, self.kind)),
        };
        // A kernel may lack IPv6.
        let mut made = blanks.into_iter().filter_map(|(family, kind)| net::socket(family, kind, None).ok());
        made.try_for_each(|socket| self.hand_out(socket))
    }

    fn open_server(&self) -> Result<OwnedFd> {
        let socket = net::socket(self.address.address_family(), self.kind, None)?;
        let is_stream = self.kind == SocketType::STREAM;
        // For datagrams it would let the socket share a port that is in use.
        sockopt::set_socket_reuseaddr(&socket, is_stream)?;
        net::bind(&socket, &self.address)?;
        if is_stream {
            net::listen(&socket, BACKLOG)?;
        }
        Ok(socket)
    }

    fn hand_out(&self, socket: OwnedFd) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, sockets) = (SendAncillaryBuffer::new(&mut space), [socket.as_fd()]);
        control.push(SendAncillaryMessage::ScmRights(&sockets));
        // SAFETY: the plan's descriptors stay open until the target has been executed.
        let courier = unsafe { BorrowedFd::borrow_raw(self.courier) };
        net::sendmsg(courier, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).map(drop)
    }
}

/// The file of a Unix socket that activation has bound on the host. It would keep the next launch from binding.
pub(super) struct HostSocketFile(pub PathBuf);

impl Drop for HostSocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// The fuzzer's sockets in an instance's network. Under inetd a stream's is connected; the others are blank.
#[derive(Default)]
pub(crate) struct ClientSockets(Vec<OwnedFd>);

impl ClientSockets {
    /// Takes all that a plan has sent.
    pub(super) fn receive(courier: BorrowedFd) -> Self {
        let next = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            net::recvmsg(courier, &mut [IoSliceMut::new(&mut [0])], &mut control, flags).ok()?;
            match control.drain().next()? {
                RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
                _ => None,
            }
        };
        Self(std::iter::from_fn(next).collect())
    }

    pub(crate) fn take_connected(&mut self) -> Option<OwnedFd> {
        self.0.pop_if(|socket| net::getpeername(socket).is_ok())
    }

    pub(crate) fn take_blank(&mut self, family: AddressFamily, kind: SocketType) -> Result<OwnedFd> {
        let fits = |socket: &OwnedFd| {
            sockopt::socket_domain(socket) == Ok(family) && sockopt::socket_type(socket) == Ok(kind)
        };
        let index = self.0.iter().position(fits).ok_or(rustix::io::Errno::AFNOSUPPORT)?;
        Ok(self.0.remove(index))
    }
}
