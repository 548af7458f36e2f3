//! Walks the stack of a stopped thread by `.eh_frame`, or where that is missing by frame pointers and guesses.

use gimli::{CfaRule, RegisterRule, UnwindTableRow, X86_64};
use libc::user_regs_struct;

use super::StackFrame;
use super::space::{AddressSpace, Module};

/// Deeper stacks are not walked, and a return address is looked for in so many words.
const MAX_FRAMES: usize = 256;
const MAX_SCANNED: u64 = 1024;

const RBP: usize = X86_64::RBP.0 as usize;
pub const RSP: usize = X86_64::RSP.0 as usize;
pub const RIP: usize = X86_64::RA.0 as usize;

/// In DWARF's order.
pub type Registers = [u64; RIP + 1];

pub fn in_dwarf_order(from: &user_regs_struct) -> Registers {
    let user_regs_struct { rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, rip, .. } = *from;
    let user_regs_struct { r8, r9, r10, r11, r12, r13, r14, r15, .. } = *from;
    [rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip]
}

/// An instruction in a file: any byte of the one that was running, or of a call.
#[derive(Clone, Copy)]
pub struct Frame<'s, 'a> {
    pub module: &'s Module<'a>,
    pub offset: u32,
    /// The stack pointer there.
    pub stack: u64,
}

impl Frame<'_, '_> {
    /// The same frame at the first byte of its instruction, if its function is known.
    pub fn aligned(self) -> Self {
        let mut instructions = self.module.instructions_around(self.offset);
        let found = instructions.find(|instruction| instruction.next_ip() > self.offset.into());
        Self { offset: found.map_or(self.offset, |instruction| instruction.ip() as u32), ..self }
    }

    /// The same at the first byte of its function.
    pub fn at_entry(self) -> Self {
        Self { offset: self.module.function_at(self.offset).unwrap_or(self.offset), ..self }
    }

    pub fn address(self) -> u64 {
        self.module.addresses.start + u64::from(self.offset)
    }

    pub fn to_owned(self) -> StackFrame {
        StackFrame { module: self.module.path.into(), offset: self.aligned().offset }
    }
}

/// Why a walk has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// The tables led all the way to the thread's first function.
    Bottom,
    /// The last frame's return address, which lies here, has been overwritten.
    Smashed {
        slot: u64,
    },
    Unknown,
}

pub struct Walk<'s, 'a> {
    /// Innermost first.
    pub frames: Vec<Frame<'s, 'a>>,
    pub end: End,
}

impl<'a> AddressSpace<'a> {
    pub fn frame(&self, address: u64, stack: u64) -> Option<Frame<'_, 'a>> {
        self.locate(address).map(|(module, offset)| Frame { module, offset, stack })
    }

    pub fn walk(&self, mut registers: Registers) -> Walk<'_, 'a> {
        let (mut frames, mut is_exact) = (Vec::new(), true);
        for depth in 0..MAX_FRAMES {
            // Generated code and the vDSO are in no file, and are passed over.
            let frame = self.frame(registers[RIP], registers[RSP]);
            frames.extend(frame);
            let rules = frame.and_then(|frame| frame.module.table()?.rules_at(frame.offset));
            let by_rules = match rules.as_ref().map(|rules| (rules, rules.register(X86_64::RA))) {
                Some((_, None | Some(RegisterRule::Undefined))) => {
                    return Walk { frames, end: if is_exact { End::Bottom } else { End::Unknown } };
                }
                Some((rules, _)) => self.caller_by_rules(rules, &registers),
                None => None,
            };
            is_exact &= by_rules.is_some();
            let Some(caller) = by_rules.or_else(|| self.guess_caller(&registers, depth == 0)) else { break };
            if is_exact && self.is_overwritten(caller[RIP], caller[RSP]) {
                return Walk { frames, end: End::Smashed { slot: caller[RSP].wrapping_sub(8) } };
            }
            if caller[RSP] <= registers[RSP] || !self.is_code(caller[RIP]) {
                break;
            }
            registers = caller;
            registers[RIP] -= 1;
        }
        Walk { frames, end: End::Unknown }
    }

    /// False only if the walk proves that no running function was entered with this stack pointer.
    pub fn may_be_called_from(&self, registers: &user_regs_struct, entry_stack: u64) -> bool {
        let Walk { frames, end } = self.walk(in_dwarf_order(registers));
        end != End::Bottom || frames.iter().any(|frame| frame.stack == entry_stack.wrapping_add(8))
    }

    /// A coroutine's hand-made stack may end in zero, or in any address of code.
    fn is_overwritten(&self, return_address: u64, stack: u64) -> bool {
        if self.first_stack.contains(&stack) {
            !self.may_return_to(return_address)
        } else {
            return_address != 0 && !self.is_code(return_address)
        }
    }

    /// `None` for rules that are expressions, which signal frames and realigned stacks have.
    fn caller_by_rules(&self, rules: &UnwindTableRow<usize>, own: &Registers) -> Option<Registers> {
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

    /// Tries a leaf's top of stack, the frame pointer, and then any word that looks like a return address.
    fn guess_caller(&self, own: &Registers, may_be_leaf: bool) -> Option<Registers> {
        let returning_through = |slot: u64| {
            let mut caller = *own;
            caller[RIP] =
                self.word(slot).filter(|&address| slot >= own[RSP] && self.follows_call(address))?;
            caller[RSP] = slot + 8;
            Some(caller)
        };
        let by_frame_pointer = || {
            let mut caller = returning_through(own[RBP].wrapping_add(8))?;
            caller[RBP] = self.word(own[RBP])?;
            Some(caller)
        };
        let scanning = || (0..MAX_SCANNED).find_map(|at| returning_through(own[RSP].wrapping_add(8 * at)));
        may_be_leaf.then(|| returning_through(own[RSP])).flatten().or_else(by_frame_pointer).or_else(scanning)
    }
}
