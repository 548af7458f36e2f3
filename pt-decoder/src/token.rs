//! Tokens: the pieces of trace that the transition cache is keyed by.

use crate::packet::{self, Packet, Parser, Tnt, sign_extend};

/// The raw bytes of one packet, or of a short TNT and the packet after it, padded with zeros.
///
/// Outside loops it thus stands for twelve branches at most. Longer tokens would decode a known trace faster and a new
/// one slower, because they recur less.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Token(u64);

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
    pub const PSB: Self = Self(u64::from_le_bytes(*packet::PSB.first_chunk().unwrap()));

    /// The first `len` bytes, which are whole packets.
    #[inline(always)]
    pub fn from_packets(bytes: &[u8; packet::MAX_LEN], len: u8) -> Self {
        Self(packet::little_endian(bytes) & KEEP[usize::from(len) % KEEP.len()])
    }

    /// Two short TNTs that come four times over, as in a tight loop. They recur as well as the two alone.
    #[inline(always)]
    pub fn from_loop(bytes: &[u8; packet::MAX_LEN], first_token_len: u8) -> Option<Self> {
        let word = packet::little_endian(bytes);
        if word != word.rotate_left(16) {
            return None;
        }
        std::hint::cold_path();
        (first_token_len == 2 && word & 0x0101 == 0).then_some(Self(word))
    }

    /// A packet with an eight-byte IP is too long, but nearly always six bytes would have done.
    #[inline(always)]
    pub fn from_full_ip(header: u8, ip: u64) -> Option<Self> {
        let header = packet::SIGN_EXTENDED_IP << 5 | header & 0x1f;
        (ip == sign_extend(ip)).then_some(Self((ip & packet::LOW_48) << 8 | u64::from(header)))
    }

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

    /// Calls `apply` with each packet. Stops at the first error, and returns it with its offset in the token.
    #[inline]
    pub fn try_for_each_packet<E>(
        self,
        mut apply: impl FnMut(Packet) -> Result<(), E>,
    ) -> Result<(), (usize, E)> {
        let bytes = if self == Self::PSB { packet::PSB } else { u128::from(self.0).to_le_bytes() };
        let mut at = 0;
        while bytes.get(at).is_some_and(|&byte| byte != packet::opcode::PAD)
            && let Ok(Some((packet, len))) = Parser::default().parse(&bytes[at..])
        {
            apply(packet).map_err(|error| (at, error))?;
            at += len;
        }
        Ok(())
    }
}
