//! Cuts a trace into tokens, a block at a time.
//!
//! Where a packet starts depends on the length of the one before, and working out a length takes two
//! dependent loads. That chain would set the decoder's speed. So the scanner first works out, with vector
//! instructions, what would start at every byte of a block, and the hot loop only looks lengths up.

use crate::packet::{self, extended, opcode};
use crate::token::Token;

const BLOCK: usize = 1024;
const VECTOR: usize = 32;
/// No packet starts with this, so nothing is taken to reach past the end of a trace.
const PAST_THE_END: u8 = 0x05;
/// The most that is skipped in one step. Hardware rarely pads more.
const MAX_PADDING: usize = 9;
/// Counting PADs in groups, then adding up groups, takes fewer instructions than counting them all.
const PAD_GROUP: usize = 3;

/// What the trace holds next.
pub enum Next {
    /// A token, and the bytes of trace that it stands for.
    Token(Token, usize),
    /// This many bytes that do not bear on control flow.
    Skip(usize),
    /// A rare packet, a damaged one, or none.
    Other,
}

#[repr(align(32))]
pub struct Scanner {
    /// A copy of the block, and of what follows it.
    bytes: [u8; BLOCK + 2 * VECTOR],
    /// The length of the token that would start at each byte, minus that of the padding, or 0 for anything else.
    lengths: [i8; BLOCK],
    /// Steps towards `lengths`: the length of one packet, and the number of PADs up to [`PAD_GROUP`].
    packet_lengths: [u8; BLOCK + VECTOR],
    pads: [u8; BLOCK + VECTOR],
    /// The part of the trace that may be taken from this block.
    pub start: usize,
    pub len: usize,
}

impl Scanner {
    pub fn new() -> Self {
        Self { bytes: [0; _], lengths: [0; _], packet_lengths: [0; _], pads: [0; _], start: 0, len: 0 }
    }

    /// Makes the block start at `start`.
    pub fn load(&mut self, trace: &[u8], start: usize) {
        let rest = &trace[start..];
        let copied = rest.len().min(BLOCK + VECTOR);
        self.bytes[..copied].copy_from_slice(&rest[..copied]);
        self.bytes[copied..][..VECTOR].fill(PAST_THE_END);
        (self.start, self.len) = (start, rest.len().min(BLOCK - 1));
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has AVX2.
            return unsafe { self.measure_with_avx2() };
        }
        self.measure();
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn measure_with_avx2(&mut self) {
        self.measure();
    }

    /// Both passes do without branches and tables, so that the compiler turns their inner loops into vector code.
    /// The outer loops count vectors because `step_by` compiles to slower code.
    #[inline(always)]
    fn measure(&mut self) {
        let last = self.len.min(BLOCK - 1);
        for vector in 0..(last + MAX_PADDING) / VECTOR + 1 {
            self.measure_packets(vector * VECTOR);
        }
        for vector in 0..last / VECTOR + 1 {
            self.measure_tokens(vector * VECTOR);
        }
    }

    #[inline(always)]
    fn measure_packets(&mut self, start: usize) {
        let bytes = &self.bytes[start..][..2 * VECTOR];
        let packet_lengths = &mut self.packet_lengths[start..][..VECTOR];
        let pads = &mut self.pads[start..][..VECTOR];
        for at in 0..VECTOR {
            packet_lengths[at] = common_len(bytes[at]);
            let (mut count, mut in_padding) = (0u8, 0xff);
            for ahead in 0..PAD_GROUP {
                in_padding &= when(bytes[at + ahead] == opcode::PAD);
                count = count.wrapping_sub(in_padding);
            }
            pads[at] = count;
        }
    }

    #[inline(always)]
    fn measure_tokens(&mut self, start: usize) {
        let bytes = &self.bytes[start..][..VECTOR];
        let packet_lengths = &self.packet_lengths[start..][..2 * VECTOR];
        let pads = &self.pads[start..][..2 * VECTOR];
        let lengths = &mut self.lengths[start..][..VECTOR];
        for at in 0..VECTOR {
            let token = packet_lengths[at].wrapping_add(short_tnt(bytes[at]) & packet_lengths[at + 1]);
            let mut padding = 0u8;
            for group in (0..MAX_PADDING / PAD_GROUP).rev() {
                let count = pads[at + group * PAD_GROUP];
                padding = count.wrapping_add(when(count == PAD_GROUP as u8) & padding);
            }
            lengths[at] = token.wrapping_sub(padding) as i8;
        }
    }

    /// Whether what starts `at` bytes into the block may go on in the part of `trace` after it.
    pub fn may_have_cut(&self, at: usize, trace: &[u8]) -> bool {
        at + packet::MAX_LEN > self.len && self.start + self.len < trace.len()
    }

    /// Looks `at` bytes into the block, which must not be between a BBP and its BEP. The answer may reach past `len`.
    #[inline(always)]
    pub fn next(&self, at: usize) -> Next {
        // A branch, unlike a mask, adds nothing to the chain from one length to the next.
        let Some(&len) = self.lengths.get(at) else { return Next::Other };
        let bytes: &[u8; packet::MAX_LEN] = self.bytes[at..].first_chunk().unwrap();
        let len = isize::from(len);
        if len > 0 {
            if let Some(token) = Token::from_loop(bytes, len as u8) {
                return Next::Token(token, 8);
            }
            return Next::Token(Token::from_packets(bytes, len as u8), len as usize);
        }
        if len < 0 {
            return Next::Skip(len.unsigned_abs());
        }
        // What traces without timing packets hold besides.
        match *bytes {
            [opcode::MODE, mode, ..] if mode >> 5 <= 1 => Next::Token(Token::from_packets(bytes, 2), 2),
            [opcode::EXTENDED, extended::CBR, ..] => Next::Skip(packet::CBR_LEN),
            [opcode::EXTENDED, extended::PIP, ..] => Next::Skip(packet::PIP_LEN),
            [opcode::EXTENDED, extended::VMCS, ..] => Next::Skip(packet::VMCS_LEN),
            [opcode::EXTENDED, extended::PSB_END, ..] => Next::Token(Token::from_packets(bytes, 2), 2),
            [opcode::EXTENDED, ..] if *bytes == packet::PSB => Next::Token(Token::PSB, packet::PSB.len()),
            [header, ref ip @ ..] if header >> 5 == packet::FULL_IP && packet::has_ip(header) => {
                Token::from_full_ip(header, packet::little_endian(ip))
                    .map_or(Next::Other, |token| Next::Token(token, 9))
            }
            _ => Next::Other,
        }
    }
}

/// All ones if `condition` holds, else 0.
#[inline(always)]
fn when(condition: bool) -> u8 {
    0u8.wrapping_sub(condition.into())
}

#[inline(always)]
fn short_tnt(byte: u8) -> u8 {
    when(byte & 1 == 0) & when(byte > opcode::EXTENDED)
}

/// The length of a short TNT or of a packet with up to six bytes of IP; 0 for anything else.
#[inline(always)]
fn common_len(header: u8) -> u8 {
    let ip_len = when(packet::has_ip(header)) & when(header < 5 << 5) & (header >> 4 | 1).min(7);
    ip_len | short_tnt(header) & 1
}
