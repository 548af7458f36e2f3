//! The public decoder: finds its place in the byte stream, joins pieces, and accounts for errors.

use std::ops::Range;

use crate::flow::{Flow, State, affects_flow};
use crate::graph::Graph;
use crate::hits::Hits;
use crate::packet::{self, Packet, Parser};
use crate::{Code, Edge, EdgeId, ErrorKind, Summary};

/// Turns traces of one program into edge counts. Keep it from trace to trace: it learns the code as it goes.
pub struct Decoder {
    graph: Graph,
    call_stack: Option<Vec<u64>>,
    hits: Hits,
    taken: Vec<EdgeId>,
    state: State,
    parser: Parser,
    /// The end of the last piece, where it could not be decoded without the next.
    carry: Vec<u8>,
    /// Bytes of this trace that are done with.
    offset: u64,
    summary: Summary,
    ids_reset: bool,
}

impl Decoder {
    /// A decoder for traces recorded without return compression.
    ///
    /// `filter` holds the address ranges that the CPU was told to trace; none means all code.
    pub fn new(filter: &[Range<u64>]) -> Self {
        Self::build(filter, None)
    }

    /// A slower decoder that keeps a call stack, and so reads traces with or without return compression.
    pub fn with_return_compression(filter: &[Range<u64>]) -> Self {
        Self::build(filter, Some(Vec::new()))
    }

    fn build(filter: &[Range<u64>], call_stack: Option<Vec<u64>>) -> Self {
        Self {
            graph: Graph::new(filter.to_vec(), call_stack.is_some()),
            call_stack,
            hits: Hits::default(),
            taken: Vec::new(),
            state: State::LOST,
            parser: Parser::default(),
            carry: Vec::new(),
            offset: 0,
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
        if self.graph.is_half_full() {
            self.forget_code();
        }
        self.hits.clear();
        self.state = State::LOST;
        self.parser = Parser::default();
        self.carry.clear();
        self.offset = 0;
        self.summary = Summary::default();
    }

    /// Decodes the next piece of the trace. A piece may end anywhere, even inside a packet.
    pub fn feed(&mut self, piece: &[u8], code: &mut impl Code) {
        self.feed_dyn(piece, code);
    }

    fn feed_dyn(&mut self, mut piece: &[u8], code: &mut dyn Code) {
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
        if !self.state.is_lost() {
            self.summary.cut_short = !self.carry.is_empty();
        } else if self.summary.errors == 0 {
            self.summary.record(0, ErrorKind::NoPsb);
        }
        self.summary.ids_reset = std::mem::take(&mut self.ids_reset);
        self.summary
    }

    /// Each edge of the last trace, once, with the number of times it was taken.
    pub fn hits(&self) -> impl ExactSizeIterator<Item = (EdgeId, u64)> {
        self.hits.iter()
    }

    /// The address of an edge's branch and of its destination.
    ///
    /// # Panics
    /// If `id` is from before the last [`Summary::ids_reset`], and no edge has it now.
    pub fn edge(&self, id: EdgeId) -> (u64, u64) {
        self.graph.edges()[id as usize]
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
        if self.graph.depends_on(&range) {
            self.forget_code();
        }
    }

    fn forget_code(&mut self) {
        self.graph.clear();
        self.hits = Hits::default();
        self.state = State::LOST;
        self.ids_reset = true;
    }

    /// Decodes as much of `bytes` as can be without what follows them, and returns the rest.
    fn consume<'a>(&mut self, bytes: &'a [u8], code: &mut dyn Code) -> &'a [u8] {
        let mut at = 0;
        loop {
            if self.state.is_lost() {
                let (skipped, found) = self.seek_psb(&bytes[at..]);
                at += skipped;
                if !found {
                    break;
                }
            }
            let offset = self.offset + at as u64;
            match self.parser.parse(&bytes[at..]) {
                Ok(None) => break,
                Ok(Some((packet, len))) => {
                    at += len;
                    if affects_flow(packet) {
                        self.interpret(packet, offset, code);
                    }
                }
                Err(kind) => {
                    self.summary.record(offset, kind);
                    self.state = State::LOST;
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

    fn interpret(&mut self, packet: Packet, offset: u64, code: &mut dyn Code) {
        self.summary.overflows += u64::from(packet == Packet::Ovf);
        self.taken.clear();
        let call_stack = self.call_stack.as_mut();
        let mut flow =
            Flow { state: self.state, graph: &mut self.graph, code, call_stack, edges: &mut self.taken };
        let result = flow.step(packet);
        self.state = flow.state;
        self.hits.make_room(self.graph.edges().len());
        self.hits.add(&self.taken, 1);
        if let Err(kind) = result {
            self.summary.record(offset, kind);
            self.summary.resyncs += u64::from(!self.state.is_lost());
        }
    }
}
