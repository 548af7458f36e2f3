//! A service that starts with a connection as its stdin and stdout.
//!
//! Its first use of that connection is the snapshot point. Each run then gets a new one in its place.

use arrayvec::ArrayVec;
use linux_raw_sys::general::*;
use linux_raw_sys::net::{SO_REUSEADDR, SOCK_DGRAM, SOL_SOCKET};

use super::client::{disconnect, switch_on};
use super::socket::Endpoint;
use crate::files::{FdSet, move_out_of_sight};
use crate::machine::kernel::{Reply, Stop};
use crate::{Agent, fail};

pub struct Inetd {
    listener: u64,
    /// Where the service has the connection, and whether `execve` closes it there.
    descriptors: ArrayVec<(i32, bool), 8>,
    status_flags: u64,
}

fn listen_at(endpoint: &Endpoint) -> Reply {
    let family = endpoint.address.family();
    let fd = move_out_of_sight(syscall!(__NR_socket, family, endpoint.kind | O_NONBLOCK | O_CLOEXEC)?)?;
    switch_on(fd, SOL_SOCKET, SO_REUSEADDR);
    if let Some(path) = endpoint.address.path() {
        let _ = syscall!(__NR_unlink, path);
    }
    endpoint.address.give_to(__NR_bind, fd)?;
    syscall!(__NR_listen, fd, 1).and(Ok(fd))
}

impl Agent {
    /// The connection that the service was started with, if that is what `fd` is.
    fn as_first_connection(&self, fd: i32) -> Option<Endpoint> {
        let daemon =
            self.settings.daemon.as_ref().filter(|daemon| daemon.is_inetd && self.snapshot.is_none())?;
        Endpoint::of(fd, &daemon.socket).filter(|endpoint| endpoint.kind != SOCK_DGRAM)
    }

    /// Called before data goes through `fd`, or it is changed.
    pub fn before_using_connection(&mut self, fd: i32) -> Result<(), Stop> {
        if self.as_first_connection(fd).is_some() { self.reach_snapshot_point() } else { Ok(()) }
    }

    pub(super) fn take_over_from_inetd(&mut self) {
        let mut inetd = Inetd { listener: 0, descriptors: ArrayVec::new(), status_flags: 0 };
        for fd in FdSet::open().iter() {
            let Some(endpoint) = self.as_first_connection(fd) else { continue };
            self.daemon.endpoint = Some(endpoint);
            inetd.status_flags = syscall!(__NR_fcntl, fd, F_GETFL).unwrap_or(0);
            let _ = inetd.descriptors.try_push((fd, syscall!(__NR_fcntl, fd, F_GETFD) != Ok(0)));
        }
        let Some(endpoint) = self.daemon.endpoint.filter(|_| !inetd.descriptors.is_empty()) else { return };
        for &(fd, _) in &inetd.descriptors {
            disconnect(fd as u64);
            let _ = syscall!(__NR_close, fd);
        }
        inetd.listener = listen_at(&endpoint)
            .unwrap_or_else(|why| fail(format_args!("cannot listen in the place of inetd: {why:?}")));
        self.daemon.inetd = Some(inetd);
    }

    /// Hands the service the connection that the client has just made.
    pub(super) fn connect_as_inetd(&mut self) {
        let Some(inetd) = &self.daemon.inetd else { return };
        let Ok(accepted) = syscall!(__NR_accept, inetd.listener).and_then(move_out_of_sight) else { return };
        let _ = syscall!(__NR_fcntl, accepted, F_SETFL, inetd.status_flags);
        for &(fd, close_on_exec) in &inetd.descriptors {
            let _ = syscall!(__NR_dup3, accepted, fd, if close_on_exec { O_CLOEXEC } else { 0 });
            self.process.descriptors.opened(fd);
        }
        let _ = syscall!(__NR_close, accepted);
    }
}
