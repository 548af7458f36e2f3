//! What `/proc` tells of an instance: its threads, and the sockets on which it takes input.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use hashbrown::HashSet;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::net::SocketType;

use crate::Listen;

const TCP_LISTENING: u32 = 0x0a;
/// `TCP_CLOSE`, which a UDP socket shows until it is connected.
const UDP_UNCONNECTED: u32 = 0x07;
/// `__SO_ACCEPTCON`.
const UNIX_LISTENING: u32 = 1 << 16;

/// A view of one instance, for any thread.
pub(crate) struct Census {
    /// Init's directory, which unlike its id can never come to mean another process.
    init: File,
    has_own_network: bool,
}

/// A socket that listens or, for datagrams, is bound.
pub(crate) struct OpenSocket {
    pub name: Listen,
    pub kind: SocketType,
    /// `None` for a Unix socket.
    pub address: Option<SocketAddr>,
    inode: u64,
}

impl OpenSocket {
    /// Their names, each once.
    pub(crate) fn names(sockets: Vec<Self>) -> Vec<Listen> {
        BTreeSet::from_iter(sockets.into_iter().map(|socket| socket.name)).into_iter().collect()
    }
}

fn entries(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Census {
    pub(super) fn of_init(pid: i32, has_own_network: bool) -> io::Result<Self> {
        Ok(Self { init: File::open(format!("/proc/{pid}"))?, has_own_network })
    }

    pub(crate) fn has_own_network(&self) -> bool {
        self.has_own_network
    }

    fn init_directory(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.init.as_raw_fd()).into()
    }

    /// The directory of each of the target's threads. Init adopts orphans, so all descend from it.
    pub(crate) fn threads(&self) -> Vec<PathBuf> {
        let mut threads: Vec<_> = entries(self.init_directory().join("task")).collect();
        let (of_init, mut done) = (threads.len(), 0);
        while let Some(thread) = threads.get(done) {
            let children = fs::read_to_string(thread.join("children")).unwrap_or_default();
            threads.extend(
                children.split_whitespace().flat_map(|id| entries(format!("/proc/{id}/task").into())),
            );
            done += 1;
        }
        threads.split_off(of_init)
    }

    /// The target's sockets, and never another program's.
    pub(crate) fn sockets(&self) -> Vec<OpenSocket> {
        type Parser = fn(&[u8]) -> Option<OpenSocket>;
        let tcp: Parser = |line| parse_ip(line, SocketType::STREAM);
        let udp: Parser = |line| parse_ip(line, SocketType::DGRAM);
        let mut sockets = Vec::new();
        for (name, parse) in [("tcp", tcp), ("tcp6", tcp), ("udp", udp), ("udp6", udp), ("unix", parse_unix)]
        {
            let table = fs::read(self.init_directory().join("net").join(name)).unwrap_or_default();
            sockets.extend(table.split(|&byte| byte == b'\n').filter_map(parse));
        }
        if !self.has_own_network {
            let descriptors = self.threads().into_iter().flat_map(|thread| entries(thread.join("fd")));
            let held: HashSet<_> = descriptors.filter_map(|path| path.read_link().ok()).collect();
            sockets.retain(|socket| held.contains(Path::new(&format!("socket:[{}]", socket.inode))));
        }
        sockets
    }

    pub(crate) fn socket_names(&self) -> Vec<Listen> {
        OpenSocket::names(self.sockets())
    }

    /// A handle on what the target finds at `path`. A relative one is tried wherever it has been working.
    pub(crate) fn find(&self, path: &Path) -> Option<OwnedFd> {
        let root = File::open(self.init_directory().join("root")).ok()?;
        [self.init_directory()].into_iter().chain(self.threads()).find_map(|thread| {
            let path = thread.join("cwd").read_link().ok()?.join(path);
            openat2(&root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT).ok()
        })
    }
}

fn hexadecimal(digits: &str) -> Option<u32> {
    u32::from_str_radix(digits, 16).ok()
}

/// Reads a line such as `0: 0100007F:1F90 00000000:0000 0A …`, with the inode in the tenth field.
fn parse_ip(line: &[u8], kind: SocketType) -> Option<OpenSocket> {
    let fields: Vec<_> = str::from_utf8(line).ok()?.split_whitespace().collect();
    let (host, port) = fields.get(1)?.split_once(':')?;
    let port = hexadecimal(port)? as u16;
    let name = match (kind, hexadecimal(fields.get(3)?)?) {
        (SocketType::STREAM, TCP_LISTENING) => Listen::Tcp(port),
        (SocketType::DGRAM, UDP_UNCONNECTED) => Listen::Udp(port),
        _ => return None,
    };
    // Each four bytes are printed as the number that they are in memory.
    let words = (0..host.len()).step_by(8).map(|at| Some(hexadecimal(host.get(at..at + 8)?)?.to_ne_bytes()));
    let bytes = words.collect::<Option<Vec<_>>>()?.concat();
    let ip = match <[u8; 4]>::try_from(bytes) {
        Ok(v4) => IpAddr::from(v4),
        Err(bytes) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some(OpenSocket { name, kind, address: Some((ip, port).into()), inode: fields.get(9)?.parse().ok()? })
}

/// Reads a line of `Num RefCount Protocol Flags Type St Inode Path`. The path may hold spaces.
fn parse_unix(line: &[u8]) -> Option<OpenSocket> {
    let mut rest = line;
    let mut field = || {
        let start = rest.trim_ascii_start();
        let (field, after) = start.split_at(start.iter().position(|&byte| byte == b' ')?);
        rest = &after[1..];
        str::from_utf8(field).ok()
    };
    let [_, _, _, flags, kind, _, inode] = std::array::from_fn(|_| field());
    let (kind, inode) = (SocketType::from_raw(hexadecimal(kind?)?), inode?.parse().ok()?);
    let takes_input = kind == SocketType::DGRAM || hexadecimal(flags?)? & UNIX_LISTENING != 0;
    let name = Listen::Unix(OsStr::from_bytes(rest).into());
    takes_input.then_some(OpenSocket { name, kind, address: None, inode })
}
