//! Function extents from `.eh_frame`, which stripping leaves in place.

use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, LittleEndian, UnwindOffset, UnwindSection};
use goblin::elf::program_header::PT_GNU_EH_FRAME;
use hashbrown::HashMap;

use super::Image;

impl<'a> Image<'a> {
    /// The code that each frame description covers, as far as the table is sound.
    pub fn frames(&self) -> Vec<Range<u32>> {
        let Some((address, bytes)) = self.eh_frame_by_section().or_else(|| self.eh_frame_by_segment()) else {
            return Vec::new();
        };
        let bases = BaseAddresses::default().set_eh_frame(address);
        let table = EhFrame::new(bytes, LittleEndian);
        let mut entries = table.entries(&bases);
        let mut common = HashMap::new();
        let mut frames = Vec::new();
        while let Ok(Some(entry)) = entries.next() {
            match entry {
                CieOrFde::Cie(cie) => drop(common.insert(cie.offset(), cie)),
                CieOrFde::Fde(partial) => {
                    let frame = partial.parse(|_, _, offset| {
                        let cie = common.get(&UnwindOffset::<usize>::into(offset));
                        cie.cloned().ok_or(gimli::Error::UnsupportedOffset)
                    });
                    frames.extend(frame.ok().and_then(|frame| {
                        // glibc starts a signal trampoline's frame one byte early, inside the padding before it.
                        let start =
                            frame.initial_address().checked_add(frame.is_signal_trampoline().into())?;
                        Some(self.offset_of(start)?..self.offset_of(frame.end_address())?)
                    }));
                }
            }
        }
        frames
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
