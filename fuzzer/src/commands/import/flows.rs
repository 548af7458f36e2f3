//! Sorts packets into connections and flows, within a bound on memory.

use std::collections::hash_map::{Entry, HashMap};
use std::net::SocketAddr;

use forksrv::Listen;

use super::packet::Packet;
use super::stream::Stream;
use super::{MAX_SEED_LEN, RECORD_OVERHEAD, Seed};

/// What a flow takes before it holds any bytes.
const FLOW_OVERHEAD: usize = 1024;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// Whether it is TCP, and both ends with the lesser first.
type Key = (bool, SocketAddr, SocketAddr);

pub struct Flows {
    port: Option<u16>,
    memory_limit: usize,
    open: HashMap<Key, Flow>,
    size: usize,
    packets: u64,
    /// For the caller to take: each with the server's socket.
    pub finished: Vec<(Listen, Seed)>,
}

struct Flow {
    server: SocketAddr,
    content: Content,
    is_short: bool,
    /// It stays even so, as segments may still come late.
    is_closed: bool,
    last_packet: u64,
}

enum Content {
    Tcp(Stream),
    Udp(Datagrams),
}

#[derive(Default)]
struct Datagrams {
    seed: Seed,
    is_answered: bool,
    size: usize,
}

impl Datagrams {
    fn add_from_client(&mut self, payload: &[u8]) {
        // A retry, or the same packet on a second interface.
        let is_repeat = !self.is_answered && self.seed.messages.last().is_some_and(|last| last == payload);
        self.is_answered = false;
        if self.size >= MAX_SEED_LEN {
            self.seed.is_partial = true;
        } else if !is_repeat {
            self.seed.messages.push(payload.to_vec());
            self.size += payload.len() + RECORD_OVERHEAD;
        }
    }
}

impl Flow {
    fn new(packet: &Packet, server: SocketAddr) -> Self {
        let content = match packet.tcp {
            Some(_) => Content::Tcp(Stream::default()),
            None => Content::Udp(Datagrams::default()),
        };
        Self { server, content, is_short: false, is_closed: false, last_packet: 0 }
    }

    fn size(&self) -> usize {
        FLOW_OVERHEAD
            + match &self.content {
                Content::Tcp(stream) => stream.size,
                Content::Udp(datagrams) => datagrams.size,
            }
    }

    fn is_ended_by(&self, packet: &Packet) -> bool {
        match (&self.content, packet.tcp) {
            (Content::Tcp(stream), Some(tcp)) => packet.to == self.server && stream.is_ended_by(tcp),
            _ => false,
        }
    }

    fn add(&mut self, packet: &Packet) {
        let is_from_client = packet.to == self.server;
        self.is_short |= is_from_client && packet.is_short;
        self.is_closed |= packet.tcp.is_some_and(|tcp| tcp.closes);
        match (&mut self.content, packet.tcp) {
            (Content::Tcp(stream), Some(tcp)) if is_from_client => {
                stream.add_from_client(tcp, packet.payload)
            }
            (Content::Tcp(stream), Some(tcp)) => stream.add_from_server(tcp, packet.payload),
            (Content::Udp(datagrams), _) if is_from_client => datagrams.add_from_client(packet.payload),
            (Content::Udp(datagrams), _) => datagrams.is_answered = true,
            (Content::Tcp(_), None) => unreachable!("the key holds the protocol"),
        }
    }
}

/// Which end of a flow is the server, judged by the first of its packets. `None` if it is not on `port`.
fn server_of(packet: &Packet, port: Option<u16>) -> Option<SocketAddr> {
    let (from, to) = (packet.from.port(), packet.to.port());
    let is_from_server = match packet.tcp {
        Some(tcp) if tcp.opens => tcp.acknowledged.is_some(),
        _ if port.is_some() => Some(to) != port,
        Some(_) => from < to,
        None => from < FIRST_UNPRIVILEGED_PORT && to >= FIRST_UNPRIVILEGED_PORT,
    };
    let server = if is_from_server { packet.from } else { packet.to };
    (port.is_none_or(|port| port == from || port == to)).then_some(server)
}

impl Flows {
    /// With `port`, only flows to a server on that.
    pub fn new(port: Option<u16>, memory_limit: usize) -> Self {
        Self { port, memory_limit, open: HashMap::new(), size: 0, packets: 0, finished: Vec::new() }
    }

    pub fn add(&mut self, packet: &Packet) {
        let Some(server) = server_of(packet, self.port) else { return };
        let key = (packet.tcp.is_some(), packet.from.min(packet.to), packet.from.max(packet.to));
        if packet.tcp.is_some_and(|tcp| tcp.opens)
            && self.open.get(&key).is_some_and(|flow| flow.is_ended_by(packet))
        {
            self.finish(&key);
        }
        let flow = match self.open.entry(key) {
            Entry::Occupied(known) => {
                self.size -= known.get().size();
                known.into_mut()
            }
            Entry::Vacant(place) => place.insert(Flow::new(packet, server)),
        };
        self.packets += 1;
        flow.last_packet = self.packets;
        flow.add(packet);
        self.size += flow.size();
        if self.size > self.memory_limit {
            self.shrink_to(self.memory_limit / 2);
        }
    }

    /// Finishes flows until the rest take at most `size`: closed ones first, then those longest silent.
    pub fn shrink_to(&mut self, size: usize) {
        let mut order: Vec<_> =
            self.open.iter().map(|(&key, flow)| (!flow.is_closed, flow.last_packet, key)).collect();
        order.sort_unstable();
        for (_, _, key) in order {
            if self.size > size {
                self.finish(&key);
            }
        }
    }

    fn finish(&mut self, key: &Key) {
        let Some(flow) = self.open.remove(key) else { return };
        self.size -= flow.size();
        let port = flow.server.port();
        let (socket, mut seed) = match flow.content {
            Content::Tcp(stream) => (Listen::Tcp(port), stream.into_seed()),
            Content::Udp(datagrams) => (Listen::Udp(port), datagrams.seed),
        };
        seed.is_partial |= flow.is_short;
        if self.port.is_none_or(|wanted| wanted == port)
            && seed.messages.iter().any(|message| !message.is_empty())
        {
            self.finished.push((socket, seed));
        }
    }
}
