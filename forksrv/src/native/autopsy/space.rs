//! What a stopped process has mapped.

use std::cell::OnceCell;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use collafl_tables::FrameTable;
use goblin::elf::Elf;
use iced_x86::{Decoder, DecoderOptions, Instruction};
use nix::unistd::Pid;
use ptfuzz_abi::layout::PAGE;
use ptfuzz_abi::memory::Memory;

use crate::ProcessMemory;
use crate::procfs::Region;
use crate::sandbox::guard;

/// Larger files are not read.
const MAX_FILE_LEN: u64 = 1 << 30;
const MAX_INSTRUCTION_LEN: usize = 15;

/// Neighbouring mappings of one file. The program may have mapped it as data elsewhere, too.
pub struct Module<'a> {
    pub path: &'a Path,
    pub addresses: Range<u64>,
    pid: Pid,
    file: &'a OnceCell<Vec<u8>>,
    table: OnceCell<Option<FrameTable<'a>>>,
    elf: OnceCell<Option<Elf<'a>>>,
}

impl<'a> Module<'a> {
    /// Whether it is the guarded allocator.
    pub fn is_guard(&self) -> bool {
        self.path.as_os_str().as_bytes().starts_with(guard::IMAGE_PATH.as_bytes())
    }

    /// A copy, because the target could cut a mapped file short. Empty if it cannot be read.
    fn file(&self) -> &'a [u8] {
        let read = || {
            let path = Path::new(&format!("/proc/{}/root", self.pid)).join(self.path.strip_prefix("/").ok()?);
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
            let len = file.metadata().ok().filter(|it| it.is_file() && it.len() <= MAX_FILE_LEN)?.len();
            let mut bytes = Vec::with_capacity(len as usize);
            file.take(len).read_to_end(&mut bytes).ok().map(|_| bytes)
        };
        if self.is_guard() { guard::IMAGE } else { self.file.get_or_init(|| read().unwrap_or_default()) }
    }

    pub fn table(&self) -> Option<&FrameTable<'a>> {
        self.table.get_or_init(|| FrameTable::parse(self.file()).ok()).as_ref()
    }

    pub fn elf(&self) -> Option<&Elf<'a>> {
        self.elf.get_or_init(|| Elf::parse(self.file()).ok()).as_ref()
    }

    /// The start of the function around `offset`.
    pub fn function_at(&self, offset: u32) -> Option<u32> {
        Some(self.table()?.function_at(offset)?.0)
    }

    /// The instructions of that function, with offsets for addresses.
    pub fn instructions_around(&self, offset: u32) -> impl Iterator<Item = Instruction> + use<'a> {
        let (start, code) = self.table().and_then(|table| table.function_at(offset)).unwrap_or_default();
        Decoder::with_ip(64, code, start.into(), DecoderOptions::NONE).into_iter()
    }
}

pub struct AddressSpace<'a> {
    pid: Pid,
    modules: Vec<Module<'a>>,
    code: Vec<Range<u64>>,
    /// The stack that the process started with.
    pub first_stack: Range<u64>,
}

impl AddressSpace<'_> {
    /// Files are read when `look` first needs them.
    pub fn with<T>(pid: Pid, look: impl FnOnce(&AddressSpace) -> T) -> T {
        let mut regions = Region::all_of(pid);
        let stack = regions.iter().find(|region| region.name == Path::new("[stack]"));
        let first_stack = stack.map_or_default(|stack| stack.range.clone());
        // A stack of the old, executable kind holds no code that a program means to return to.
        let code = regions.iter().filter(|region| region.is_executable && region.range != first_stack);
        let code = code.map(|region| region.range.clone()).collect();
        regions.retain(Region::is_file);
        let files = vec![OnceCell::new(); regions.len()];
        let modules = regions.chunk_by(|a, b| a.name == b.name).zip(&files).map(|(run, file)| Module {
            path: &run[0].name,
            addresses: run[0].range.start..run[run.len() - 1].range.end,
            pid,
            file,
            table: OnceCell::new(),
            elf: OnceCell::new(),
        });
        look(&AddressSpace { pid, modules: modules.collect(), code, first_stack })
    }
}

impl<'a> AddressSpace<'a> {
    pub fn is_code(&self, address: u64) -> bool {
        self.code.iter().any(|code| code.contains(&address))
    }

    /// The module that has code at `address`, and the offset there.
    pub fn locate(&self, address: u64) -> Option<(&Module<'a>, u32)> {
        let module = self.modules.iter().find(|module| module.addresses.contains(&address))?;
        self.is_code(address).then_some((module, (address - module.addresses.start).try_into().ok()?))
    }

    pub fn read<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        ProcessMemory(self.pid).read(address, &mut bytes).ok().map(|()| bytes)
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.read(address).map(u64::from_ne_bytes)
    }

    /// The instruction that starts at `address`, and its bytes.
    pub fn instruction_at(&self, address: u64) -> Option<(Instruction, Vec<u8>)> {
        let in_page = MAX_INSTRUCTION_LEN.min(PAGE - address as usize % PAGE);
        let mut bytes = [MAX_INSTRUCTION_LEN, in_page].into_iter().find_map(|len| {
            let mut bytes = vec![0; len];
            ProcessMemory(self.pid).read(address, &mut bytes).ok().map(|()| bytes)
        })?;
        let instruction = Decoder::with_ip(64, &bytes, address, DecoderOptions::NONE).decode();
        bytes.truncate(instruction.len());
        (!instruction.is_invalid()).then_some((instruction, bytes))
    }

    /// The calls that may end at `address`. Code cannot be read backwards for certain, so there can be several.
    pub fn calls_before(&self, address: u64) -> impl Iterator<Item = Instruction> + use<> {
        let bytes = self.is_code(address).then(|| self.read::<8>(address.wrapping_sub(8))).flatten();
        (2..=8).filter_map(move |len| {
            let start = address.wrapping_sub(len as u64);
            let call = Decoder::with_ip(64, &bytes?[8 - len..], start, DecoderOptions::NONE).decode();
            (call.len() == len && (call.is_call_near() || call.is_call_near_indirect())).then_some(call)
        })
    }

    pub fn follows_call(&self, address: u64) -> bool {
        self.calls_before(address).next().is_some()
    }

    /// Whether a sound stack could have `address` as a return address.
    pub fn may_return_to(&self, address: u64) -> bool {
        /// `mov rax, 15; syscall`, to which a signal handler returns.
        const SIGRETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];
        // `makecontext` and its like return to the start of a function, and generated code may do anything.
        self.locate(address).map_or(self.is_code(address), |(module, offset)| {
            self.follows_call(address)
                || module.function_at(offset) == Some(offset)
                || self.read(address) == Some(SIGRETURN)
        })
    }
}
