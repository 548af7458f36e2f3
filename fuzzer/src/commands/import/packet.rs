//! Finds the TCP segment or UDP datagram in a frame.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use etherparse::defrag::IpDefragPool;
use etherparse::{EtherType, IpNumber, LaxNetSlice, LaxSlicedPacket, SlicedPacket, TcpSlice, UdpSlice};
use pcap_parser::Linktype;

/// Fragments wait for the rest of their packet while at least this many others arrive.
const FRAGMENT_PATIENCE: u64 = 128;

pub struct Packet<'a> {
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// `None` for UDP.
    pub tcp: Option<Tcp>,
    pub payload: &'a [u8],
    /// The capture holds only the first part of it.
    pub is_short: bool,
}

#[derive(Clone, Copy)]
pub struct Tcp {
    pub sequence: u32,
    pub acknowledged: Option<u32>,
    pub opens: bool,
    pub closes: bool,
}

#[derive(Default)]
pub struct Dissector {
    fragments: IpDefragPool<u64>,
    fragment_count: u64,
    reassembled: Vec<u8>,
    /// The link types of frames that could not be read.
    pub unknown_links: BTreeSet<i32>,
}

impl Dissector {
    /// `None` for any other protocol, and for a fragment that does not complete its packet.
    pub fn dissect<'a>(&'a mut self, link: Linktype, frame: &'a [u8]) -> Option<Packet<'a>> {
        let (ether_type, rest) = self.strip_link(link, frame)?;
        // Lax, since a capture may cut packets short, and a card that segments for TCP leaves their length zero.
        let (from, to, inner): (IpAddr, IpAddr, _) =
            match LaxSlicedPacket::from_ether_type(ether_type, rest).net? {
                LaxNetSlice::Ipv4(ip) => (
                    ip.header().source_addr().into(),
                    ip.header().destination_addr().into(),
                    ip.payload().clone(),
                ),
                LaxNetSlice::Ipv6(ip) => (
                    ip.header().source_addr().into(),
                    ip.header().destination_addr().into(),
                    ip.payload().clone(),
                ),
                LaxNetSlice::Arp(_) => return None,
            };
        let (protocol, bytes) = if inner.fragmented {
            self.reassemble(ether_type, rest)?
        } else {
            (inner.ip_number, inner.payload)
        };
        let (ports, tcp, payload) = match protocol {
            IpNumber::TCP => {
                let segment = TcpSlice::from_slice(bytes).ok()?;
                let tcp = Tcp {
                    sequence: segment.sequence_number(),
                    acknowledged: segment.ack().then(|| segment.acknowledgment_number()),
                    opens: segment.syn(),
                    closes: segment.fin() || segment.rst(),
                };
                // What a reset carries is a diagnosis, and no part of the stream.
                let payload = if segment.rst() { &[] } else { segment.payload() };
                ((segment.source_port(), segment.destination_port()), Some(tcp), payload)
            }
            IpNumber::UDP => {
                let datagram = UdpSlice::from_slice_lax(bytes).ok()?;
                ((datagram.source_port(), datagram.destination_port()), None, datagram.payload())
            }
            _ => return None,
        };
        Some(Packet {
            from: (from, ports.0).into(),
            to: (to, ports.1).into(),
            tcp,
            payload,
            is_short: inner.incomplete,
        })
    }

    /// What follows the link's header, and its type.
    fn strip_link<'a>(&mut self, link: Linktype, frame: &'a [u8]) -> Option<(EtherType, &'a [u8])> {
        // The header's length, and where in it the type stands.
        let (len, type_at) = match link {
            Linktype::ETHERNET => (14, Some(12)),
            Linktype::LINUX_SLL => (16, Some(14)),
            Linktype::LINUX_SLL2 => (20, Some(0)),
            // Their address family is numbered differently on each system.
            Linktype::NULL | Linktype::LOOP => (4, None),
            // 12 and 14 are the numbers that raw IP has within Linux and OpenBSD.
            Linktype::RAW | Linktype::IPV4 | Linktype::IPV6 | Linktype(12 | 14) => (0, None),
            Linktype(other) => {
                self.unknown_links.insert(other);
                return None;
            }
        };
        let (header, rest) = frame.split_at_checked(len)?;
        let ether_type = match type_at {
            Some(at) => EtherType(u16::from_be_bytes([header[at], header[at + 1]])),
            None if rest.first()? >> 4 == 6 => EtherType::IPV6,
            None => EtherType::IPV4,
        };
        Some((ether_type, rest))
    }

    fn reassemble(&mut self, ether_type: EtherType, bytes: &[u8]) -> Option<(IpNumber, &[u8])> {
        self.fragment_count += 1;
        let now = self.fragment_count;
        if now.is_multiple_of(FRAGMENT_PATIENCE) {
            self.fragments.retain(|&seen| now - seen <= FRAGMENT_PATIENCE);
        }
        let fragment = SlicedPacket::from_ether_type(ether_type, bytes).ok()?;
        let whole = self.fragments.process_sliced_packet(&fragment, now, ()).ok()??;
        self.reassembled = whole.payload;
        Some((whole.ip_number, &self.reassembled))
    }
}
