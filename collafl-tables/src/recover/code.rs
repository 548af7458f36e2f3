//! A module's code, and what is known about each of its bytes.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

use crate::elf::{Image, Piece, piece_at};

/// An instruction starts at this byte.
pub const INSTRUCTION: u8 = 1;
/// The byte belongs to an instruction.
pub const DECODED: u8 = 2;
/// A block starts here, if an instruction does.
pub const BLOCK: u8 = 4;
/// A function starts here, so registers hold nothing known.
pub const FUNCTION: u8 = 8;
/// The instruction that starts here has an operand in memory.
pub const MEMORY: u8 = 16;
/// The instruction that starts here leads to the next by an edge, or not at all.
pub const LAST: u8 = 32;

/// Compilers align to at most a cache line.
const MAX_PADDING: u32 = 64;

/// The executable parts of a module, with a set of the flags above for each byte.
pub struct Code<'a> {
    pub image: &'a Image<'a>,
    pub pieces: Vec<Piece<'a>>,
    /// One vector for each piece.
    pub marks: Vec<Vec<u8>>,
}

impl<'a> Code<'a> {
    pub fn new(image: &'a Image<'a>, pieces: Vec<Piece<'a>>) -> Self {
        let marks = pieces.iter().map(|piece| vec![0; piece.bytes.len()]).collect();
        Self { image, pieces, marks }
    }

    pub fn size(&self) -> usize {
        self.marks.iter().map(Vec::len).sum()
    }

    /// The piece that holds `offset`, and the position in it.
    pub fn locate(&self, offset: u32) -> Option<(usize, usize)> {
        let piece = piece_at(&self.pieces, offset)?;
        Some((piece, (offset - self.pieces[piece].start) as usize))
    }

    /// The flags at `offset`, or `None` outside the code.
    pub fn marks_at(&self, offset: u32) -> Option<u8> {
        self.locate(offset).map(|(piece, position)| self.marks[piece][position])
    }

    /// Adds flags and returns the earlier ones, or `None` outside the code.
    pub fn mark(&mut self, offset: u32, flags: u8) -> Option<u8> {
        let (piece, position) = self.locate(offset)?;
        let before = self.marks[piece][position];
        self.marks[piece][position] |= flags;
        Some(before)
    }

    /// Decodes from `offset` to the end of its piece, at link-time addresses.
    pub fn decoder(&self, offset: u32) -> Option<Decoder<'a>> {
        let (piece, position) = self.locate(offset)?;
        let bytes = &self.pieces[piece].bytes[position..];
        Some(Decoder::with_ip(64, bytes, self.image.address_of(offset), DecoderOptions::NONE))
    }

    /// Skips one alignment's worth of undecoded no-ops, traps and zeros.
    pub fn after_padding(&self, start: u32) -> u32 {
        let mut at = start;
        while at - start < MAX_PADDING
            && let Some((piece, position)) = self.locate(at)
            && self.marks[piece][position] & DECODED == 0
        {
            // Looking at the first byte spares most instructions the decoder.
            at += match self.pieces[piece].bytes[position] {
                0x00 | 0x90 | 0xcc => 1,
                0x0f | 0x66 => match self.decoder(at).map(|mut decoder| decoder.decode()) {
                    Some(nop) if nop.mnemonic() == Mnemonic::Nop => nop.len() as u32,
                    _ => break,
                },
                _ => break,
            };
        }
        at
    }

    /// Where blocks start, in ascending order.
    pub fn blocks(&self) -> Vec<u32> {
        let starts_block = |marks: u8| marks & (BLOCK | INSTRUCTION) == BLOCK | INSTRUCTION;
        let mut blocks = Vec::new();
        for (piece, marks) in self.pieces.iter().zip(&self.marks) {
            for (offset, &marks) in piece.range().zip(marks) {
                if starts_block(marks) {
                    blocks.push(offset);
                }
            }
        }
        blocks
    }
}

/// Where execution goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Flow {
    Next,
    Conditional,
    Jump,
    IndirectJump,
    Call,
    IndirectCall,
    /// A return or a trap.
    Stop,
}

impl Flow {
    pub(crate) fn of(instruction: &Instruction) -> Self {
        match instruction.flow_control() {
            FlowControl::Next if instruction.mnemonic() == Mnemonic::Hlt => Self::Stop,
            FlowControl::ConditionalBranch => Self::Conditional,
            FlowControl::UnconditionalBranch => Self::Jump,
            FlowControl::IndirectBranch => Self::IndirectJump,
            FlowControl::Call if instruction.is_call_near() => Self::Call,
            FlowControl::IndirectCall => Self::IndirectCall,
            FlowControl::Interrupt if instruction.mnemonic() == Mnemonic::Int3 => Self::Stop,
            FlowControl::Return | FlowControl::Exception => Self::Stop,
            // System calls and transactions come back to the next instruction.
            _ => Self::Next,
        }
    }
}
