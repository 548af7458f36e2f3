//! The same edges by way of Intel's libipt, one instruction at a time. It is slow, and exists to be compared with.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;

use libipt::enc_dec_builder::{AddrFilter, AddrFilterType, AddrFilters, Cpu, PtEncoderDecoder};
use libipt::error::{PtError, PtErrorCode};
use libipt::event::{Event, EventType};
use libipt::insn::{Class, Insn, InsnDecoder};

use crate::code::read_fully;
use crate::packet::{self, Packet, Parser, extended, opcode};
use crate::{Code, Edge};

/// Tells libipt to expect errata BDM70, SKL014 and SKD022.
const ICE_LAKE: Cpu = Cpu::intel(6, 0x7e, 0);
const MAX_FILTER_RANGES: usize = 4;
/// libipt follows a loop of direct jumps for ever. No real code runs this long without needing a packet.
const MAX_INSTRUCTIONS_PER_PACKET: u32 = 1 << 20;

/// What libipt made of a trace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Decoded {
    /// Sorted, like [`Decoder::sorted_edges`](crate::Decoder::sorted_edges).
    pub edges: Vec<Edge>,
    /// OVF packets.
    pub overflows: u64,
    /// Errors. After each, libipt goes on at the next PSB.
    pub errors: u64,
    /// The first of them, in libipt's words, with its offset.
    pub first_error: Option<String>,
}

impl Decoded {
    fn record(&mut self, offset: u64, message: &str) {
        self.errors += 1;
        self.first_error.get_or_insert_with(|| format!("near trace offset {offset:#x}: libipt: {message}"));
    }
}

/// Decodes a whole trace, with or without return compression. `filter` is as for [`Decoder::new`](crate::Decoder::new).
pub fn decode(trace: &[u8], filter: &[Range<u64>], code: &mut impl Code) -> Decoded {
    let mut run = Run { filter, counts: HashMap::new(), decoded: Decoded::default() };
    // libipt does not tell where a branch went if an overflow comes next, but does at the end of a trace.
    // So each overflow starts a trace of its own, behind an empty PSB+.
    let mut prefix = Vec::new();
    let mut start = 0;
    for end in overflow_offsets(trace).into_iter().chain([trace.len()]) {
        let mut part = [&prefix, &trace[start..end]].concat();
        let base = (start as u64).wrapping_sub(prefix.len() as u64);
        if let Err(error) = run.decode_part(&mut part, base, code) {
            run.decoded.record(start as u64, error.msg());
        }
        prefix = [&packet::PSB[..], &[opcode::MODE, 1, opcode::EXTENDED, extended::PSB_END]].concat();
        start = end;
    }
    let edges = run.counts.into_iter().map(|((from, to), count)| Edge { from, to, count });
    run.decoded.edges = edges.collect();
    run.decoded.edges.sort_unstable();
    run.decoded
}

fn overflow_offsets(trace: &[u8]) -> Vec<usize> {
    let mut offsets = Vec::new();
    let mut parser = Parser::default();
    let mut at = 0;
    while let Some(skipped) = packet::find_psb(&trace[at..]) {
        at += skipped;
        while let Ok(Some((packet, len))) = parser.parse(&trace[at..]) {
            if packet == Packet::Ovf {
                offsets.push(at);
            }
            at += len;
        }
    }
    offsets
}

struct Run<'a> {
    filter: &'a [Range<u64>],
    counts: HashMap<(u64, u64), u64>,
    decoded: Decoded,
}

impl Run<'_> {
    fn decode_part(&mut self, part: &mut [u8], base: u64, code: &mut dyn Code) -> Result<(), PtError> {
        // The bindings drop the address of an instruction that ends in an error, so watch what libipt reads.
        let first_read = Cell::new(None);
        let ranges = self.filter.iter().filter(|range| !range.is_empty()).take(MAX_FILTER_RANGES);
        let ranges: Vec<_> =
            ranges.map(|range| AddrFilter::new(range.start, range.end - 1, AddrFilterType::FILTER)).collect();
        let builder = InsnDecoder::builder().cpu(ICE_LAKE).filter(AddrFilters::new(&ranges)?);
        // SAFETY: `part` stays borrowed and untouched until the decoder, a local, is dropped.
        let mut decoder = unsafe { builder.buffer_from_raw(part.as_mut_ptr(), part.len()) }.build()?;
        let code = std::cell::RefCell::new(code);
        decoder.image().set_callback(Some(|into: &mut [u8], address, _| {
            let len = read_fully(*code.borrow_mut(), address, into);
            first_read.set(first_read.get().or(Some(address)));
            if len > 0 { len as i32 } else { -(PtErrorCode::Nomap as i32) }
        }));
        let is_code = |address| code.borrow_mut().read(address, &mut [0]) > 0;

        let mut last_sync = None;
        loop {
            let outcome = decoder
                .sync_forward()
                .and_then(|status| self.follow(&mut decoder, status.event_pending(), &first_read, &is_code));
            let sync = decoder.sync_offset().ok();
            match outcome {
                Err(error) if error.code() != PtErrorCode::Eos => {
                    self.decoded.record(base.wrapping_add(decoder.offset().unwrap_or(0)), error.msg());
                }
                Err(error) if sync.is_none() && packet::find_psb(part).is_none() => return Err(error),
                _ => return Ok(()),
            }
            if std::mem::replace(&mut last_sync, sync) == sync {
                return Ok(());
            }
        }
    }

    /// Counts edges until the trace ends or libipt fails.
    fn follow(
        &mut self,
        decoder: &mut InsnDecoder,
        mut event_pending: bool,
        first_read: &Cell<Option<u64>>,
        is_code: &dyn Fn(u64) -> bool,
    ) -> Result<(), PtError> {
        // The last instruction, if it makes an edge to wherever execution turns up next.
        let mut branch = None;
        let mut since_packet = 0;
        loop {
            while event_pending {
                let (event, status) = decoder.event()?;
                (event_pending, since_packet) = (status.event_pending(), 0);
                match known_type(event) {
                    Some(EventType::AsnycDisabled(event)) => self.count(branch.take(), event.at(), is_code),
                    Some(EventType::AsyncBranch(event)) => self.count(branch.take(), event.from(), is_code),
                    Some(EventType::Disabled(_)) => branch = None,
                    Some(EventType::Overflow(_)) => self.decoded.overflows += 1,
                    _ => {}
                }
            }
            first_read.set(None);
            let next = decoder.decode_next();
            if let Some(address) = first_read.get() {
                self.count(branch.take(), address, is_code);
            }
            let (instruction, status) = next?;
            branch = makes_edge(instruction).then(|| instruction.ip());
            since_packet = if branch.is_some() { 0 } else { since_packet + 1 };
            if since_packet > MAX_INSTRUCTIONS_PER_PACKET {
                return Err(PtError::from(PtErrorCode::BadQuery));
            }
            event_pending = status.event_pending();
        }
    }

    fn count(&mut self, branch: Option<u64>, to: u64, is_code: &dyn Fn(u64) -> bool) {
        let Some(from) = branch else { return };
        if (self.filter.is_empty() || self.filter.iter().any(|range| range.contains(&to))) && is_code(to) {
            *self.counts.entry((from, to)).or_default() += 1;
        }
    }
}

/// The bindings panic on the events that libipt gained in 2.1, none of which moves execution.
fn known_type(event: Event) -> Option<EventType> {
    const PTEV_MNT: u32 = 19;
    // SAFETY: `Event` is a transparent wrapper of the C struct `pt_event`, whose first member is its type, an enum.
    let number = unsafe { std::ptr::from_ref(&event).cast::<u32>().read() };
    (number <= PTEV_MNT).then(|| event.event_type())
}

fn makes_edge(instruction: Insn) -> bool {
    match instruction.class() {
        Class::CondJump | Class::Return => true,
        // After any prefixes comes E8, E9 or EB for a direct branch, and FF for an indirect one.
        Class::Call | Class::Jump => {
            instruction.raw().iter().find(|byte| matches!(byte, 0xe8 | 0xe9 | 0xeb | 0xff)) == Some(&0xff)
        }
        _ => false,
    }
}
