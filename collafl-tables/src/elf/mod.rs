//! A module as it lies in memory, addressed by offset from its lowest page.
//!
//! Only the file header and the program headers must be sound. Everything else is a hint that is dropped when
//! damaged, and no count or size from the file is trusted further than the file's own length.

mod frames;
mod headers;
mod needs;
mod pointers;
mod symbols;

use std::ops::Range;

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::program_header::{PF_X, PT_DYNAMIC, PT_LOAD};
use goblin::elf::section_header::{SHF_EXECINSTR, SHT_PROGBITS};
use goblin::elf::{Header, ProgramHeader, SectionHeader, dynamic, header};

use crate::Flaw;

pub use frames::FrameTable;
pub use headers::checked_headers;
pub use needs::c_string;
pub use pointers::Pointers;

const PAGE: u64 = 4096;
const CTX: Ctx = Ctx { container: Container::Big, le: Endian::Little };
/// Pieces end below this offset, so that no instruction's or table entry's end overflows 32 bits.
const MAX_OFFSET: u64 = u32::MAX as u64 - PAGE;

/// File bytes and the offset at which they are loaded.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub start: u32,
    pub bytes: &'a [u8],
}

impl Piece<'_> {
    pub fn range(&self) -> Range<u32> {
        self.start..self.start + self.bytes.len() as u32
    }
}

/// The index of the piece that holds `offset`, among sorted and disjoint `pieces`.
pub fn piece_at(pieces: &[Piece], offset: u32) -> Option<usize> {
    let index = pieces.partition_point(|piece| piece.start <= offset).checked_sub(1)?;
    pieces[index].range().contains(&offset).then_some(index)
}

/// A parsed x86-64 program or shared library.
pub struct Image<'a> {
    file: &'a [u8],
    header: Header,
    segments: Vec<ProgramHeader>,
    sections: Vec<SectionHeader>,
    /// The link-time address of offset 0.
    base: u64,
    loaded: Vec<Piece<'a>>,
}

impl<'a> Image<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, Flaw> {
        let (header, segments) = checked_headers(file)?;
        let sections = SectionHeader::parse(file, header.e_shoff as usize, header.e_shnum.into(), CTX)
            .unwrap_or_default();
        let loads = segments.iter().filter(|segment| segment.p_type == PT_LOAD);
        let lowest = loads.map(|load| load.p_vaddr).min().unwrap_or_default();
        let mut image = Self { file, header, segments, sections, base: lowest & !(PAGE - 1), loaded: vec![] };
        image.loaded = image.loaded_segments(0);
        Ok(image)
    }

    /// Whether code and data hold plain addresses, as in a non-PIE program.
    pub fn is_fixed(&self) -> bool {
        self.header.e_type == header::ET_EXEC
    }

    pub fn address_of(&self, offset: u32) -> u64 {
        self.base.wrapping_add(offset.into())
    }

    pub fn offset_of(&self, address: u64) -> Option<u32> {
        address.checked_sub(self.base).filter(|&offset| offset < MAX_OFFSET).map(|offset| offset as u32)
    }

    /// The bytes from `offset` to the end of its segment.
    pub fn bytes_from(&self, offset: u32) -> Option<&'a [u8]> {
        let piece = self.loaded[piece_at(&self.loaded, offset)?];
        Some(&piece.bytes[(offset - piece.start) as usize..])
    }

    pub fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        self.bytes_from(offset)?.first_chunk().copied()
    }

    /// The sections of code. Unlike executable segments they leave out constants and unwind tables.
    pub fn code_sections(&self) -> Vec<Piece<'a>> {
        let is_code = |section: &&SectionHeader| {
            section.sh_type == SHT_PROGBITS && section.sh_flags & u64::from(SHF_EXECINSTR) != 0
        };
        self.disjoint(self.sections.iter().filter(is_code).filter_map(|section| {
            let bytes = self.bytes_at(section.sh_addr, section.sh_size)?;
            Some((section.sh_addr, bytes))
        }))
    }

    pub fn code_segments(&self) -> Vec<Piece<'a>> {
        self.loaded_segments(PF_X)
    }

    fn loaded_segments(&self, flags: u32) -> Vec<Piece<'a>> {
        let wanted = |load: &&ProgramHeader| load.p_type == PT_LOAD && load.p_flags & flags == flags;
        let with_bytes =
            |load: &ProgramHeader| Some((load.p_vaddr, slice(self.file, load.p_offset, load.p_filesz)?));
        self.disjoint(self.segments.iter().filter(wanted).filter_map(with_bytes))
    }

    /// Sorts (address, bytes) pairs and drops overlaps. The total stays near the file's size, however often the
    /// headers name the same bytes.
    fn disjoint(&self, parts: impl Iterator<Item = (u64, &'a [u8])>) -> Vec<Piece<'a>> {
        let mut pieces: Vec<_> = parts
            .filter_map(|(address, bytes)| Some(Piece { start: self.offset_of(address)?, bytes }))
            .filter(|piece| !piece.bytes.is_empty())
            .filter(|piece| u64::from(piece.start) + piece.bytes.len() as u64 <= MAX_OFFSET)
            .collect();
        pieces.sort_by_key(|piece| piece.start);
        let (mut end, mut room) = (0, 2 * self.file.len());
        pieces.retain(|piece| {
            let fits = piece.start >= end && piece.bytes.len() <= room;
            if fits {
                end = piece.range().end;
                room -= piece.bytes.len();
            }
            fits
        });
        pieces
    }

    fn bytes_at(&self, address: u64, len: u64) -> Option<&'a [u8]> {
        slice(self.bytes_from(self.offset_of(address)?)?, 0, len)
    }

    fn segment(&self, kind: u32) -> Option<&ProgramHeader> {
        self.segments.iter().find(|segment| segment.p_type == kind)
    }

    fn section_bytes(&self, section: &SectionHeader) -> Option<&'a [u8]> {
        slice(self.file, section.sh_offset, section.sh_size)
    }

    /// The contents of the first section of this type.
    fn section(&self, kind: u32) -> Option<&'a [u8]> {
        self.section_bytes(self.sections.iter().find(|section| section.sh_type == kind)?)
    }

    /// The value of a tag in the dynamic segment.
    fn dynamic(&self, tag: u64) -> Option<u64> {
        self.dynamic_values(tag).next()
    }

    fn dynamic_values(&self, tag: u64) -> impl Iterator<Item = u64> {
        let bytes =
            self.segment(PT_DYNAMIC).and_then(|segment| self.bytes_at(segment.p_vaddr, segment.p_filesz));
        records(bytes.unwrap_or_default())
            .take_while(|&[found, _]| found != dynamic::DT_NULL)
            .filter_map(move |[found, value]| (found == tag).then_some(value))
    }

    /// The bytes that a pair of dynamic tags locates.
    fn dynamic_table(&self, address_tag: u64, size_tag: u64) -> Option<&'a [u8]> {
        self.bytes_at(self.dynamic(address_tag)?, self.dynamic(size_tag)?)
    }
}

fn slice(bytes: &[u8], start: u64, len: u64) -> Option<&[u8]> {
    bytes.get(start as usize..)?.get(..len as usize)
}

/// Reads an array of structures that consist of `N` 64-bit words.
fn records<const N: usize>(bytes: &[u8]) -> impl Iterator<Item = [u64; N]> {
    bytes.as_chunks::<8>().0.as_chunks::<N>().0.iter().map(|words| words.map(u64::from_le_bytes))
}
