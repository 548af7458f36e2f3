//! Reading the log of compared operands, which the target can write over at will.

use std::io;
use std::rc::Rc;

use collafl_tables::Location;
use memmap2::MmapMut;
use ptfuzz_abi::comparisons::{
    ALLOWANCES, COPIES, COPY_LEN, INTEGERS_LEN, MAX_OPERAND_LEN, MEMORY_LEN, RECORDS, RECORDS_LEN, USED,
};
use ptfuzz_abi::layout::COUNTERS;
use soft_tracer::{Relation, SiteKind, Translator};

use super::Attachment;
use super::code::TargetCode;
use crate::{Comparison, Excerpt, Operands};

/// How many records a site may make in one run. Loops over keywords and their letters need the most.
fn allowance(kind: SiteKind) -> u32 {
    match kind {
        SiteKind::Memory => 256,
        SiteKind::Integers { relation: Relation::Equal, constant: false, .. } => 128,
        SiteKind::Integers { relation: Relation::Equal, .. } | SiteKind::Range { is_switch: true, .. } => 32,
        SiteKind::Integers { .. } | SiteKind::Range { .. } => 16,
    }
}

struct Site {
    location: Option<Location>,
    kind: SiteKind,
    /// Its records in the run being read.
    seen: u32,
}

pub struct ComparisonLog {
    memory: MmapMut,
    sites: Vec<Site>,
}

impl ComparisonLog {
    pub fn new(target: &Attachment) -> io::Result<Self> {
        let mut log = Self { memory: target.shared.map(COUNTERS, target.image)?, sites: Vec::new() };
        log.clear();
        Ok(log)
    }

    /// Identifies new sites, while their code is still the one that is mapped, and lets them log.
    pub fn add_sites(&mut self, translator: &Translator, code: &TargetCode) {
        let known = self.sites.len();
        let new = translator.sites()[known..].iter();
        self.sites.extend(new.map(|site| Site {
            location: code.locate(site.address),
            kind: site.kind,
            seen: 0,
        }));
        self.grant_allowances(known);
    }

    /// Appends the last run's comparisons to `into`, and gets ready for the next run.
    pub fn harvest(&mut self, into: &mut Vec<Comparison>) {
        let used = (dword(&self.memory, USED) as usize).min(RECORDS_LEN);
        let (all, mut at) = (Rc::new(self.memory[RECORDS..][..used].to_vec()), 0);
        into.reserve(used / INTEGERS_LEN);
        while at + INTEGERS_LEN <= used
            && let Some(site) = self.sites.get_mut(dword(&all, at) as usize)
            && site.seen < allowance(site.kind)
            && let end = at + if site.kind == SiteKind::Memory { MEMORY_LEN } else { INTEGERS_LEN }
            && end <= used
        {
            if let (Some(location), Some(operands)) = (site.location, decode(site.kind, &all, at)) {
                into.push(Comparison { location, nth: site.seen, operands });
            }
            (site.seen, at) = (site.seen + 1, end);
        }
        self.clear();
    }

    fn clear(&mut self) {
        self.memory[USED..][..4].fill(0);
        self.grant_allowances(0);
    }

    fn grant_allowances(&mut self, first: usize) {
        let cells = self.memory[ALLOWANCES..RECORDS].as_chunks_mut().0;
        for (cell, site) in cells[first..].iter_mut().zip(&mut self.sites[first..]) {
            (*cell, site.seen) = (allowance(site.kind).to_le_bytes(), 0);
        }
    }
}

/// The record that starts `at` that offset. `None` for a call whose arguments were not both readable.
fn decode(kind: SiteKind, all: &Rc<Vec<u8>>, at: usize) -> Option<Operands> {
    let (left, right) = (qword(all, at + 8), qword(all, at + 16));
    let cut = |value: u64, width: u8| value & u64::MAX >> (64 - 8 * width);
    let copy = |index: usize| {
        let copy = at + COPIES + index * COPY_LEN;
        let [start, end] = [0, 4].map(|field| copy + 8 + dword(all, copy + field) as usize);
        let is_sound = start < end && end <= copy + COPY_LEN;
        is_sound.then(|| Excerpt::new(all, start..end.min(start + MAX_OPERAND_LEN)))
    };
    Some(match kind {
        SiteKind::Integers { width, relation, constant } => {
            Operands::Integers { left: cut(left, width), right: cut(right, width), width, relation, constant }
        }
        SiteKind::Range { width, first, is_switch } => {
            let [value, first, last] = [left, 0, right].map(|index| cut(index.wrapping_add(first), width));
            Operands::Range { value, first, last, width, is_switch }
        }
        SiteKind::Memory => Operands::Memory { left: copy(0)?, right: copy(1)?, length: left },
    })
}

fn dword(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("the caller has checked the length"))
}

fn qword(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().expect("the caller has checked the length"))
}
