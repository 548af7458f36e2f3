//! Function extents and frame layouts from `.eh_frame`, which stripping leaves in place.

use std::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian,
    UnwindContext, UnwindOffset, UnwindSection, UnwindTableRow,
};
use goblin::elf::program_header::PT_GNU_EH_FRAME;
use hashbrown::HashMap;

use super::Image;
use crate::Flaw;

type Description<'a> = FrameDescriptionEntry<EndianSlice<'a, LittleEndian>>;

/// A module's functions and the layouts of their stack frames, by offset.
pub struct FrameTable<'a> {
    image: Image<'a>,
    /// In the table's order.
    descriptions: Vec<(Range<u32>, Description<'a>)>,
    by_start: Vec<usize>,
}

impl<'a> FrameTable<'a> {
    /// The table is empty if `file` has no `.eh_frame`.
    pub fn parse(file: &'a [u8]) -> Result<Self, Flaw> {
        let (image, mut descriptions) = (Image::parse(file)?, Vec::new());
        image.each_description(|range, description| descriptions.push((range, description)));
        let mut by_start: Vec<_> = (0..descriptions.len()).collect();
        by_start.sort_unstable_by_key(|&index| descriptions[index].0.start);
        Ok(Self { image, descriptions, by_start })
    }

    fn find(&self, offset: u32) -> Option<usize> {
        let after = self.by_start.partition_point(|&index| self.descriptions[index].0.start <= offset);
        self.by_start[..after].last().copied().filter(|&index| self.descriptions[index].0.contains(&offset))
    }

    fn function(&self, index: usize) -> Option<(u32, &'a [u8])> {
        let (range, _) = &self.descriptions[index];
        Some((range.start, self.image.bytes_from(range.start)?.get(..range.len())?))
    }

    /// The start and the code of the function around `offset`.
    pub fn function_at(&self, offset: u32) -> Option<(u32, &'a [u8])> {
        self.function(self.find(offset)?)
    }

    /// The one that the table lists before it. For a cold part that GCC has split off, that is the rest.
    pub fn function_before(&self, offset: u32) -> Option<(u32, &'a [u8])> {
        self.function(self.find(offset)?.checked_sub(1)?)
    }

    /// Where the caller's registers are while the instruction at `offset` runs.
    pub fn rules_at(&self, offset: u32) -> Option<UnwindTableRow<usize>> {
        let ((table, bases), (_, description)) =
            (self.image.eh_frame()?, &self.descriptions[self.find(offset)?]);
        let (mut context, address) = (UnwindContext::new(), self.image.address_of(offset));
        description.unwind_info_for_address(&table, &bases, &mut context, address).ok().cloned()
    }

    /// The link-time address of `offset`, as symbols give it.
    pub fn address_of(&self, offset: u32) -> u64 {
        self.image.address_of(offset)
    }
}

impl<'a> Image<'a> {
    /// The code that each frame description covers, as far as the table is sound.
    pub fn frames(&self) -> Vec<Range<u32>> {
        let mut frames = Vec::new();
        self.each_description(|range, _| frames.push(range));
        frames
    }

    fn each_description(&self, mut take: impl FnMut(Range<u32>, Description<'a>)) {
        let Some((table, bases)) = self.eh_frame() else { return };
        let mut entries = table.entries(&bases);
        let mut common = HashMap::new();
        while let Ok(Some(entry)) = entries.next() {
            match entry {
                CieOrFde::Cie(cie) => drop(common.insert(cie.offset(), cie)),
                CieOrFde::Fde(partial) => {
                    let frame = partial.parse(|_, _, offset| {
                        let cie = common.get(&UnwindOffset::<usize>::into(offset));
                        cie.cloned().ok_or(gimli::Error::UnsupportedOffset)
                    });
                    if let Ok(frame) = frame
                        && let Some(range) = self.range_of(&frame)
                    {
                        take(range, frame);
                    }
                }
            }
        }
    }

    fn range_of(&self, frame: &Description) -> Option<Range<u32>> {
        // glibc starts a signal trampoline's frame one byte early, inside the padding before it.
        let start = frame.initial_address().checked_add(frame.is_signal_trampoline().into())?;
        Some(self.offset_of(start)?..self.offset_of(frame.end_address())?)
    }

    fn eh_frame(&self) -> Option<(EhFrame<EndianSlice<'a, LittleEndian>>, BaseAddresses)> {
        let (address, bytes) = self.eh_frame_by_section().or_else(|| self.eh_frame_by_segment())?;
        Some((EhFrame::new(bytes, LittleEndian), BaseAddresses::default().set_eh_frame(address)))
    }

    fn eh_frame_by_section(&self) -> Option<(u64, &'a [u8])> {
        let names = self.section_bytes(self.sections.get(usize::from(self.header.e_shstrndx))?)?;
        let is_eh_frame =
            |name: usize| names.get(name..).is_some_and(|name| name.starts_with(b".eh_frame\0"));
        let section = self.sections.iter().find(|section| is_eh_frame(section.sh_name))?;
        Some((section.sh_addr, self.section_bytes(section)?))
    }

    /// The way an unwinder finds the table. Static programs often lack this segment.
    fn eh_frame_by_segment(&self) -> Option<(u64, &'a [u8])> {
        let segment = self.segment(PT_GNU_EH_FRAME)?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(segment.p_vaddr);
        let bytes = self.bytes_at(segment.p_vaddr, segment.p_filesz)?;
        let index = EhFrameHdr::new(bytes, LittleEndian).parse(&bases, 8).ok()?;
        let address = index.eh_frame_ptr().direct().ok()?;
        Some((address, self.bytes_from(self.offset_of(address)?)?))
    }
}
