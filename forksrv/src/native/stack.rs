//! Walks the stack of a stopped thread by `.eh_frame`, or where that is missing by frame pointers.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use collafl_tables::FrameTable;
use gimli::{CfaRule, RegisterRule, X86_64};
use libc::user_regs_struct;
use nix::unistd::Pid;
use ptfuzz_abi::memory::Memory;

use crate::ProcessMemory;

/// Larger files are not read, and deeper stacks not walked.
const MAX_FILE_LEN: u64 = 1 << 30;
const MAX_FRAMES: usize = 256;

const RBP: usize = X86_64::RBP.0 as usize;
const RSP: usize = X86_64::RSP.0 as usize;
const RIP: usize = X86_64::RA.0 as usize;

/// In DWARF's order.
type Registers = [u64; RIP + 1];

/// Neighbouring mappings of one file. The program may have mapped it as data elsewhere, too.
pub(super) struct Module<'a> {
    pub path: &'a Path,
    addresses: Range<u64>,
    pid: Pid,
    file: &'a OnceCell<Vec<u8>>,
    table: OnceCell<Option<FrameTable<'a>>>,
}

impl<'a> Module<'a> {
    /// A copy, because the target could cut a mapped file short. Empty if it cannot be read.
    pub fn file(&self) -> &'a [u8] {
        let read = || {
            let path = Path::new(&format!("/proc/{}/root", self.pid)).join(self.path.strip_prefix("/").ok()?);
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
            let len = file.metadata().ok().filter(|it| it.is_file() && it.len() <= MAX_FILE_LEN)?.len();
            let mut bytes = Vec::with_capacity(len as usize);
            file.take(len).read_to_end(&mut bytes).ok().map(|_| bytes)
        };
        self.file.get_or_init(|| read().unwrap_or_default())
    }

    pub fn table(&self) -> Option<&FrameTable<'a>> {
        self.table.get_or_init(|| FrameTable::parse(self.file()).ok()).as_ref()
    }
}

/// An instruction in a file: the one that was running, or the last byte of a call.
#[derive(Clone, Copy)]
pub(super) struct Frame<'s, 'a> {
    pub module: &'s Module<'a>,
    pub offset: u32,
    stack: u64,
}

/// The files that a stopped process has mapped.
pub(super) struct AddressSpace<'a> {
    pid: Pid,
    modules: Vec<Module<'a>>,
}

/// The addresses and the path in a line of `/proc/PID/maps` that names a file.
fn parse_mapping(line: &[u8]) -> Option<(Range<u64>, &Path)> {
    let (numbers, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
    let mut fields = str::from_utf8(numbers).ok()?.split([' ', '-']);
    let mut hex = || u64::from_str_radix(fields.next()?, 16).ok();
    Some((hex()?..hex()?, Path::new(OsStr::from_bytes(path))))
}

impl AddressSpace<'_> {
    /// Files are read when `look` first needs them.
    pub fn with<T>(pid: Pid, look: impl FnOnce(&AddressSpace) -> T) -> T {
        let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        let mappings: Vec<_> = maps.split(|&byte| byte == b'\n').filter_map(parse_mapping).collect();
        let files = vec![OnceCell::new(); mappings.len()];
        let modules = mappings.chunk_by(|a, b| a.1 == b.1).zip(&files).map(|(run, file)| Module {
            path: run[0].1,
            addresses: run[0].0.start..run[run.len() - 1].0.end,
            pid,
            file,
            table: OnceCell::new(),
        });
        look(&AddressSpace { pid, modules: modules.collect() })
    }
}

impl<'a> AddressSpace<'a> {
    /// The frames, innermost first, and whether they are known to be all.
    pub fn walk(&self, from: &user_regs_struct) -> (Vec<Frame<'_, 'a>>, bool) {
        let &user_regs_struct {
            rax,
            rdx,
            rcx,
            rbx,
            rsi,
            rdi,
            rbp,
            rsp,
            r8,
            r9,
            r10,
            r11,
            r12,
            r13,
            r14,
            r15,
            rip,
            ..
        } = from;
        let mut registers =
            [rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip];
        if self.frame(&registers).is_none() {
            // After a call through a bad pointer, the caller is on top of the stack.
            registers[RIP] = self.word(rsp).unwrap_or(0).wrapping_sub(1);
            registers[RSP] = rsp.wrapping_add(8);
        }
        let (mut frames, mut is_exact) = (Vec::new(), true);
        while let Some(frame) = self.frame(&registers).filter(|_| frames.len() < MAX_FRAMES) {
            frames.push(frame);
            let rules = frame.module.table().and_then(|table| table.rules_at(frame.offset));
            is_exact &= rules.is_some();
            let caller = match &rules {
                Some(rules) if matches!(rules.register(X86_64::RA), None | Some(RegisterRule::Undefined)) => {
                    return (frames, is_exact);
                }
                Some(rules) => self.caller_by_rules(rules, &registers),
                None => self.caller_by_frame_pointer(&registers),
            };
            let Some(caller) = caller.filter(|caller| caller[RSP] > registers[RSP]) else { break };
            registers = caller;
            registers[RIP] = registers[RIP].wrapping_sub(1);
        }
        (frames, false)
    }

    /// False only if the walk proves that no running function was entered with this stack pointer.
    pub fn may_be_called_from(&self, registers: &user_regs_struct, entry_stack: u64) -> bool {
        let (frames, are_all) = self.walk(registers);
        !are_all || frames.iter().any(|frame| frame.stack == entry_stack.wrapping_add(8))
    }

    fn frame(&self, registers: &Registers) -> Option<Frame<'_, 'a>> {
        let module = self.modules.iter().find(|module| module.addresses.contains(&registers[RIP]))?;
        let offset = (registers[RIP] - module.addresses.start).try_into().ok()?;
        Some(Frame { module, offset, stack: registers[RSP] })
    }

    fn word(&self, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        ProcessMemory(self.pid).read(address, &mut bytes).ok().map(|()| u64::from_ne_bytes(bytes))
    }

    /// Rules that are expressions, which signal frames and realigned stacks have, end the walk.
    fn caller_by_rules(&self, rules: &gimli::UnwindTableRow<usize>, own: &Registers) -> Option<Registers> {
        let &CfaRule::RegisterAndOffset { register, offset } = rules.cfa() else { return None };
        let mut caller = *own;
        let frame_address = own.get(usize::from(register.0))?.wrapping_add_signed(offset);
        for (register, rule) in rules.registers() {
            let Some(value) = caller.get_mut(usize::from(register.0)) else { continue };
            match *rule {
                RegisterRule::Offset(offset) => {
                    *value = self.word(frame_address.wrapping_add_signed(offset))?
                }
                RegisterRule::Register(other) => *value = *own.get(usize::from(other.0))?,
                RegisterRule::Undefined | RegisterRule::SameValue => {}
                _ => return None,
            }
        }
        caller[RSP] = frame_address;
        Some(caller)
    }

    fn caller_by_frame_pointer(&self, own: &Registers) -> Option<Registers> {
        let (mut caller, frame) = (*own, own[RBP]);
        (caller[RBP], caller[RIP]) = (self.word(frame)?, self.word(frame.wrapping_add(8))?);
        caller[RSP] = frame.wrapping_add(16);
        Some(caller)
    }
}
