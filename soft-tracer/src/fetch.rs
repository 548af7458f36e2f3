//! Reading one original instruction.

use iced_x86::{Decoder, DecoderError, DecoderOptions, Instruction};

use crate::Code;

const MAX_LEN: usize = 15;

/// An instruction with its encoding.
pub struct Fetched {
    pub instruction: Instruction,
    encoding: [u8; MAX_LEN],
    /// Where in the encoding the displacement starts.
    pub displacement_at: usize,
}

impl Fetched {
    /// `None` if the instruction is not wholly in executable memory.
    pub fn at(code: &mut dyn Code, address: u64) -> Option<Self> {
        let mut encoding = [0; MAX_LEN];
        let available = code.read(address, &mut encoding);
        let mut decoder = Decoder::with_ip(64, &encoding[..available], address, DecoderOptions::NONE);
        let instruction = decoder.decode();
        let displacement_at = decoder.get_constant_offsets(&instruction).displacement_offset();
        (decoder.last_error() != DecoderError::NoMoreBytes).then_some(Self {
            instruction,
            encoding,
            displacement_at,
        })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.encoding[..self.instruction.len()]
    }
}
