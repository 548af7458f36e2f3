//! Reading the log of compared operands, which the target can write over at will.

use std::io;

use bytes::Bytes;
use collafl_tables::Location;
use memmap2::MmapMut;
use ptfuzz_abi::comparisons::{
    ALLOWANCES, COPIES, COPY_LEN, INTEGERS_LEN, MAX_OPERAND_LEN, MEMORY_LEN, RECORDS, RECORDS_LEN, USED,
};
use ptfuzz_abi::layout::COUNTERS;
use soft_tracer::{Relation, SiteKind, Translator};

use super::Attachment;
use super::code::TargetCode;
use crate::{Comparison, Operands};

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
        // One copy, of which all operands in memory are parts.
        let all = Bytes::copy_from_slice(&self.memory[RECORDS..][..used]);
        let mut records = &all[..];
        into.reserve(used / INTEGERS_LEN / 2);
        while records.len() >= INTEGERS_LEN
            && let Some(site) = self.sites.get_mut(dword(records, 0) as usize)
            && site.seen < allowance(site.kind)
        {
            let len = if site.kind == SiteKind::Memory { MEMORY_LEN } else { INTEGERS_LEN };
            let Some(record) = records.split_off(..len) else { break };
            if let (Some(location), Some(operands)) = (site.location, decode(site.kind, record, &all)) {
                into.push(Comparison { location, nth: site.seen, operands });
            }
            site.seen += 1;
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

/// `None` for a call whose arguments were not both readable. `record` is a part of `all`.
fn decode(kind: SiteKind, record: &[u8], all: &Bytes) -> Option<Operands> {
    let (left, right) = (qword(record, 8), qword(record, 16));
    let cut = |value: u64, width: u8| value & u64::MAX >> (64 - 8 * width);
    let copy = |index: usize| {
        let copy = &record[COPIES + index * COPY_LEN..][..COPY_LEN];
        let bytes = copy[8..].get(dword(copy, 0) as usize..dword(copy, 4) as usize)?;
        (!bytes.is_empty()).then(|| all.slice_ref(&bytes[..bytes.len().min(MAX_OPERAND_LEN)]))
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
