//! Pointers from a module's data into the module itself.

use goblin::elf::dynamic::{DT_JMPREL, DT_PLTRELSZ, DT_RELA, DT_RELASZ};
use goblin::elf::reloc::{R_X86_64_IRELATIVE, R_X86_64_RELATIVE};
use goblin::elf::section_header::SHT_RELA;

use super::{Image, records};

const DT_RELRSZ: u64 = 35;
const DT_RELR: u64 = 36;

/// The relative relocations of a module.
pub struct Pointers<'a> {
    image: &'a Image<'a>,
    /// (where the pointer is, where it points), sorted.
    relocated: Vec<(u32, u32)>,
}

impl<'a> Pointers<'a> {
    pub fn of(image: &'a Image<'a>) -> Self {
        let tables = [
            // A static program has no dynamic segment, and one table for its indirect functions.
            image.dynamic_table(DT_RELA, DT_RELASZ).or_else(|| image.section(SHT_RELA)),
            image.dynamic_table(DT_JMPREL, DT_PLTRELSZ),
        ];
        let explicit = (tables.into_iter().flatten().flat_map(records))
            .filter(|&[_, info, _]| matches!(info as u32, R_X86_64_RELATIVE | R_X86_64_IRELATIVE))
            .filter_map(|[place, _, addend]| Some((image.offset_of(place)?, image.offset_of(addend)?)));
        let packed = unpack_relr(image.dynamic_table(DT_RELR, DT_RELRSZ).unwrap_or_default())
            .take(image.file.len() / 8)
            .filter_map(|place| {
                let place = image.offset_of(place)?;
                Some((place, stored_pointer(image, place)?))
            });
        let mut relocated: Vec<_> = explicit.chain(packed).collect();
        relocated.sort_unstable();
        Self { image, relocated }
    }

    /// Every place that a relocation points to.
    pub fn targets(&self) -> impl Iterator<Item = u32> {
        self.relocated.iter().map(|&(_, target)| target)
    }

    /// Where the word at `place` points once the module is loaded.
    pub fn at(&self, place: u32) -> Option<u32> {
        match self.relocated.binary_search_by_key(&place, |&(place, _)| place) {
            Ok(index) => Some(self.relocated[index].1),
            Err(_) if self.image.is_fixed() => stored_pointer(self.image, place),
            Err(_) => None,
        }
    }
}

fn stored_pointer(image: &Image, place: u32) -> Option<u32> {
    image.offset_of(u64::from_le_bytes(image.read(place)?))
}

/// The addresses in a RELR table. An even word is an address; an odd one is a bitmap of the next 63 words.
fn unpack_relr(table: &[u8]) -> impl Iterator<Item = u64> {
    let mut next = 0u64;
    records(table).flat_map(move |[word]| {
        let (first, bitmap, words) = if word & 1 == 0 { (word, 1, 1) } else { (next, word >> 1, 63) };
        next = first.wrapping_add(8 * words);
        (0..words).filter(move |bit| bitmap >> bit & 1 == 1).map(move |bit| first.wrapping_add(8 * bit))
    })
}
