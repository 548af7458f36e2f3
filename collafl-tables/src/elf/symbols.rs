//! The functions that a module declares: its entry point, symbols, constructors and destructors, and those
//! that it shares with other modules.

use std::ffi::OsStr;

use goblin::elf::dynamic::{
    DT_FINI, DT_FINI_ARRAY, DT_INIT, DT_INIT_ARRAY, DT_PREINIT_ARRAY, DT_STRTAB, DT_SYMTAB,
};
use goblin::elf::dynamic::{DT_FINI_ARRAYSZ, DT_INIT_ARRAYSZ, DT_PREINIT_ARRAYSZ};
use goblin::elf::dynamic::{DT_JMPREL, DT_PLTRELSZ, DT_RELA, DT_RELASZ};
use goblin::elf::reloc::{R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT};
use goblin::elf::section_header::{
    SHN_UNDEF, SHT_DYNSYM, SHT_FINI_ARRAY, SHT_INIT_ARRAY, SHT_PREINIT_ARRAY, SHT_SYMTAB,
};
use goblin::elf::sym::{STT_FUNC, STT_GNU_IFUNC, Sym, Symtab, sym64};

use super::{CTX, Image, c_string, records};

/// Arrays of function pointers: the tags of address and size, and the section type that static programs go by.
const ARRAYS: [(u64, u64, u32); 3] = [
    (DT_PREINIT_ARRAY, DT_PREINIT_ARRAYSZ, SHT_PREINIT_ARRAY),
    (DT_INIT_ARRAY, DT_INIT_ARRAYSZ, SHT_INIT_ARRAY),
    (DT_FINI_ARRAY, DT_FINI_ARRAYSZ, SHT_FINI_ARRAY),
];

impl<'a> Image<'a> {
    /// Where declared functions start, in no order and with repeats.
    pub fn declared_functions(&self) -> Vec<u32> {
        let mut addresses = vec![self.header.e_entry];
        addresses.extend([DT_INIT, DT_FINI].into_iter().filter_map(|tag| self.dynamic(tag)));
        for (address_tag, size_tag, section) in ARRAYS {
            let array = self.dynamic_table(address_tag, size_tag).or_else(|| self.section(section));
            addresses.extend(records(array.unwrap_or_default()).map(|[address]| address));
        }
        for bytes in [self.section(SHT_SYMTAB), self.dynamic_symbols()].into_iter().flatten() {
            let Ok(symbols) = Symtab::parse(bytes, 0, bytes.len() / sym64::SIZEOF_SYM, CTX) else { continue };
            let functions = symbols.iter().filter(|symbol| {
                matches!(symbol.st_type(), STT_FUNC | STT_GNU_IFUNC) && symbol.st_shndx != SHN_UNDEF as usize
            });
            addresses.extend(functions.map(|symbol| symbol.st_value));
        }
        // Zero stands for "none", and for an array element that a relocation fills in.
        addresses
            .into_iter()
            .filter(|&address| address != 0)
            .filter_map(|address| self.offset_of(address))
            .collect()
    }

    /// The cells that the loader fills with a symbol's address, and the symbol's name. In no order.
    pub fn imports(&self) -> Vec<(u32, &'a OsStr)> {
        let symbols = self.named_symbols();
        let tables = [self.dynamic_table(DT_RELA, DT_RELASZ), self.dynamic_table(DT_JMPREL, DT_PLTRELSZ)];
        (tables.into_iter().flatten().flat_map(records))
            .filter(|&[_, info, _]| matches!(info as u32, R_X86_64_JUMP_SLOT | R_X86_64_GLOB_DAT))
            .filter_map(|[cell, info, _]| {
                Some((self.offset_of(cell)?, symbols.get((info >> 32) as usize)?.1))
            })
            .collect()
    }

    /// The start and the name of each function that other modules can call.
    pub fn exports(&self) -> impl Iterator<Item = (u32, &'a OsStr)> {
        let defined = |symbol: &Sym| symbol.st_type() == STT_FUNC && symbol.st_shndx != SHN_UNDEF as usize;
        let symbols = self.named_symbols().into_iter().filter(move |(symbol, _)| defined(symbol));
        symbols.filter_map(|(symbol, name)| Some((self.offset_of(symbol.st_value)?, name)))
    }

    fn named_symbols(&self) -> Vec<(Sym, &'a OsStr)> {
        let (bytes, names) =
            (self.dynamic_symbols().unwrap_or_default(), self.string_table().unwrap_or_default());
        let symbols = Symtab::parse(bytes, 0, bytes.len() / sym64::SIZEOF_SYM, CTX).unwrap_or_default();
        symbols.iter().map(|symbol| (symbol, c_string(names, symbol.st_name).unwrap_or_default())).collect()
    }

    fn dynamic_symbols(&self) -> Option<&'a [u8]> {
        self.section(SHT_DYNSYM).or_else(|| {
            // No tag gives the table's size, but linkers put the names after it.
            let start = self.dynamic(DT_SYMTAB)?;
            self.bytes_at(start, self.dynamic(DT_STRTAB)?.checked_sub(start)?)
        })
    }
}
