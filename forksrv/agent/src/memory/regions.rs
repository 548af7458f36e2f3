//! The mappings at the snapshot point.

use core::ops::Range;

use arrayvec::ArrayVec;
use linux_raw_sys::general::{
    __NR_getrlimit, __NR_mmap, MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_NORESERVE, MAP_PRIVATE, PROT_EXEC,
    PROT_READ, PROT_WRITE, RLIMIT_STACK,
};
use ptfuzz_abi::layout::{ATTIC, BASE, CODE_CACHE, PAGE, SCRATCH};

use crate::fail;
use crate::files::each_line;
use crate::machine::user;

/// The kernel's default limit on mappings.
const MAX_REGIONS: usize = 1 << 16;
/// How far down an unlimited stack may grow.
const MAX_STACK: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    /// Private memory that starts as zeroes.
    Anonymous,
    /// A private view of a file.
    File,
    /// Memory that the server sees too. Its copy lies at this address, if it is writable.
    Shared { copy: u64 },
}

#[derive(Clone, Copy)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    pub protection: u32,
    pub backing: Backing,
}

pub struct Regions {
    /// By rising address.
    list: ArrayVec<Region, MAX_REGIONS>,
    /// Bytes at the bottom of the attic that hold copies of shared memory.
    copied: u64,
}

impl Regions {
    pub const fn new() -> Self {
        Self { list: ArrayVec::new_const(), copied: 0 }
    }

    /// The first region that ends above `address`.
    pub fn from(&self, address: u64) -> Option<Region> {
        self.list.get(self.list.partition_point(|region| region.end <= address)).copied()
    }

    /// The part of the attic that is free for parking.
    pub fn attic(&self) -> Range<u64> {
        ATTIC.start + self.copied..ATTIC.end
    }

    pub fn capture(&mut self, code_cache: u64) {
        // Only the start of a line matters, and of the name only whether it is in brackets.
        let listed = each_line(b"/proc/self/maps\0", |line| {
            if let Some((region, name)) = parse(line) {
                let own = code_cache != 0 && (SCRATCH.near(code_cache)..=code_cache).contains(&region.start)
                    || (BASE..BASE + u64::from(CODE_CACHE.end())).contains(&region.start);
                self.add(region, name, own);
            }
        });
        if listed.is_none() {
            fail(format_args!("cannot read /proc/self/maps; ptfuzz needs /proc to be mounted"))
        }
        self.copy_shared();
    }

    fn add(&mut self, mut region: Region, name: Name, own: bool) {
        if name == Name::Stack {
            // A stack that grew by itself would have pages that nothing watches.
            let mut limit = [0_u64; 2];
            let _ = syscall!(__NR_getrlimit, RLIMIT_STACK, &mut limit);
            let floor = self.list.last().map_or(0, |below| below.end + PAGE as u64);
            let bottom = (region.end - (limit[0].min(MAX_STACK) & !(PAGE as u64 - 1))).max(floor);
            if bottom < region.start && map_anonymous(bottom..region.start, region.protection) {
                region.start = bottom;
            }
        }
        if !own && name != Name::Kernel {
            let _ = self.list.try_push(region);
        }
    }

    fn copy_shared(&mut self) {
        for region in self.list.iter_mut().filter(|region| region.protection & PROT_WRITE != 0) {
            let (at, len) = (ATTIC.start + self.copied, region.end - region.start);
            if let Backing::Shared { copy } = &mut region.backing
                && map_anonymous(at..at + len, PROT_READ | PROT_WRITE)
            {
                // A file that is shorter than its mapping ends the copy early.
                let _ = user::copy(at, region.start, len as usize);
                *copy = at;
                self.copied += len;
            }
        }
    }

    pub fn restore_shared(&self) {
        for region in self.list.iter().filter(|_| self.copied != 0) {
            if let Backing::Shared { copy: copy @ 1.. } = region.backing {
                let _ = user::copy(region.start, copy, (region.end - region.start) as usize);
            }
        }
    }
}

/// Maps zeroes where nothing is mapped yet.
pub fn map_anonymous(range: Range<u64>, protection: u32) -> bool {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    syscall!(__NR_mmap, range.start, range.end - range.start, protection, flags, -1, 0).is_ok()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Name {
    Stack,
    /// `[vdso]`, `[vvar]` and their like.
    Kernel,
    Other,
}

/// The `start-end` that opens a mapping's line in `/proc`.
pub(super) fn range_in(line: &[u8]) -> Option<Range<u64>> {
    let (start, end) = str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

/// Reads `start-end perms offset device inode name`.
fn parse(line: &[u8]) -> Option<(Region, Name)> {
    let mut fields = line.split(|&byte| byte == b' ').filter(|field| !field.is_empty());
    let Range { start, end } = range_in(line)?;
    let permissions = fields.nth(1)?;
    let protection = [(b'r', PROT_READ), (b'w', PROT_WRITE), (b'x', PROT_EXEC)]
        .into_iter()
        .filter(|(letter, _)| permissions.contains(letter))
        .fold(0, |protection, (_, bit)| protection | bit);
    let backing = match fields.nth(2)? {
        _ if permissions.ends_with(b"s") => Backing::Shared { copy: 0 },
        b"0" => Backing::Anonymous,
        _ => Backing::File,
    };
    let name = match fields.next() {
        Some(b"[stack]") => Name::Stack,
        Some([b'[', b'v', ..]) => Name::Kernel,
        _ => Name::Other,
    };
    Some((Region { start, end, protection, backing }, name))
}
