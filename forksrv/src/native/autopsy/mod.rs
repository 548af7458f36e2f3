//! Examines a crashed thread while its process is still there.

mod heap;
mod inquiry;
mod instruction;
mod place;
mod recursion;
mod report;
mod space;
mod stack;
mod wild;

use nix::unistd::Pid;

use self::heap::{Evidence, Offence};
use self::inquiry::{Damage, Sighting};
pub(super) use self::inquiry::{Lead, Trail};
pub use self::place::FaultPlace;
pub use self::report::{Access, AccessKind, Cause, Crash, HeapBlock, HeapError, StackFrame};
pub(super) use self::space::AddressSpace;
use self::stack::{End, Frame, Walk, in_dwarf_order};
use self::wild::Arrival;
use super::fault::Fault;

/// How much of a stack is reported.
const KEPT_FRAMES: usize = 32;
/// A function may use so much below its stack pointer, and probes a new frame in such steps.
const BELOW_STACK: u64 = 4096;

#[derive(Default)]
pub(super) struct Autopsy {
    pub place: Option<FaultPlace>,
    pub crash: Crash,
    /// What a second run could add.
    pub lead: Lead,
}

/// Leaves out the guarded allocator's own frames, which are no part of the program.
fn owned(frames: &[Frame]) -> Vec<StackFrame> {
    frames
        .iter()
        .filter(|frame| !frame.module.is_guard())
        .take(KEPT_FRAMES)
        .map(|it| Frame::to_owned(*it))
        .collect()
}

impl Autopsy {
    pub fn is_blank(&self) -> bool {
        self.place.is_none() && self.crash.cause.is_none()
    }

    /// For a thread that `fault` ends.
    pub fn of_crash(pid: Pid, fault: &Fault, trail: &Trail) -> Self {
        if let Some(Sighting { stack, place, .. }) = trail.panicked.clone().filter(|_| fault.signal == 0) {
            return Self { place, crash: Crash { stack, ..Crash::default() }, lead: Lead::default() };
        }
        AddressSpace::with(pid, |space| {
            let registers = &fault.registers;
            let mut start = in_dwarf_order(registers);
            let mut cause = None;
            if !space.is_code(registers.rip) && fault.address == Some(registers.rip) {
                match wild::arrival(space, registers) {
                    Arrival::Return { slot } => return Self::of_bad_return(space, slot, trail),
                    Arrival::Branch(before) => start = before,
                    Arrival::Unknown => {}
                }
                cause = Some(Cause::WildJump);
            }
            let Walk { frames, end } = space.walk(start);
            if let Some(slot) = wild::recent_bad_return(space, registers).filter(|_| end != End::Bottom) {
                return Self::of_bad_return(space, slot, trail);
            }
            let mut autopsy = Self::plain(space, fault, &frames, cause);
            let failed_check =
                place::named(&frames, |name| name == "__stack_chk_fail").iter().position(|&is| is);
            if let End::Smashed { slot } = end {
                // What has failed since, and where, is chance.
                autopsy.blame_smash(space, slot, trail);
                autopsy.place = frames.last().and_then(|owner| FaultPlace::of(&[owner.at_entry()]));
            } else if let Some(owner) = failed_check.and_then(|at| frames.get(at + 1)) {
                autopsy.crash.cause = Some(Cause::StackSmashed);
                autopsy.place = FaultPlace::of(&[owner.at_entry()]);
            } else if is_out_of_stack(fault, &frames) {
                autopsy.crash.cause = Some(Cause::StackExhausted);
                autopsy.place =
                    recursion::leader(&frames).and_then(|it| FaultPlace::of(&[it])).or(autopsy.place);
            } else {
                let is_allocator = |name: &str| ["malloc", "calloc", "realloc", "free"].contains(&name);
                autopsy.crash.is_in_allocator = place::named(&frames, is_allocator).contains(&true);
            }
            autopsy
        })
    }

    /// Takes the fault at face value. With a `cause`, the thread has left the innermost frame for nowhere.
    fn plain(space: &AddressSpace, fault: &Fault, frames: &[Frame], mut cause: Option<Cause>) -> Self {
        let registers = &fault.registers;
        // A thread that faults is in no system call.
        let is_deliberate = registers.orig_rax as i64 >= 0;
        let at = if cause.is_some() {
            frames.first().map(|it| it.aligned().address())
        } else {
            Some(registers.rip)
        };
        let decoded = at.filter(|_| !is_deliberate).and_then(|at| space.instruction_at(at));
        let executing = |address| Some(Access { kind: AccessKind::Execute, address });
        let access = match &decoded {
            _ if cause.is_some() => executing(registers.rip),
            Some((decoded, _)) if matches!(fault.signal, libc::SIGSEGV | libc::SIGBUS) => {
                let is_return = decoded.flow_control() == iced_x86::FlowControl::Return;
                let returning_to = is_return.then(|| space.word(registers.rsp)).flatten();
                // A branch out of the address space faults before it is taken.
                match returning_to.or(instruction::destination(decoded, registers, space)) {
                    Some(address) if !instruction::is_canonical(address) => {
                        cause = Some(Cause::WildJump);
                        executing(address)
                    }
                    _ => instruction::failed_access(decoded, registers, fault.address),
                }
            }
            _ => None,
        };
        let instruction = decoded.map(|(decoded, bytes)| instruction::spell(&decoded, &bytes));
        Self {
            place: FaultPlace::of(place::culprits(frames, is_deliberate)),
            crash: Crash { cause, access, instruction, stack: owned(frames), ..Crash::default() },
            lead: Lead::default(),
        }
    }

    /// The function that has returned left no trace, so only a second run can name it.
    fn of_bad_return(space: &AddressSpace, slot: u64, trail: &Trail) -> Self {
        let mut autopsy = Self::default();
        autopsy.crash.access = space.word(slot).map(|address| Access { kind: AccessKind::Execute, address });
        autopsy.blame_smash(space, slot, trail);
        autopsy.crash.stack.extend(autopsy.crash.overwritten_at.last().cloned());
        autopsy
    }

    fn blame_smash(&mut self, space: &AddressSpace, slot: u64, trail: &Trail) {
        let Sighting { stack, place, .. } = trail.written.clone().unwrap_or_default();
        (self.crash.cause, self.crash.overwritten_at, self.place) = (Some(Cause::StackSmashed), stack, place);
        self.lead.damage = space.word(slot).map(|value| Damage::ReturnAddress { slot, value });
    }

    /// For a thread under the guarded allocator. `None` if `fault` is no heap error.
    pub fn of_heap_error(pid: Pid, fault: &Fault, trail: &Trail) -> Option<Self> {
        Offence::behind(pid, fault).map(|offence| Self::of_offence(pid, &offence, fault, trail))
    }

    /// For a thread in a system call whose `access` is to no block of the program's.
    pub fn of_overrun(pid: Pid, registers: libc::user_regs_struct, access: Access, trail: &Trail) -> Self {
        let fault = Fault { signal: libc::SIGSEGV, address: Some(access.address), registers };
        Self::of_offence(pid, &Offence::of_call(pid, access.address, access.kind), &fault, trail)
    }

    fn of_offence(pid: Pid, offence: &Offence, fault: &Fault, trail: &Trail) -> Self {
        AddressSpace::with(pid, |space| {
            let frames = space.walk(in_dwarf_order(&fault.registers)).frames;
            let mut autopsy = Self::plain(space, fault, &frames, None);
            // Without a second run, the allocator's tables still have the innermost call.
            let site = |seen: &Option<Sighting>, return_address: u64| {
                let frames = Vec::from_iter(space.frame(return_address.wrapping_sub(1), 0));
                let known =
                    Sighting { stack: owned(&frames), place: FaultPlace::of(&frames), instruction: None };
                seen.clone().unwrap_or(known)
            };
            let (address, crash) = (offence.address, &mut autopsy.crash);
            if offence.evidence != Evidence::Fault {
                crash.instruction = None;
            }
            if let Evidence::Call(kind) = offence.evidence {
                crash.access = Some(Access { kind, address });
                // The innermost frame is the C library's wrapper, also in a static program.
                let callers = frames.get(1..).filter(|callers| !callers.is_empty()).unwrap_or(&frames);
                autopsy.place = FaultPlace::of(place::culprits(callers, false));
            }
            if let Some((entry, block)) = offence.block {
                let allocated = site(&trail.allocated, block.allocated_by);
                let mut freed_at = site(&trail.freed, block.freed_by).stack;
                if offence.evidence == Evidence::Canary {
                    crash.access = Some(Access { kind: AccessKind::Write, address });
                    // The `free` that notices is not to blame, and may be any of several.
                    (autopsy.place, freed_at) = (allocated.place, Vec::new());
                    if let Some(written) = trail.written.clone() {
                        (crash.stack, crash.instruction) = (written.stack, written.instruction);
                        autopsy.place = written.place;
                    }
                    autopsy.lead.damage = Some(Damage::Canary { address });
                }
                let offset = address.wrapping_sub(block.start) as i64;
                crash.block =
                    Some(HeapBlock { size: block.size, offset, allocated_at: allocated.stack, freed_at });
                autopsy.lead.block = Some(entry);
            }
            let access = crash.access.map_or(AccessKind::Execute, |access| access.kind);
            crash.cause = Some(Cause::Heap(offence.error(access)));
            autopsy
        })
    }
}

/// Whether the fault lies in the innermost frame itself.
fn is_out_of_stack(fault: &Fault, frames: &[Frame]) -> bool {
    let stack = fault.registers.rsp;
    let frame =
        stack.saturating_sub(BELOW_STACK)..frames.get(1).map_or(stack.saturating_add(8), |it| it.stack);
    fault.signal == libc::SIGSEGV && fault.address.is_some_and(|address| frame.contains(&address))
}
