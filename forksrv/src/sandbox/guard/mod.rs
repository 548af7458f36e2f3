//! Puts the guarded allocator in the place of a target's `malloc`. See `docs/heap-checking.md`.

mod patch;
mod survey;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::RawFd;

use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use nix::unistd::Pid;
use ptfuzz_abi::heap::{SETTINGS_SYMBOL, Settings};
use rustix::fs::{MemfdFlags, memfd_create};

use self::survey::Hook;
pub use self::survey::Unguardable;
use super::Sandbox;

pub(crate) static IMAGE: &[u8] = include_bytes!(env!("GUARD_IMAGE"));
/// How `/proc/PID/maps` begins the image's path.
pub(crate) const IMAGE_PATH: &str = "/memfd:heap-guard";
/// The image's descriptor in the target, just below those that the agent hides. Executed programs inherit it.
pub(super) const IMAGE_FD: RawFd = 890;

/// The end of each block that touches an unmapped page. At the other end only writes are noticed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuardedEnd {
    /// For overflows.
    Upper,
    /// For underflows.
    Lower,
}

impl GuardedEnd {
    /// The more fruitful comes first.
    pub const BOTH: [Self; 2] = [Self::Upper, Self::Lower];
}

#[derive(Clone, Debug)]
pub(super) struct Guard {
    hook: Hook,
    end: GuardedEnd,
    /// The user's limit on the address space, which the guard's own tables would exceed.
    largest: Option<u64>,
    watched: u64,
}

fn parsed_image() -> Elf<'static> {
    Elf::parse(IMAGE).expect("the build script made it")
}

fn exported(image: &Elf, name: &str) -> Option<u64> {
    let symbol = image.dynsyms.iter().find(|symbol| image.dynstrtab.get_at(symbol.st_name) == Some(name))?;
    (symbol.st_shndx != 0).then_some(symbol.st_value)
}

impl Sandbox {
    /// The same sandbox, with the guarded allocator in each target that it starts.
    pub fn guarded(&self, end: GuardedEnd) -> Result<Self, Unguardable> {
        let mut sandbox = self.clone();
        if let Some(guard) = &mut sandbox.guard {
            guard.end = end;
            return Ok(sandbox);
        }
        let (hook, target) = (survey::hook_for(&self.program, &self.target)?, &mut sandbox.target);
        if let Hook::Preload = hook {
            let mut libraries = OsString::from(format!("/proc/self/fd/{IMAGE_FD}"));
            libraries.extend(target.variable("LD_PRELOAD").into_iter().flat_map(|users| [":".into(), users]));
            target.env.push(("LD_PRELOAD".into(), libraries));
        }
        sandbox.guard = Some(Guard { hook, end, largest: target.memory_limit.take(), watched: 0 });
        Ok(sandbox)
    }

    /// Whether the user leaves heap checking on.
    pub(crate) fn may_check_heap(&self) -> bool {
        !self.target.no_heap_check
    }

    pub(crate) fn guarded_end(&self) -> Option<GuardedEnd> {
        self.guard.as_ref().map(|guard| guard.end)
    }

    /// Has the allocator announce when it makes and frees the block with this entry in its tables.
    pub(crate) fn watch_block(&mut self, entry: u64) {
        self.guard.iter_mut().for_each(|guard| guard.watched = entry);
    }
}

impl Guard {
    /// The image with its settings filled in.
    fn bytes(&self) -> Vec<u8> {
        let image = parsed_image();
        let address = exported(&image, SETTINGS_SYMBOL).expect("the image has settings");
        let loads = image.program_headers.iter().filter(|header| header.p_type == PT_LOAD);
        let segment = loads.rev().find(|header| header.p_vaddr <= address).expect("they are loaded");
        let Settings { guards_start, largest, watched } = Settings {
            guards_start: (self.end == GuardedEnd::Lower).into(),
            largest: self.largest.unwrap_or(u64::MAX),
            watched: self.watched,
        };
        let mut bytes = IMAGE.to_vec();
        bytes[(address - segment.p_vaddr + segment.p_offset) as usize..][..size_of::<Settings>()]
            .copy_from_slice([guards_start, largest, watched].map(u64::to_ne_bytes).as_flattened());
        bytes
    }

    /// What the target gets as [`IMAGE_FD`].
    pub(super) fn file(&self) -> io::Result<File> {
        let name = IMAGE_PATH.trim_start_matches("/memfd:");
        // Where `vm.memfd_noexec` is set the second flag is needed, and kernels before 6.3 refuse it.
        let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::EXEC);
        let mut file = File::from(file.or_else(|_| memfd_create(name, MemfdFlags::CLOEXEC))?);
        file.write_all(&self.bytes())?;
        file.set_len(patch::ROOM)?;
        Ok(file)
    }

    /// Does what no loader will, in a target that stands before its first instruction.
    pub(super) fn install(&self, pid: Pid) -> io::Result<()> {
        match &self.hook {
            Hook::Preload => Ok(()),
            Hook::Patch(functions) => patch::install(pid, &self.bytes(), functions),
        }
    }
}
