//! Disassembly: from an address to the next instruction that needs a packet.

use std::ops::Range;

use hashbrown::HashSet;

use crate::code::{Code, read_fully};
use crate::instruction::{self, Instruction, Kind};

/// Bytes fetched at a time. Most walks end within the first fetch.
const WINDOW: usize = 64;
const PAGE_BITS: u32 = 12;

/// Why a walk stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// A conditional branch, with where it goes when not taken and when taken.
    Conditional([u64; 2]),
    IndirectJump,
    IndirectCall {
        returns_to: u64,
    },
    Return,
    /// A system call, software interrupt or other far transfer: it has a TIP but makes no edge.
    Far,
    /// An instruction that always faults, or a loop of direct jumps: only an interrupt gets out.
    DeadEnd,
    /// An address outside the filter ranges.
    Outside,
    NoCode,
}

pub struct Walker {
    filter: Vec<Range<u64>>,
    /// Every page that an answer so far depends on, readable or not.
    pages: HashSet<u64>,
    last_page: Option<u64>,
}

impl Walker {
    pub fn new(filter: Vec<Range<u64>>) -> Self {
        Self { filter, pages: HashSet::new(), last_page: None }
    }

    pub fn pages_read(&self) -> usize {
        self.pages.len()
    }

    pub fn has_read(&self, range: &Range<u64>) -> bool {
        let pages = range.start >> PAGE_BITS..range.end.div_ceil(1 << PAGE_BITS);
        !range.is_empty() && self.pages.iter().any(|page| pages.contains(page))
    }

    pub fn filter(&self) -> &[Range<u64>] {
        &self.filter
    }

    /// Follows the code from `start` through direct jumps and calls, and returns where and why it stopped.
    /// `on_call` gets the return address of each call on the way that the CPU would remember.
    pub fn walk(&mut self, start: u64, code: &mut dyn Code, mut on_call: impl FnMut(u64)) -> (u64, Stop) {
        let mut ip = start;
        let mut entering_call = None;
        // Brent's cycle detection: compare with a mark that moves up at every power of two.
        let (mut mark, mut lowest_since_mark, mut jumps) = (start, start, 0u64);
        let mut window = [0; WINDOW];
        loop {
            let Some(filter_end) = self.end_of_range(ip) else { return (ip, Stop::Outside) };
            let len = self.fetch(ip, code, &mut window);
            if let Some(return_address) = entering_call.take().filter(|_| len > 0) {
                on_call(return_address);
            }
            let mut rest = &window[..len];
            // Fetches again before the window's end could cut an instruction.
            while ip < filter_end && (rest.len() >= instruction::MAX_LEN || len < WINDOW) {
                let instruction = Instruction::decode(rest);
                let next = ip.wrapping_add(instruction.len.into());
                let target = next.wrapping_add_signed(instruction.displacement.into());
                let stop = match instruction.kind {
                    Kind::Plain => {
                        (ip, rest) = (next, &rest[instruction.len.into()..]);
                        continue;
                    }
                    Kind::Cut => Stop::NoCode,
                    Kind::Invalid => Stop::DeadEnd,
                    Kind::Conditional => Stop::Conditional([next, target]),
                    Kind::Jump | Kind::Call => {
                        ip = target;
                        // A call to the next instruction only fetches its address, and the CPU knows that.
                        entering_call = (instruction.kind == Kind::Call && ip != next).then_some(next);
                        if ip == mark {
                            // The loop's lowest target stands for it, so that all ways into it agree.
                            return (lowest_since_mark, Stop::DeadEnd);
                        }
                        lowest_since_mark = lowest_since_mark.min(ip);
                        jumps += 1;
                        if jumps.is_power_of_two() {
                            (mark, lowest_since_mark) = (ip, ip);
                        }
                        break;
                    }
                    Kind::IndirectJump => Stop::IndirectJump,
                    Kind::IndirectCall => Stop::IndirectCall { returns_to: next },
                    Kind::Return => Stop::Return,
                    Kind::Far => Stop::Far,
                };
                return (ip, stop);
            }
        }
    }

    /// The end of the filter range that holds `address`.
    fn end_of_range(&self, address: u64) -> Option<u64> {
        if self.filter.is_empty() {
            return (address < u64::MAX).then_some(u64::MAX);
        }
        self.filter.iter().find(|range| range.contains(&address)).map(|range| range.end)
    }

    fn fetch(&mut self, address: u64, code: &mut dyn Code, window: &mut [u8; WINDOW]) -> usize {
        for page in [address >> PAGE_BITS, address.wrapping_add(WINDOW as u64 - 1) >> PAGE_BITS] {
            if self.last_page.replace(page) != Some(page) {
                self.pages.insert(page);
            }
        }
        read_fully(code, address, window)
    }
}
