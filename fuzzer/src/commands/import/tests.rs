//! Captures that are written here from known conversations, in every format and over a bad network.

use etherparse::{EtherType, IpFragOffset, IpNumber, Ipv4Header, PacketBuilder};

use super::*;
use crate::dice::Dice;

const SERVER_PORT: u16 = 2121;
/// Null, Ethernet, raw, loop, and Linux's two cooked headers.
const LINKS: [u16; 6] = [0, 1, 101, 108, 113, 276];

type Messages = Vec<Vec<u8>>;

fn bytes(dice: &mut Dice, most: usize) -> Vec<u8> {
    (0..dice.between(1, most)).map(|_| dice.byte()).collect()
}

/// A connection that is being written, as IP packets. Index 0 is the client and 1 the server.
struct Wire {
    ports: [u16; 2],
    is_v6: bool,
    next: [u32; 2],
}

impl Wire {
    fn new(dice: &mut Dice, client_port: u16) -> Self {
        // The client's numbers often wrap around.
        let next = [u32::MAX - dice.below(200) as u32, dice.below(1 << 32) as u32];
        Self { ports: [client_port, SERVER_PORT], is_v6: dice.one_in(2), next }
    }

    fn ip(&self, from: usize) -> etherparse::PacketBuilderStep<etherparse::IpHeaders> {
        let (source, destination) = (from as u8 + 1, 2 - from as u8);
        match self.is_v6 {
            true => PacketBuilder::ipv6([source; 16], [destination; 16], 9),
            false => PacketBuilder::ipv4([source; 4], [destination; 4], 9),
        }
    }

    fn segment(&self, from: usize, sequence: u32, opens: bool, payload: &[u8]) -> Vec<u8> {
        let mut tcp = self.ip(from).tcp(self.ports[from], self.ports[1 - from], sequence, 999);
        tcp = if opens { tcp.syn() } else { tcp };
        tcp = if opens && from == 0 { tcp } else { tcp.ack(self.next[1 - from]) };
        let mut packet = Vec::new();
        tcp.write(&mut packet, payload).unwrap();
        packet
    }

    fn datagram(&self, from: usize, payload: &[u8]) -> Vec<u8> {
        let mut packet = Vec::new();
        self.ip(from).udp(self.ports[from], self.ports[1 - from]).write(&mut packet, payload).unwrap();
        packet
    }

    fn handshake(&self) -> Vec<Vec<u8>> {
        [0, 0, 1].map(|from| self.segment(from, self.next[from].wrapping_sub(1), true, b"")).into()
    }

    /// `data` in pieces that overlap and come in any order.
    fn send(&mut self, dice: &mut Dice, from: usize, data: &[u8]) -> Vec<Vec<u8>> {
        let (mut packets, mut at) = (Vec::new(), 0);
        while at < data.len() {
            let (start, end) =
                (if dice.one_in(3) { dice.below(at + 1) } else { at }, dice.between(at + 1, data.len()));
            let packet =
                self.segment(from, self.next[from].wrapping_add(start as u32), false, &data[start..end]);
            packets.insert(dice.below(packets.len() + 1), packet);
            at = end;
        }
        self.next[from] = self.next[from].wrapping_add(data.len() as u32);
        packets
    }
}

/// The packets of a TCP connection or UDP flow in which the client sends `messages`.
fn exchange(dice: &mut Dice, client_port: u16, messages: &Messages) -> Vec<Vec<u8>> {
    let mut wire = Wire::new(dice, client_port);
    if dice.one_in(4) {
        return messages
            .iter()
            .flat_map(|message| [wire.datagram(0, message), wire.datagram(1, b"ok")])
            .collect();
    }
    let mut packets = if dice.one_in(3) { Vec::new() } else { wire.handshake() };
    let greeting = wire.next[1];
    packets.extend(wire.send(dice, 1, b"hello"));
    for message in messages {
        let (head, tail) = message.split_at(dice.below(message.len()));
        packets.extend(wire.send(dice, 0, head));
        // Neither a bare acknowledgement nor old data is an answer.
        packets.push(wire.segment(1, greeting, false, dice.pick(&[&b""[..], b"hello"])));
        packets.extend(wire.send(dice, 0, tail));
        packets.push(packets[dice.below(packets.len())].clone());
        packets.extend(wire.send(dice, 1, b"reply"));
    }
    packets
}

fn frame(link: u16, has_vlan: bool, packet: &[u8]) -> Vec<u8> {
    let kind = if packet[0] >> 4 == 6 { EtherType::IPV6 } else { EtherType::IPV4 }.0.to_be_bytes();
    match link {
        0 | 108 => [&[2, 0, 0, 0], packet].concat(),
        // A short Ethernet frame is padded.
        1 => {
            [&[7; 12][..], if has_vlan { &b"\x81\0\0\x05"[..] } else { b"" }, &kind, packet, &[0; 6]].concat()
        }
        113 => [&[0; 14][..], &kind, packet].concat(),
        276 => [&kind[..], &[0; 18], packet].concat(),
        _ => packet.into(),
    }
}

/// A pcap or pcapng file in either byte order.
fn capture(dice: &mut Dice, packets: &[Vec<u8>]) -> Vec<u8> {
    let (is_big, link) = (dice.one_in(2), dice.pick(&LINKS));
    let words = |words: &[u32]| -> Vec<u8> {
        words.iter().flat_map(|word| if is_big { word.to_be_bytes() } else { word.to_le_bytes() }).collect()
    };
    let halves = |first: u16, second: u16| {
        if is_big {
            u32::from(first) << 16 | u32::from(second)
        } else {
            u32::from(second) << 16 | u32::from(first)
        }
    };
    if dice.one_in(2) {
        let mut file =
            words(&[dice.pick(&[0xa1b2_c3d4, 0xa1b2_3c4d]), halves(2, 4), 0, 0, 1 << 18, link.into()]);
        for frame in packets.iter().map(|packet| frame(link, dice.one_in(2), packet)) {
            file.extend([words(&[0, 0, frame.len() as u32, frame.len() as u32]), frame].concat());
        }
        return file;
    }
    let block = |kind: u32, mut body: Vec<u8>| {
        body.resize(body.len().next_multiple_of(4), 0);
        let len = body.len() as u32 + 12;
        [words(&[kind, len]), body, words(&[len])].concat()
    };
    let mut file = block(0x0a0d_0d0a, words(&[0x1a2b_3c4d, halves(1, 0), u32::MAX, u32::MAX]));
    file.extend(LINKS.iter().flat_map(|&link| block(1, words(&[halves(link, 0), 0]))));
    for packet in packets {
        let interface = dice.below(LINKS.len());
        let frame = frame(LINKS[interface], dice.one_in(2), packet);
        let len = frame.len() as u32;
        file.extend(block(6, [words(&[interface as u32, 0, 0, len, len]), frame].concat()));
    }
    file
}

fn seeds(file: &[u8], flows: Flows) -> Result<(Vec<Seed>, End)> {
    let mut seeds = Vec::new();
    let survey = extract(file, flows, |_, seed| {
        seeds.push(seed);
        Ok(())
    })?;
    Ok((seeds, survey.end))
}

fn conversations(file: &[u8], port: Option<u16>) -> Vec<Messages> {
    let (seeds, end) = seeds(file, Flows::new(port, MEMORY_LIMIT)).unwrap();
    assert!(end == End::Whole && seeds.iter().all(|seed| !seed.is_partial));
    let mut all: Vec<_> = seeds.into_iter().map(|seed| seed.messages).collect();
    all.sort();
    all
}

/// Some conversations, sorted, and a capture in which their packets mingle.
fn mingled(dice: &mut Dice) -> (Vec<Messages>, Vec<u8>) {
    let mut sent: Vec<Messages> =
        (0..dice.between(1, 4)).map(|_| (0..dice.between(1, 4)).map(|_| bytes(dice, 90)).collect()).collect();
    sent.sort();
    let mut waiting: Vec<_> = sent
        .iter()
        .zip(40_000..)
        .map(|(messages, port)| exchange(dice, port, messages).into_iter())
        .collect();
    let mut packets = Vec::new();
    while !waiting.is_empty() {
        let turn = dice.below(waiting.len());
        packets.extend(waiting[turn].next());
        waiting.retain(|flow| flow.len() > 0);
    }
    let file = capture(dice, &packets);
    (sent, file)
}

#[test]
fn what_each_client_sent_comes_back() {
    for round in 0..300 {
        let (sent, file) = mingled(&mut Dice::new(round));
        assert_eq!(conversations(&file, (round % 2 == 0).then_some(SERVER_PORT)), sent, "round {round}");
    }
}

#[test]
fn a_cut_off_capture_gives_what_it_holds_and_a_damaged_one_does_no_harm() {
    for round in 0..200 {
        let mut dice = Dice::new(round);
        let (sent, mut file) = mingled(&mut dice);
        // The last packet is always a server's.
        let (found, end) =
            seeds(&file[..file.len() - dice.between(1, 20)], Flows::new(None, MEMORY_LIMIT)).unwrap();
        let mut found: Vec<_> = found.into_iter().map(|seed| seed.messages).collect();
        found.sort();
        assert_eq!((found, end), (sent, End::CutOff), "round {round}");

        for _ in 0..dice.between(1, 40) {
            let at = dice.below(file.len());
            file[at] = dice.byte();
        }
        if let Ok((found, _)) = seeds(&file, Flows::new(None, MEMORY_LIMIT)) {
            assert!(found.iter().flat_map(|seed| &seed.messages).map(Vec::len).sum::<usize>() < file.len());
        }
    }
}

#[test]
fn a_port_that_is_used_again_and_a_capture_of_one_side() {
    let (mut dice, mut packets) = (Dice::new(1), Vec::new());
    for (start, messages) in [(5, [b"a", b"b"]), (900, [b"c", b"d"])] {
        let mut wire = Wire { next: [start, 0], is_v6: false, ports: [40_000, SERVER_PORT] };
        packets.push(wire.handshake().remove(0));
        for message in messages {
            packets.extend(wire.send(&mut dice, 0, message));
            wire.send(&mut dice, 1, b"unseen");
        }
    }
    let file = capture(&mut dice, &packets);
    assert_eq!(conversations(&file, None), [[b"a", b"b"], [b"c", b"d"]]);
    assert!(conversations(&file, Some(40_000)).is_empty());
}

#[test]
fn missing_bytes_end_a_message_and_are_noted() {
    let mut dice = Dice::new(1);
    let mut wire = Wire::new(&mut dice, 40_000);
    let [before, _, after] = [b"one", b"two", b"six"].map(|part| wire.send(&mut dice, 0, part));
    let (found, _) =
        seeds(&capture(&mut dice, &[before, after].concat()), Flows::new(None, MEMORY_LIMIT)).unwrap();
    assert!(found[0].is_partial && found[0].messages == [b"one", b"six"]);
}

#[test]
fn a_record_longer_than_the_first_buffer_is_read() {
    let packets = (*b"ab")
        .map(|byte| Wire { next: [0; 2], is_v6: true, ports: [40_000, 53] }.datagram(0, &[byte; 65_500]));
    for round in 0..4 {
        let found = conversations(&capture(&mut Dice::new(round), &packets), None);
        assert!(found == [[[b'a'; 65_500], [b'b'; 65_500]]]);
    }
}

#[test]
fn a_fragmented_datagram_is_one_message() {
    let whole = Wire { next: [0; 2], is_v6: false, ports: [40_000, 53] }.datagram(0, &[b'x'; 100]);
    let fragments = [(64, &whole[84..]), (0, &whole[20..84])].map(|(offset, part)| {
        let mut header = Ipv4Header::new(part.len() as u16, 9, IpNumber::UDP, [1; 4], [2; 4]).unwrap();
        (header.more_fragments, header.fragment_offset) =
            (offset == 0, IpFragOffset::try_new(offset / 8).unwrap());
        [&header.to_bytes(), part].concat()
    });
    assert_eq!(conversations(&capture(&mut Dice::new(1), &fragments), None), [[[b'x'; 100]]]);
}

#[test]
fn under_a_shortage_of_memory_stale_flows_make_room_for_a_live_one() {
    let wire = |port| Wire { next: [0; 2], is_v6: false, ports: [port, 53] };
    let (mut flows, mut dissector) = (Flows::new(None, 40 << 10), Dissector::default());
    for port in 2000..2100_u16 {
        for packet in [wire(port).datagram(0, b"once"), wire(9999).datagram(0, &port.to_be_bytes())] {
            flows.add(&dissector.dissect(pcap_parser::Linktype::RAW, &packet).unwrap());
        }
    }
    assert!(flows.finished.len() >= 60);
    flows.shrink_to(0);
    assert_eq!((flows.finished.len(), flows.finished[100].1.messages.len()), (101, 100));
}
