//! Reads the frames of a pcap or pcapng file, a buffer at a time.

use std::io::{Cursor, Read};

use anyhow::{Result, bail};
use pcap_parser::traits::PcapNGPacketBlock;
use pcap_parser::{Block, Linktype, PcapBlockOwned, PcapError, create_reader};

/// The buffer grows for a longer record, up to the second length. Capture tools keep a packet to 256 KiB.
const FIRST_BUFFER_LEN: usize = 64 << 10;
const LAST_BUFFER_LEN: usize = 16 << 20;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// How a capture's last record ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Whole,
    CutOff,
    /// What lies at this offset is no record.
    Damaged(usize),
}

/// Gives `visit` each frame with its link type. An error completes a sentence about the file.
pub fn read(mut file: impl Read + Send, mut visit: impl FnMut(Linktype, &[u8]) -> Result<()>) -> Result<End> {
    // The parser wants the whole header in one read, which a pipe does not promise.
    let mut start = Vec::new();
    file.by_ref().take(FIRST_BUFFER_LEN as u64).read_to_end(&mut start)?;
    if start.starts_with(GZIP_MAGIC) {
        bail!("it is compressed; pipe it in, as with `zcat FILE | ptfuzz import - -o DIR`");
    }
    let Ok(mut reader) = create_reader(FIRST_BUFFER_LEN, Cursor::new(start).chain(file)) else {
        bail!("it has no pcap or pcapng header; record one with `tcpdump -w`, or convert it with editcap");
    };
    // One for each interface.
    let mut links = Vec::new();
    let mut buffer_len = FIRST_BUFFER_LEN;
    loop {
        let (len, block) = match reader.next() {
            Ok(record) => record,
            Err(PcapError::Eof) => return Ok(End::Whole),
            Err(PcapError::UnexpectedEof) => return Ok(End::CutOff),
            Err(PcapError::Incomplete(_)) => {
                if reader.refill().is_err() {
                    bail!("reading failed after {} bytes", reader.consumed());
                }
                continue;
            }
            Err(PcapError::BufferTooSmall) if buffer_len < LAST_BUFFER_LEN => {
                buffer_len *= 2;
                reader.grow(buffer_len);
                continue;
            }
            Err(_) => return Ok(End::Damaged(reader.consumed())),
        };
        let frame = match &block {
            PcapBlockOwned::Legacy(packet) => Some((0, packet.data)),
            PcapBlockOwned::NG(Block::SimplePacket(packet)) => Some((0, packet.packet_data())),
            PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => Some((packet.if_id, packet.packet_data())),
            other => {
                match other {
                    // The upper bits describe a checksum at each frame's end.
                    PcapBlockOwned::LegacyHeader(header) => links.push(Linktype(header.network.0 & 0xffff)),
                    PcapBlockOwned::NG(Block::InterfaceDescription(interface)) => {
                        links.push(interface.linktype)
                    }
                    PcapBlockOwned::NG(Block::SectionHeader(_)) => links.clear(),
                    _ => {}
                }
                None
            }
        };
        if let Some((&link, data)) =
            frame.and_then(|(interface, data)| Some((links.get(interface as usize)?, data)))
        {
            visit(link, data)?;
        }
        reader.consume_noshift(len);
    }
}
