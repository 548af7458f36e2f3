//! `--snapshot-at` and `--exit-at`: finding places in the target's code, and putting a breakpoint on each.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::str::FromStr;

use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use nix::unistd::Pid;
use ptfuzz_abi::layout::PAGE;

use crate::Error;
use crate::coverage::maps::{executable_mappings, is_named};
use crate::printable::printable_path;

const BREAKPOINT: u8 = 0xcc;

/// An instruction of the target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// The start of a function. The executable's own counts before a library's.
    Symbol(String),
    /// As `showmap --edges` prints it.
    Offset {
        /// A file name, whole or up to a dot.
        module: String,
        /// From the module's lowest mapped page.
        offset: u64,
    },
}

impl FromStr for Place {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let Some((module, offset)) = text.rsplit_once('+') else {
            let is_address = text.is_empty() || text.starts_with(|first: char| first.is_ascii_digit());
            return if is_address {
                Err("expected a symbol or MODULE+0xOFFSET")
            } else {
                Ok(Self::Symbol(text.into()))
            };
        };
        let digits = offset.trim_start().to_ascii_lowercase();
        let offset = digits.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
        Ok(Self::Offset {
            module: module.trim_end().into(),
            offset: offset.ok_or("write the offset in hexadecimal, with 0x")?,
        })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Symbol(name) => formatter.write_str(&printable_path(name)),
            Self::Offset { module, offset } => write!(formatter, "{}+{offset:#x}", printable_path(module)),
        }
    }
}

impl Place {
    /// Its address, if `pid` has mapped it as code.
    fn find(&self, pid: Pid) -> Option<u64> {
        executable_mappings(pid).into_iter().find_map(|mapping| {
            let (path, base) = mapping.file?;
            let offset = match self {
                Self::Offset { module, offset } => is_named(&path, module).then_some(*offset),
                Self::Symbol(name) => function_offset(
                    &Path::new(&format!("/proc/{pid}/root")).join(path.strip_prefix("/").ok()?),
                    name,
                ),
            };
            base.checked_add(offset?).filter(|address| mapping.range.contains(address))
        })
    }
}

fn function_offset(path: &Path, name: &str) -> Option<u64> {
    let bytes = std::fs::read(Some(path).filter(|path| path.is_file())?).ok()?;
    let elf = Elf::parse(&bytes).ok()?;
    let lowest = elf
        .program_headers
        .iter()
        .filter(|header| header.p_type == PT_LOAD)
        .map(|header| header.p_vaddr)
        .min()?;
    [(&elf.syms, &elf.strtab), (&elf.dynsyms, &elf.dynstrtab)].into_iter().find_map(|(symbols, names)| {
        let mut defined = symbols.iter().filter(|symbol| symbol.is_function() && symbol.st_shndx != 0);
        let symbol = defined.find(|symbol| names.get_at(symbol.st_name) == Some(name))?;
        symbol.st_value.checked_sub(lowest & !(PAGE as u64 - 1))
    })
}

/// Writes one byte of code, and returns the one that was there.
fn exchange(pid: Pid, address: u64, byte: u8) -> Result<u8, Error> {
    let mut before = [0];
    File::options()
        .read(true)
        .write(true)
        .open(format!("/proc/{pid}/mem"))
        .and_then(|memory| {
            memory.read_exact_at(&mut before, address).and_then(|()| memory.write_all_at(&[byte], address))
        })
        .map_err(Error::setup("set a breakpoint"))?;
    Ok(before[0])
}

/// The breakpoints of one started target.
pub struct Breakpoints {
    snapshot_at: Option<Place>,
    exit_at: Option<Place>,
    /// Where the one for the snapshot is, and the byte that it hides.
    planted: Option<(u64, u8)>,
}

impl Breakpoints {
    pub fn new(snapshot_at: Option<Place>, exit_at: Option<Place>) -> Self {
        Self { snapshot_at, exit_at, planted: None }
    }

    /// Call when the starting target has become another program.
    pub fn on_exec(&mut self, pid: Pid) -> Result<(), Error> {
        self.planted = None;
        self.on_code_mapped(pid)
    }

    /// Call when the starting target has mapped code.
    pub fn on_code_mapped(&mut self, pid: Pid) -> Result<(), Error> {
        if let Some(address) =
            self.snapshot_at.as_ref().filter(|_| self.planted.is_none()).and_then(|place| place.find(pid))
        {
            self.planted = Some((address, exchange(pid, address, BREAKPOINT)?));
        }
        Ok(())
    }

    /// Answers [`Event::SnapshotPoint`](ptfuzz_abi::mailbox::Event).
    pub fn on_snapshot_point(&mut self, pid: Pid, trap: u64) -> Result<[u64; 2], Error> {
        match self.planted {
            Some((address, hidden)) if address == trap => drop(exchange(pid, address, hidden)?),
            _ if self.snapshot_at.is_some() || trap != 0 => return Ok([0, 0]),
            _ => {}
        }
        let Some(place) = &self.exit_at else { return Ok([1, 0]) };
        let address = place
            .find(pid)
            .ok_or_else(|| Error::NoSuchPlace { option: "--exit-at", place: place.clone() })?;
        exchange(pid, address, BREAKPOINT)?;
        Ok([1, address])
    }

    /// Why a target that has `ended` had no snapshot point, if it is down to `--snapshot-at`.
    pub fn explain(&self, ending: &str) -> Option<Error> {
        let place = self.snapshot_at.clone()?;
        Some(match self.planted {
            Some(_) => Error::PlaceNotReached { place, ending: ending.into() },
            None => Error::NoSuchPlace { option: "--snapshot-at", place },
        })
    }
}
