//! The system calls that change the address space.

use core::ops::Range;

use linux_raw_sys::general::*;
use ptfuzz_abi::layout::PAGE;
use ptfuzz_abi::mailbox::Event;

use super::regions::{Backing, map_anonymous};
use super::tracker::{protect, tracker};
use super::{heap, wiped};
use crate::calls::Call;
use crate::machine::kernel::Reply;
use crate::machine::user;
use crate::passthrough::Use;
use crate::{Agent, fuzzer};

/// The end of the heap. After the snapshot the agent keeps it, since the kernel's could not be moved back over
/// a parked mapping.
#[derive(Clone, Copy)]
pub struct Break {
    lowest: u64,
    at_snapshot: u64,
    current: u64,
}

impl Break {
    pub fn at(address: u64) -> Self {
        Self { lowest: address, at_snapshot: address, current: address }
    }
}

/// The whole pages of a call's range; empty if the kernel will refuse it.
fn pages(start: u64, len: u64) -> Range<u64> {
    let end = start.checked_add(len).and_then(|end| end.checked_next_multiple_of(PAGE as u64));
    start..end.filter(|&end| start.is_multiple_of(PAGE as u64) && end < 1 << 47).unwrap_or(start)
}

/// Gets the snapshot's mappings out of a range that is about to be unmapped or replaced.
fn vacate(range: Range<u64>) {
    tracker().before_changing(&range);
    tracker().each_piece(range, |tracker, piece| {
        tracker.park(piece.start..piece.end);
    });
}

/// Puts memory of the run's own in place of the snapshot's anonymous memory in `range`, with the same
/// contents or with zeroes.
fn replace(range: Range<u64>, keep_contents: bool) {
    tracker().each_piece(range, |tracker, piece| {
        let range = piece.start..piece.end;
        if piece.backing != Backing::Anonymous || piece.protection & PROT_READ == 0 && keep_contents {
            return tracker.stop();
        }
        let Some(parked) = tracker.park(range.clone()) else { return };
        map_anonymous(range.clone(), PROT_READ | PROT_WRITE);
        if keep_contents {
            let _ = user::copy(piece.start, parked, (piece.end - piece.start) as usize);
        }
        if piece.protection != PROT_READ | PROT_WRITE {
            protect(range.clone(), piece.protection);
        }
        tracker.add(range);
    });
}

fn munmap(call: &Call) -> Reply {
    vacate(pages(call.args[0], call.args[1]));
    call.forward()
}

/// Maps or unmaps the heap between two page borders, and tells whether that worked.
fn move_break(old: u64, new: u64) -> bool {
    if new < old {
        return munmap(&Call { number: __NR_munmap, args: [new, old - new, 0, 0, 0, 0] }).is_ok();
    }
    heap::map(old..new).then(|| tracker().add(old..new)).is_some()
}

pub fn mremap(call: &Call) -> Reply {
    let [from, old_len, new_len, flags, to, _] = call.args;
    tracker().before_changing(&pages(from, old_len.max(new_len)));
    replace(pages(from, old_len), true);
    if flags as u32 & MREMAP_FIXED != 0 {
        vacate(pages(to, new_len));
    }
    call.forward().inspect(|&address| tracker().add(pages(address, new_len)))
}

pub fn madvise(call: &Call) -> Reply {
    let [start, len, advice, ..] = call.args;
    *wiped::IS_IN_USE.get() |= advice as u32 == MADV_WIPEONFORK;
    match advice as u32 {
        MADV_DONTNEED => replace(pages(start, len), false),
        // Hints, which the kernel too may ignore. The last two would take memory from the workers.
        MADV_NORMAL | MADV_RANDOM | MADV_SEQUENTIAL | MADV_WILLNEED | MADV_FREE | MADV_HUGEPAGE
        | MADV_NOHUGEPAGE | MADV_DONTDUMP | MADV_DODUMP | MADV_COLD | MADV_PAGEOUT | MADV_MERGEABLE
        | MADV_UNMERGEABLE | MADV_DONTFORK | MADV_DOFORK => return Ok(0),
        _ if tracker().piece(pages(start, len)).is_some() => tracker().stop(),
        _ => {}
    }
    call.forward()
}

impl Agent {
    pub fn brk(&mut self, call: &Call) -> Reply {
        let (brk, wanted) = (&mut self.process.brk, call.args[0]);
        if self.snapshot.is_none() {
            return call.forward().inspect(|&current| (brk.current, brk.at_snapshot) = (current, current));
        }
        if (brk.lowest..1 << 47).contains(&wanted) {
            let [floor, old, new] =
                [brk.at_snapshot, brk.current, wanted].map(|end| end.next_multiple_of(PAGE as u64));
            // Pages that are kept would count against a limit.
            let may_keep = self.settings.memory_limit == 0;
            if new == old || may_keep && tracker().resize_heap(floor, old, new) || move_break(old, new) {
                brk.current = wanted;
            }
        }
        Ok(brk.current)
    }

    pub fn mmap(&mut self, call: &Call) -> Reply {
        let [hint, len, protection, flags, fd, offset] = call.args;
        let (protection, flags) = (protection as u32, flags as u32);
        let from_file = flags & MAP_ANONYMOUS == 0;
        if from_file {
            let written = flags & MAP_SHARED != 0 && protection & PROT_WRITE != 0;
            let usage = if written { Use::ChangedFd } else { Use::Fd };
            self.pass_only(call, &[Use::Plain, Use::Plain, Use::Plain, Use::Plain, usage])?;
        }
        if hint != 0 {
            tracker().before_changing(&pages(hint & !(PAGE as u64 - 1), len));
        }
        if flags & MAP_FIXED != 0 && flags & MAP_FIXED_NOREPLACE == 0 {
            vacate(pages(hint, len));
        }
        if flags & MAP_GROWSDOWN != 0 {
            tracker().stop();
        }
        let address = call.forward()?;
        tracker().add(pages(address, len));
        if protection & PROT_EXEC != 0 {
            let mut status = user::zeroed::<stat>();
            if from_file && protection & PROT_WRITE == 0 && !self.role.is_before_snapshot() {
                let _ = syscall!(__NR_fstat, fd, &mut status);
            }
            self.announce_code(pages(address, len), status.st_ino ^ status.st_dev.rotate_right(24), offset);
        }
        Ok(address)
    }

    pub fn unmap(&mut self, call: &Call) -> Reply {
        let [start, len, ..] = call.args;
        // Translations outlast their code, and a call into an unloaded library must still fault. The least
        // that a loader maps is a page each of code and data.
        if self.translating && len > PAGE as u64 && user::read(start) == Ok(*b"\x7fELF") {
            fuzzer::ask(Event::Unloading { start, len });
        }
        munmap(call)
    }

    pub fn mprotect(&mut self, call: &Call) -> Reply {
        let (range, protection) = (pages(call.args[0], call.args[1]), call.args[2] as u32);
        let usual = protection & !(PROT_READ | PROT_WRITE | PROT_EXEC) == 0;
        tracker().before_changing(&range);
        let result = call.forward();
        if usual && result.is_ok() {
            tracker().reprotect(range.clone(), protection);
        } else if tracker().piece(range.clone()).is_some() {
            // It may have been applied in part, or to more than the range.
            tracker().stop();
            let _ = call.forward();
        }
        if result.is_ok() && protection & PROT_EXEC != 0 {
            self.announce_code(range, 0, 0);
        }
        result
    }

    fn announce_code(&mut self, range: Range<u64>, file: u64, offset: u64) {
        let event = Event::CodeMapped { start: range.start, len: range.end - range.start, file, offset };
        if self.announced.contains(&event) {
            return;
        }
        if fuzzer::ask(event)[0] != 0 {
            self.announced.clear();
        } else if file != 0 && !self.role.is_before_snapshot() {
            // Generated code becomes known to the fuzzer only when it runs, so it replaces nothing visibly.
            let _ = self.announced.try_push(event);
        }
    }
}
