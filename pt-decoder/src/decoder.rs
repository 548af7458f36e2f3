//! The public decoder: finds its place in the byte stream, joins pieces, and accounts for errors.

use std::ops::Range;

use crate::engine::Engine;
use crate::packet::{self, Parser};
use crate::{Code, Edge, EdgeId, ErrorKind, Summary};

/// The cache counts in 32 bits, and a byte of trace is one hit at most.
const SETTLE_INTERVAL: usize = 1 << 28;

/// Turns traces of one program into edge counts. Keep it from trace to trace: it learns the code as it goes.
pub struct Decoder {
    engine: Engine,
    parser: Parser,
    /// The end of the last piece, where it could not be decoded without the next.
    carry: Vec<u8>,
    /// Bytes of this trace that are done with.
    offset: u64,
    /// Bytes fed since the engine last settled its counts.
    unsettled: usize,
    summary: Summary,
    ids_reset: bool,
}

impl Decoder {
    /// A decoder for traces recorded without return compression.
    ///
    /// `filter` holds the address ranges that the CPU was told to trace; none means all code.
    pub fn new(filter: &[Range<u64>]) -> Self {
        Self::build(filter, false)
    }

    /// A slower decoder that keeps a call stack, and so reads traces with or without return compression.
    pub fn with_return_compression(filter: &[Range<u64>]) -> Self {
        Self::build(filter, true)
    }

    fn build(filter: &[Range<u64>], keeps_calls: bool) -> Self {
        Self {
            engine: Engine::new(filter, keeps_calls),
            parser: Parser::default(),
            carry: Vec::new(),
            offset: 0,
            unsettled: 0,
            summary: Summary::default(),
            ids_reset: false,
        }
    }

    /// Decodes one whole trace. Its edges are then in [`Self::hits`].
    pub fn decode(&mut self, trace: &[u8], code: &mut impl Code) -> Summary {
        self.begin();
        self.feed(trace, code);
        self.finish()
    }

    /// Starts a trace that comes in pieces: [`Self::feed`] each, then [`Self::finish`].
    pub fn begin(&mut self) {
        if self.engine.graph().is_half_full() {
            self.forget_code();
        }
        self.engine.begin();
        self.parser = Parser::default();
        self.carry.clear();
        self.offset = 0;
        self.unsettled = 0;
        self.summary = Summary::default();
    }

    /// Decodes the next piece of the trace. A piece may end anywhere, even inside a packet.
    pub fn feed(&mut self, piece: &[u8], code: &mut impl Code) {
        for part in piece.chunks(SETTLE_INTERVAL / 2) {
            self.feed_part(part, code);
        }
    }

    fn feed_part(&mut self, mut piece: &[u8], code: &mut dyn Code) {
        self.unsettled += piece.len();
        if self.unsettled > SETTLE_INTERVAL {
            self.engine.settle();
            self.unsettled = piece.len();
        }
        while !self.carry.is_empty() && !piece.is_empty() {
            let mut joined = std::mem::take(&mut self.carry);
            let lent = piece.len().min(4 * packet::MAX_LEN);
            joined.extend_from_slice(&piece[..lent]);
            let left = self.consume(&joined, code).len();
            if left < lent {
                piece = &piece[lent - left..];
                joined.clear();
            } else {
                piece = &piece[lent..];
                joined.drain(..joined.len() - left);
            }
            self.carry = joined;
        }
        let rest = self.consume(piece, code);
        self.carry.extend_from_slice(rest);
    }

    /// Ends the trace. Its edges are then in [`Self::hits`].
    pub fn finish(&mut self) -> Summary {
        self.engine.settle();
        if !self.engine.is_lost() {
            self.summary.cut_short = !self.carry.is_empty();
        } else if self.summary.errors == 0 {
            self.summary.record(0, ErrorKind::NoPsb);
        }
        self.summary.ids_reset = std::mem::take(&mut self.ids_reset);
        self.summary
    }

    /// Each edge of the last trace, once, with the number of times it was taken.
    pub fn hits(&self) -> impl ExactSizeIterator<Item = (EdgeId, u64)> {
        self.engine.hits().iter()
    }

    /// The address of an edge's branch and of its destination.
    ///
    /// # Panics
    /// If `id` is from before the last [`Summary::ids_reset`], and no edge has it now.
    pub fn edge(&self, id: EdgeId) -> (u64, u64) {
        self.engine.graph().edges()[id as usize]
    }

    /// [`Self::hits`] by address, sorted.
    pub fn sorted_edges(&self) -> Vec<Edge> {
        let with_addresses = |(id, count)| {
            let (from, to) = self.edge(id);
            Edge { from, to, count }
        };
        let mut edges: Vec<Edge> = self.hits().map(with_addresses).collect();
        edges.sort_unstable();
        edges
    }

    /// Says that code in `range` was loaded, unloaded or rewritten. Call it between traces.
    ///
    /// If the decoder has looked at any of it, it forgets all code and the last trace's hits, and the next
    /// summary has [`Summary::ids_reset`].
    pub fn invalidate(&mut self, range: Range<u64>) {
        if self.engine.graph().depends_on(&range) {
            self.forget_code();
        }
    }

    fn forget_code(&mut self) {
        self.engine.forget_code();
        self.ids_reset = true;
    }

    /// Decodes as much of `bytes` as can be without what follows them, and returns the rest.
    fn consume<'a>(&mut self, bytes: &'a [u8], code: &mut dyn Code) -> &'a [u8] {
        self.engine.new_piece();
        let mut at = 0;
        loop {
            if self.engine.is_lost() {
                let (skipped, found) = self.seek_psb(&bytes[at..]);
                at += skipped;
                if !found {
                    break;
                }
                self.parser = Parser::default();
            }
            if !self.parser.in_block() {
                let before = at;
                at = self.engine.run(bytes, at, self.offset, code, &mut self.summary);
                if at > before && self.engine.is_lost() {
                    continue;
                }
            }
            let offset = self.offset + at as u64;
            match self.parser.parse(&bytes[at..]) {
                Ok(None) => break,
                Ok(Some((packet, len))) => {
                    self.engine.step(packet, offset, code, &mut self.summary);
                    // What looked like the payload of a wrong packet may be the start of a PSB.
                    at += if self.engine.is_lost() { 1 } else { len };
                }
                Err(kind) => {
                    self.summary.record(offset, kind);
                    self.engine.lose_track();
                }
            }
        }
        self.offset += at as u64;
        &bytes[at..]
    }

    /// How many bytes to skip, and whether a PSB follows them.
    fn seek_psb(&mut self, bytes: &[u8]) -> (usize, bool) {
        let (skipped, found) = match packet::find_psb(bytes) {
            // Only the next two bytes can tell whether the pattern ends here.
            Some(start) => (start, start + packet::PSB.len() + 2 <= bytes.len()),
            None => (bytes.len().saturating_sub(packet::PSB.len() - 1), false),
        };
        if self.summary.errors == 0 && bytes[..skipped].iter().any(|&byte| byte != packet::opcode::PAD) {
            self.summary.record(0, ErrorKind::NoPsb);
        }
        self.summary.resyncs += u64::from(found && self.summary.errors > 0);
        (skipped, found)
    }
}
