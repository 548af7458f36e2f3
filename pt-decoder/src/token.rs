//! Cuts a trace into tokens, the units that the transition cache is keyed by.

use crate::flow::affects_flow;
use crate::packet::{self, Packet, Parser, Tnt, little_endian, opcode, sign_extend};

/// The raw bytes of one packet, or of a short TNT and the packet after it, padded with zeros.
///
/// So it stands for twelve branches at most. Longer tokens would decode a known trace faster and a new
/// one slower, because they recur less.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Token(u64);

/// What the trace holds next.
pub enum Next {
    /// A token, and the bytes of trace that it stands for.
    Token(Token, usize),
    /// This many bytes that do not bear on control flow.
    Skip(usize),
    /// Anything else: a rare packet, a damaged one, or the end.
    Other,
}

const fn is_short_tnt(byte: u8) -> bool {
    byte & 1 == 0 && byte > opcode::EXTENDED
}

/// By first byte, the length of those packets that make up most of a trace and fit beside a TNT; else 0.
const COMMON_LEN: [u8; 256] = {
    let mut table = [0; 256];
    let mut index = 0;
    while index < table.len() {
        let byte = index as u8;
        table[index] = match packet::ip_packet_len(byte) {
            Some(len @ ..8) => len as u8,
            _ if byte == opcode::MODE => 2,
            _ => is_short_tnt(byte) as u8,
        };
        index += 1;
    }
    table
};

/// By length, the mask that keeps so many bytes.
const KEEP: [u64; 16] = {
    let mut table = [u64::MAX; 16];
    let mut len = 0;
    while len < 8 {
        table[len] = (1 << (8 * len)) - 1;
        len += 1;
    }
    table
};

impl Token {
    /// A PSB is too long for a token, so its first half stands for it.
    const PSB: Self = Self(u64::from_le_bytes(*packet::PSB.first_chunk().unwrap()));

    pub fn bits(self) -> u64 {
        self.0
    }

    /// Takes as many of the oldest `results` as one token can hold.
    pub fn take_from(results: &mut Tnt) -> Self {
        let mut short_tnt = || match results.take(packet::SHORT_TNT_RESULTS) {
            Tnt::EMPTY => 0,
            Tnt(bits) => bits << 1,
        };
        Self(short_tnt() | short_tnt() << 8)
    }

    /// Calls `apply` with each packet and its offset in the token, and stops at the first error.
    #[inline]
    pub fn try_for_each_packet<E>(
        self,
        mut apply: impl FnMut(Packet) -> Result<(), E>,
    ) -> Result<(), (usize, E)> {
        let bytes = if self == Self::PSB { packet::PSB } else { u128::from(self.0).to_le_bytes() };
        let mut at = 0;
        while let Ok(Some((packet, len))) = Parser::default().parse(&bytes[at..])
            && packet != Packet::Pad
        {
            apply(packet).map_err(|error| (at, error))?;
            at += len;
        }
        Ok(())
    }
}

/// Looks at the start of `trace`, which must not lie between a BBP and its BEP.
#[inline(always)]
pub fn next(trace: &[u8]) -> Next {
    let word = little_endian(trace);
    let [first, second, ..] = word.to_le_bytes();
    let first_len = COMMON_LEN[usize::from(first)];
    if first_len == 0 {
        return uncommon(trace, word);
    }
    let second_len = std::hint::select_unpredictable(first & 1 == 0, COMMON_LEN[usize::from(second)], 0);
    let len = usize::from(first_len + second_len);
    if len > trace.len() {
        return Next::Other;
    }
    Next::Token(Token(word & KEEP[len % KEEP.len()]), len)
}

#[inline(always)]
fn uncommon(trace: &[u8], word: u64) -> Next {
    if word as u8 == opcode::PAD {
        let pads = (word.trailing_zeros() as usize / 8).min(trace.len());
        return if pads > 0 { Next::Skip(pads) } else { Next::Other };
    }
    let Ok(Some((packet, len))) = Parser::default().parse(trace) else { return Next::Other };
    match packet {
        Packet::Psb => Next::Token(Token::PSB, len),
        Packet::PsbEnd => Next::Token(Token(word & KEEP[2]), len),
        // An eight-byte IP. Nearly always six bytes would do, and then the packet fits a token.
        Packet::Tip(_) | Packet::TipPge(_) | Packet::TipPgd(_) | Packet::Fup(_) => {
            let ip = little_endian(&trace[1..]);
            let header = packet::SIGN_EXTENDED_IP << 5 | word as u8 & 0x1f;
            let token = Token((ip & packet::LOW_48) << 8 | u64::from(header));
            if ip == sign_extend(ip) { Next::Token(token, len) } else { Next::Other }
        }
        Packet::Bbp => Next::Other,
        _ if affects_flow(packet) => Next::Other,
        _ => Next::Skip(len),
    }
}
