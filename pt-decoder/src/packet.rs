//! The packet layer: bytes in, one packet out. It knows nothing about code.

use crate::ErrorKind;

/// The synchronisation pattern. No sequence of other packets can contain it.
pub const PSB: [u8; 16] = [2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82];

/// No packet is longer than a PSB.
pub(crate) const MAX_LEN: usize = PSB.len();

pub(crate) const CBR_LEN: usize = 4;
pub(crate) const PIP_LEN: usize = 8;
pub(crate) const VMCS_LEN: usize = 7;
pub(crate) const SHORT_TNT_RESULTS: u32 = 6;
pub(crate) const LONG_TNT_RESULTS: u32 = 47;
/// In the top three bits of a header: the IP is six bytes, sign-extended.
pub(crate) const SIGN_EXTENDED_IP: u8 = 3;
/// In the same place: the IP is eight bytes.
pub(crate) const FULL_IP: u8 = 6;
pub(crate) const LOW_48: u64 = (1 << 48) - 1;

/// First bytes, and for the four packets with an IP their low five bits.
pub(crate) mod opcode {
    pub const PAD: u8 = 0x00;
    pub const EXTENDED: u8 = 0x02;
    pub const TIP: u8 = 0x0d;
    pub const TIP_PGE: u8 = 0x11;
    pub const TIP_PGD: u8 = 0x01;
    pub const FUP: u8 = 0x1d;
    pub const MODE: u8 = 0x99;
    pub const TSC: u8 = 0x19;
    pub const MTC: u8 = 0x59;
    pub const TRIG: u8 = 0xd9;
}

/// Second bytes, after [`opcode::EXTENDED`].
pub(crate) mod extended {
    pub const PSB: u8 = 0x82;
    pub const PSB_END: u8 = 0x23;
    pub const LONG_TNT: u8 = 0xa3;
    pub const OVF: u8 = 0xf3;
    pub const TRACE_STOP: u8 = 0x83;
    pub const CBR: u8 = 0x03;
    pub const PIP: u8 = 0x43;
    pub const VMCS: u8 = 0xc8;
    pub const TMA: u8 = 0x73;
    pub const MNT: u8 = 0xc3;
    pub const MWAIT: u8 = 0xc2;
    pub const PWRE: u8 = 0x22;
    pub const PWRX: u8 = 0xa2;
    pub const EVD: u8 = 0x53;
    pub const CFE: u8 = 0x13;
    pub const BBP: u8 = 0x63;
    // The top bit of these says that a FUP follows.
    pub const EXSTOP: u8 = 0x62;
    pub const BEP: u8 = 0x33;
    pub const PTW_4: u8 = 0x12;
    pub const PTW_8: u8 = 0x32;
}

/// A queue of up to 63 branch results, stored as in a TNT packet: a marker bit, then the oldest result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tnt(pub(crate) u64);

impl Tnt {
    pub(crate) const EMPTY: Self = Self(1);

    /// How many results it holds.
    pub fn len(self) -> u32 {
        self.0.ilog2()
    }

    /// Whether it holds no result.
    pub fn is_empty(self) -> bool {
        self == Self::EMPTY
    }

    /// How many of the results are "taken".
    pub fn taken(self) -> u32 {
        self.0.count_ones() - 1
    }

    /// Removes the oldest `count` results, or all if there are fewer.
    pub(crate) fn take(&mut self, count: u32) -> Self {
        let left = self.len().saturating_sub(count);
        let oldest = Self(self.0 >> left);
        *self = self.newest(left);
        oldest
    }

    pub(crate) fn newest(self, count: u32) -> Self {
        Self(self.0 & ((1 << count) - 1) | 1 << count)
    }

    /// These results followed by `newer`, if all fit.
    pub(crate) fn then(self, newer: Self) -> Option<Self> {
        (self.len() + newer.len() < 64).then(|| Self(((self.0 - 1) << newer.len()) + newer.0))
    }
}

/// An instruction pointer as a packet holds it: often only the bytes that differ from the last one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ip {
    /// The bits that come from the last IP. All of them means that the packet has no IP.
    kept: u64,
    bits: u64,
}

impl Ip {
    /// The full address, given the last one in the trace; `None` if the packet has no IP.
    pub fn expand(self, last_ip: u64) -> Option<u64> {
        (self.kept != u64::MAX).then_some(last_ip & self.kept | self.bits)
    }
}

/// The low 48 bits of `address`, sign-extended.
pub(crate) fn sign_extend(address: u64) -> u64 {
    ((address << 16) as i64 >> 16) as u64
}

/// A packet, under its name in Intel's manual. Payloads that do not bear on control flow are left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are the manual's")]
pub enum Packet {
    Pad,
    ShortTnt(Tnt),
    LongTnt(Tnt),
    Tip(Ip),
    TipPge(Ip),
    TipPgd(Ip),
    Fup(Ip),
    ModeExec { is_64_bit: bool },
    ModeTsx { aborted: bool },
    Psb,
    PsbEnd,
    Ovf,
    TraceStop,
    Cbr,
    Tsc,
    Tma,
    Mtc,
    Cyc,
    Pip,
    Vmcs,
    Mnt,
    Mwait,
    Pwre,
    Pwrx,
    Evd,
    Bbp,
    Bip,
    Bep { owns_fup: bool },
    Ptw { owns_fup: bool },
    ExStop { owns_fup: bool },
    Cfe { owns_fup: bool },
    Trig { owns_fup: bool },
}

/// Splits a stream into packets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parser {
    /// Between BBP and BEP, the length of a BIP, whose first byte would otherwise be a short TNT. Else 0.
    block_item_len: u8,
}

impl Parser {
    pub(crate) fn in_block(self) -> bool {
        self.block_item_len != 0
    }

    /// The packet at the start of `bytes` and its length, or `None` if `bytes` ends before the packet does.
    #[inline(always)]
    pub fn parse(&mut self, bytes: &[u8]) -> Result<Option<(Packet, usize)>, ErrorKind> {
        let Some(&first) = bytes.first() else { return Ok(None) };
        let second = bytes.get(1).copied();
        let (packet, len) = match (first, second) {
            (opcode::PAD, _) => (Packet::Pad, 1),
            (opcode::EXTENDED | opcode::MODE | opcode::TRIG, None) => return Ok(None),
            (opcode::EXTENDED, Some(second)) => return self.parse_extended(second, bytes),
            _ if first & 7 == 4 && self.in_block() => (Packet::Bip, self.block_item_len.into()),
            _ if first & 1 == 0 => (Packet::ShortTnt(Tnt(u64::from(first >> 1))), 1),
            _ if first & 3 == 3 => return parse_cyc(bytes),
            (opcode::MODE, Some(mode)) => match mode >> 5 {
                0 => (Packet::ModeExec { is_64_bit: mode & 1 != 0 }, 2),
                1 => (Packet::ModeTsx { aborted: mode & 2 != 0 }, 2),
                _ => return Err(ErrorKind::BadPacket),
            },
            (opcode::TSC, _) => (Packet::Tsc, 8),
            (opcode::MTC, _) => (Packet::Mtc, 2),
            (opcode::TRIG, Some(flags)) => (Packet::Trig { owns_fup: flags & 0x80 != 0 }, 3),
            _ => parse_ip_packet(first, &bytes[1..])?,
        };
        Ok((len <= bytes.len()).then_some((packet, len)))
    }

    #[inline(always)]
    fn parse_extended(&mut self, second: u8, bytes: &[u8]) -> Result<Option<(Packet, usize)>, ErrorKind> {
        let third = bytes.get(2).copied().unwrap_or(0);
        let (packet, len) = match second {
            extended::PSB => (Packet::Psb, PSB.len()),
            extended::PSB_END => (Packet::PsbEnd, 2),
            extended::LONG_TNT => (Packet::LongTnt(Tnt(little_endian(&bytes[2..]) & LOW_48)), 8),
            extended::OVF => (Packet::Ovf, 2),
            extended::TRACE_STOP => (Packet::TraceStop, 2),
            extended::CBR => (Packet::Cbr, CBR_LEN),
            extended::PIP => (Packet::Pip, PIP_LEN),
            extended::VMCS => (Packet::Vmcs, VMCS_LEN),
            extended::TMA => (Packet::Tma, 7),
            extended::MNT => (Packet::Mnt, 11),
            extended::MWAIT => (Packet::Mwait, 10),
            extended::PWRE => (Packet::Pwre, 4),
            extended::PWRX => (Packet::Pwrx, 7),
            extended::EVD => (Packet::Evd, 11),
            extended::CFE => (Packet::Cfe { owns_fup: third & 0x80 != 0 }, 4),
            extended::BBP => (Packet::Bbp, 3),
            _ => {
                let owns_fup = second & 0x80 != 0;
                match second & 0x7f {
                    extended::EXSTOP => (Packet::ExStop { owns_fup }, 2),
                    extended::BEP => (Packet::Bep { owns_fup }, 2),
                    extended::PTW_4 => (Packet::Ptw { owns_fup }, 6),
                    extended::PTW_8 => (Packet::Ptw { owns_fup }, 10),
                    _ => return Err(ErrorKind::BadPacket),
                }
            }
        };
        if len > bytes.len() {
            return Ok(None);
        }
        match packet {
            Packet::Psb if bytes[..PSB.len()] != PSB => return Err(ErrorKind::BadPacket),
            Packet::LongTnt(Tnt(0)) => return Err(ErrorKind::BadPacket),
            Packet::Mnt if third != 0x88 => return Err(ErrorKind::BadPacket),
            Packet::Bbp => self.block_item_len = if third & 0x80 != 0 { 5 } else { 9 },
            Packet::Bep { .. } | Packet::Ovf | Packet::Psb => self.block_item_len = 0,
            _ => {}
        }
        Ok(Some((packet, len)))
    }
}

/// The first eight bytes as a number, with zeros for any that are missing.
#[inline(always)]
pub(crate) fn little_endian(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// Whether `header` has the low bits of a TIP, TIP.PGE, TIP.PGD or FUP. They pair up, one bit apart.
#[inline(always)]
pub(crate) fn has_ip(header: u8) -> bool {
    (header & 0xf == opcode::TIP) | (header & 0xf == opcode::TIP_PGD)
}

#[inline(always)]
fn parse_ip_packet(header: u8, payload: &[u8]) -> Result<(Packet, usize), ErrorKind> {
    let len = [1, 3, 5, 7, 7, 0, 9, 0][usize::from(header >> 5)];
    if len == 0 || !has_ip(header) {
        return Err(ErrorKind::BadPacket);
    }
    let word = little_endian(payload);
    let ip = if header >> 5 == SIGN_EXTENDED_IP {
        Ip { kept: 0, bits: sign_extend(word) }
    } else {
        let kept = u64::MAX.unbounded_shl(8 * (len as u32 - 1));
        Ip { kept, bits: word & !kept }
    };
    let packet = match header & 0x1f {
        opcode::TIP => Packet::Tip(ip),
        opcode::TIP_PGE => Packet::TipPge(ip),
        opcode::TIP_PGD => Packet::TipPgd(ip),
        _ => Packet::Fup(ip),
    };
    Ok((packet, len))
}

fn parse_cyc(bytes: &[u8]) -> Result<Option<(Packet, usize)>, ErrorKind> {
    let mut len = 1;
    let mut continues = bytes[0] & 4 != 0;
    while continues {
        match bytes[len..] {
            _ if len == MAX_LEN - 1 => return Err(ErrorKind::BadPacket),
            [] | [opcode::EXTENDED] => return Ok(None),
            // Erratum SKD007: an overflow can cut the packet short.
            [opcode::EXTENDED, extended::OVF, ..] => break,
            [byte, ..] => continues = byte & 1 != 0,
        }
        len += 1;
    }
    Ok(Some((Packet::Cyc, len)))
}

/// Where the first PSB in `bytes` starts.
pub fn find_psb(bytes: &[u8]) -> Option<usize> {
    let mut start = bytes.windows(PSB.len()).position(|window| window == PSB)?;
    // The packet before a PSB may happen to end in the pattern; the PSB is the last 16 bytes of the run.
    while bytes[start + PSB.len()..].starts_with(&PSB[..2]) {
        start += 2;
    }
    Some(start)
}
