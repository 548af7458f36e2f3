//! Puts the client's side of a TCP connection in order, and cuts it into messages.
//!
//! Each segment of the server's says how much it had received, so the cuts do not depend on the capture's order.

use std::collections::{BTreeMap, BTreeSet};

use super::packet::Tcp;
use super::{MAX_SEED_LEN, RECORD_OVERHEAD, Seed};

#[derive(Default)]
pub struct Stream {
    /// The sequence number that offsets count from: the first that was seen of the client's.
    origin: Option<u32>,
    /// Whether that is the start of the connection.
    has_start: bool,
    /// Each with what the client had received when it first sent it.
    segments: BTreeMap<i32, (Vec<u8>, Option<u32>)>,
    /// The offsets at which the server has answered.
    cuts: BTreeSet<i32>,
    /// The sequence number after the server's last byte.
    server_end: Option<u32>,
    is_partial: bool,
    /// About the memory that it takes.
    pub size: usize,
}

/// Raises `mark` to the sequence number `to`, and tells whether that is further on.
fn advance(mark: &mut Option<u32>, to: u32) -> bool {
    let is_further = mark.is_none_or(|mark| to.wrapping_sub(mark) as i32 > 0);
    if is_further {
        *mark = Some(to);
    }
    is_further
}

impl Stream {
    /// Whether the client's segment starts another connection between the same ports.
    pub fn is_ended_by(&self, tcp: Tcp) -> bool {
        tcp.opens && self.origin.is_some_and(|origin| origin != tcp.sequence.wrapping_add(1))
    }

    fn offset(&mut self, sequence: u32) -> i32 {
        sequence.wrapping_sub(*self.origin.get_or_insert(sequence)) as i32
    }

    fn has_room(&self, offset: i32) -> bool {
        offset.unsigned_abs() < MAX_SEED_LEN as u32 && self.size < 4 * MAX_SEED_LEN
    }

    pub fn add_from_client(&mut self, tcp: Tcp, payload: &[u8]) {
        self.has_start |= tcp.opens;
        let offset = self.offset(tcp.sequence.wrapping_add(tcp.opens.into()));
        // A probe for keeping the connection alive may carry a byte from before its start.
        if payload.is_empty() || self.has_start && offset < 0 {
            return;
        }
        if !self.has_room(offset) {
            self.is_partial = true;
            return;
        }
        let (kept, _) = self.segments.entry(offset).or_insert((Vec::new(), tcp.acknowledged));
        if let Some(more @ [_, ..]) = payload.get(kept.len()..) {
            kept.extend(more);
            self.size += more.len() + RECORD_OVERHEAD;
        }
    }

    pub fn add_from_server(&mut self, tcp: Tcp, payload: &[u8]) {
        let Some(acknowledged) = tcp.acknowledged else { return };
        let offset = self.offset(acknowledged);
        // A segment that is sent again acknowledges more than it did at first.
        let is_answer = !payload.is_empty()
            && advance(&mut self.server_end, tcp.sequence.wrapping_add(payload.len() as u32));
        if is_answer && self.has_room(offset) && self.cuts.insert(offset) {
            self.size += RECORD_OVERHEAD;
        }
    }

    /// Bytes that the capture lacks end a message.
    pub fn into_seed(self) -> Seed {
        let (mut cuts, mut received) = (self.cuts, None);
        let mut seed = Seed { messages: Vec::new(), is_partial: self.is_partial };
        let mut next = self.has_start.then_some(0);
        for (start, (bytes, acknowledged)) in self.segments {
            let (end, is_after_gap) = (start + bytes.len() as i32, next.is_some_and(|next| next < start));
            seed.is_partial |= is_after_gap;
            let mut at = next.map_or(start, |next| next.max(start));
            // In a capture of the client's side alone, its acknowledgements tell of the answers.
            if self.server_end.is_none()
                && at < end
                && acknowledged.is_some_and(|to| advance(&mut received, to))
            {
                cuts.insert(at);
            }
            while at < end {
                if seed.messages.is_empty() || is_after_gap && at == start || cuts.contains(&at) {
                    seed.messages.push(Vec::new());
                }
                let until = cuts.range(at + 1..end).next().map_or(end, |&cut| cut);
                let last = seed.messages.len() - 1;
                seed.messages[last].extend(&bytes[(at - start) as usize..(until - start) as usize]);
                at = until;
            }
            next = Some(at);
        }
        seed
    }
}
