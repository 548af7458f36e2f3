//! Applies packets: from the transition cache where it can, and through [`Flow`] where it must.

use std::ops::Range;

use crate::flow::{Flow, affects_flow};
use crate::graph::Graph;
use crate::hits::Hits;
use crate::packet::Packet;
use crate::scanner::{Next, Scanner};
use crate::token::Token;
use crate::transitions::{StateId, Transitions};
use crate::{Code, EdgeId, ErrorKind, Summary};

pub struct Engine {
    graph: Graph,
    cache: Transitions,
    scanner: Box<Scanner>,
    state: StateId,
    /// With a call stack the state is no longer all that matters, so no transition is cached.
    call_stack: Option<Vec<u64>>,
    hits: Hits,
    /// The edges of the token or packet being interpreted.
    taken: Vec<EdgeId>,
}

impl Engine {
    pub fn new(filter: &[Range<u64>], keeps_calls: bool) -> Self {
        Self {
            graph: Graph::new(filter.to_vec(), keeps_calls),
            cache: Transitions::new(),
            scanner: Box::new(Scanner::new()),
            state: StateId::LOST,
            call_stack: keeps_calls.then(Vec::new),
            hits: Hits::default(),
            taken: Vec::new(),
        }
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The counts up to the last [`Self::settle`].
    pub fn hits(&self) -> &Hits {
        &self.hits
    }

    pub fn is_lost(&self) -> bool {
        self.state == StateId::LOST
    }

    pub fn lose_track(&mut self) {
        self.state = StateId::LOST;
    }

    pub fn forget_code(&mut self) {
        *self = Self::new(self.graph.filter(), self.call_stack.is_some());
    }

    pub fn begin(&mut self) {
        // The last trace may never have been finished.
        self.settle();
        self.hits.clear();
        self.lose_track();
    }

    pub fn settle(&mut self) {
        self.hits.make_room(self.graph.edges().len());
        self.cache.settle(&mut self.hits);
    }

    /// Says that the next [`Self::run`] is over other bytes than the last.
    pub fn new_piece(&mut self) {
        self.scanner.len = 0;
    }

    /// Applies the tokens from `piece[at]` on, up to something else or until an error loses track, and
    /// returns where it stopped: after an error, one byte into the packet at fault.
    /// `offset` is that of `piece` in the trace, for errors.
    pub fn run(
        &mut self,
        piece: &[u8],
        mut at: usize,
        offset: u64,
        code: &mut dyn Code,
        summary: &mut Summary,
    ) -> usize {
        while at < piece.len() {
            if at.wrapping_sub(self.scanner.start) >= self.scanner.len {
                self.scanner.load(piece, at);
            }
            let (stopped_at, unknown) = self.run_known(at - self.scanner.start);
            at = self.scanner.start + stopped_at;
            if let Some((token, len)) = unknown {
                if let Err((within, kind)) = self.learn(token, code) {
                    self.report(offset + (at + within) as u64, kind, summary);
                    if self.is_lost() {
                        return at + within + 1;
                    }
                }
                at += len;
            } else if self.scanner.may_have_cut(stopped_at, piece) {
                self.scanner.load(piece, at);
            } else {
                break;
            }
        }
        at
    }

    /// The hot loop. Follows known transitions from `at` in the scanner's block. Returns where it stopped,
    /// and the token there with its length if the cache did not know it.
    #[inline(never)]
    fn run_known(&mut self, mut at: usize) -> (usize, Option<(Token, usize)>) {
        let mut cache = self.cache.lookup();
        let mut state = self.state;
        let end = self.scanner.len;
        let unknown = loop {
            match self.scanner.next(at) {
                Next::Token(token, len) if at + len <= end => match cache.follow(state, token) {
                    Some(next) => (state, at) = (next, at + len),
                    None => break Some((token, len)),
                },
                Next::Skip(len) if at + len <= end => at += len,
                _ => break None,
            }
        };
        self.state = state;
        (at, unknown)
    }

    /// Applies a packet that is no token.
    pub fn step(&mut self, packet: Packet, offset: u64, code: &mut dyn Code, summary: &mut Summary) {
        summary.overflows += u64::from(packet == Packet::Ovf);
        if let Packet::LongTnt(mut results) = packet {
            while !results.is_empty() && !self.is_lost() {
                let token = Token::take_from(&mut results);
                let known = self.cache.lookup().follow(self.state, token);
                if let Some(next) = known {
                    self.state = next;
                } else if let Err((_, kind)) = self.learn(token, code) {
                    self.report(offset, kind, summary);
                }
            }
        } else if affects_flow(packet) {
            self.make_room();
            let outcome = self.interpret(code, |flow| flow.step(packet));
            self.count_taken();
            if let Err(kind) = outcome {
                self.report(offset, kind, summary);
            }
        }
    }

    /// Interprets a token and caches the transition. One that fails is not cached, so it fails every time.
    fn learn(&mut self, token: Token, code: &mut dyn Code) -> Result<(), (usize, ErrorKind)> {
        self.make_room();
        let from = self.state;
        let outcome = self.interpret(code, |flow| token.try_for_each_packet(|packet| flow.step(packet)));
        if outcome.is_ok() && self.call_stack.is_none() {
            self.cache.insert(from, token, self.state, &self.taken);
        } else {
            self.count_taken();
        }
        outcome
    }

    fn make_room(&mut self) {
        if self.cache.is_full() {
            self.settle();
            let state = self.cache.state(self.state);
            self.cache = Transitions::new();
            self.state = self.cache.state_id(state);
        }
    }

    fn interpret<T>(&mut self, code: &mut dyn Code, apply: impl FnOnce(&mut Flow) -> T) -> T {
        self.taken.clear();
        let mut flow = Flow {
            state: self.cache.state(self.state),
            graph: &mut self.graph,
            code,
            call_stack: self.call_stack.as_mut(),
            edges: &mut self.taken,
        };
        let outcome = apply(&mut flow);
        self.state = self.cache.state_id(flow.state);
        outcome
    }

    fn count_taken(&mut self) {
        self.hits.make_room(self.graph.edges().len());
        self.hits.add_all([(&self.taken[..], 1)]);
    }

    fn report(&self, offset: u64, kind: ErrorKind, summary: &mut Summary) {
        summary.record(offset, kind);
        summary.resyncs += u64::from(!self.is_lost());
    }
}
