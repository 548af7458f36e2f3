//! What the agent is told of a daemon, and what a daemon's processes tell each other.

use core::sync::atomic::{AtomicU32, AtomicU64};

/// The room for a path in a `sockaddr_un`.
pub const PATH_LEN: usize = 108;

/// The socket that the user has named.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "ports")]
pub enum Socket {
    Tcp(u16),
    Udp(u16),
    /// So many bytes of an absolute path, or of an abstract name with its leading zero.
    Unix([u8; PATH_LEN], usize),
}

/// A target that takes its input on a socket.
#[derive(Clone, Copy)]
pub struct Daemon {
    /// Where it does.
    pub socket: Socket,
    /// Whether it starts with the socket as its stdin and stdout.
    pub is_inetd: bool,
}

/// Lets the processes of a daemon find the moment when none of them has anything to do.
#[repr(C)]
pub struct Roster {
    /// Goes up whenever a process takes a seat, or has done something that another may have waited for; a futex.
    pub epoch: AtomicU32,
    /// Non-zero once a process has become the snapshot.
    pub has_snapshot: AtomicU32,
    /// One for each process, and zeroes.
    pub seats: [AtomicU64; 256],
}
