//! The edges that runs have taken, how often, and which probe records each.

mod guesses;

use std::ops::Range;

use hashbrown::HashMap;
use ptfuzz_abi::context::NO_SITE;

use crate::{Code, Recording};

/// The `from` of an edge whose branch has [`NO_SITE`].
pub const ANYWHERE: u64 = 0;

/// What kind of transfer a probe records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeKind {
    /// A conditional branch that jumped.
    Taken,
    /// A conditional branch that fell through.
    NotTaken,
    /// An indirect jump or call, or a resumption.
    Indirect,
    /// A return.
    Return,
    /// A system call; `to` is zero.
    Syscall,
}

/// What a counter or a log entry stands for.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    /// The branch, or zero for a resumption or a return from uncovered code.
    pub from: u64,
    /// The next instruction.
    pub to: u64,
    /// The kind of transfer.
    pub kind: ProbeKind,
    /// Whether `from` lies in covered code.
    pub from_covered: bool,
    /// Whether `to` does.
    pub to_covered: bool,
}

/// An index into the edges, which are in order of discovery.
pub type EdgeId = usize;

pub struct Edge {
    pub what: Probe,
    /// Hits per run, as last measured.
    pub weight: f32,
    /// Whether the cache has a way for it since it was last emptied.
    pub placed: bool,
    /// Whether its branch compares with its destination in line.
    is_guessed: bool,
    /// Whether the code at one of its ends has been replaced.
    is_gone: bool,
    probe: Option<u32>,
    /// Whether a layout has taken its weight. An uncovered edge is counted only until then.
    weighed: bool,
}

impl Edge {
    fn new(what: Probe) -> Self {
        Self {
            what,
            weight: 0.0,
            placed: false,
            is_guessed: false,
            is_gone: false,
            probe: None,
            weighed: false,
        }
    }
}

/// What has been sampled of one probe.
struct Tally {
    hits: u64,
    first_sample: u32,
}

#[derive(Default)]
pub struct Graph {
    pub edges: Vec<Edge>,
    by_ends: HashMap<(u64, u64), EdgeId>,
    /// Returns from covered code included. Heaviest first, as of the last layout.
    by_indirect_branch: HashMap<u64, Vec<EdgeId>>,
    by_return_address: HashMap<u64, Vec<EdgeId>>,
    site_numbers: HashMap<u64, u32>,
    sites: HashMap<u32, (u64, ProbeKind)>,
    pub probes: Vec<Probe>,
    /// Those of edges that have gone since this was last emptied.
    pub dead_probes: Vec<u32>,
    tallies: Vec<Tally>,
    samples: u32,
}

impl Graph {
    pub fn find(&self, from: u64, to: u64) -> Option<EdgeId> {
        self.by_ends.get(&(from, to)).copied()
    }

    pub fn find_or_add(&mut self, code: &mut dyn Code, from: u64, to: u64, kind: ProbeKind) -> EdgeId {
        self.find(from, to).unwrap_or_else(|| {
            let mut covered = |at| at != ANYWHERE && code.region(at).is_some_and(|region| region.covered);
            self.add(Edge::new(Probe {
                from,
                to,
                kind,
                from_covered: covered(from),
                to_covered: covered(to),
            }))
        })
    }

    fn add(&mut self, edge: Edge) -> EdgeId {
        let (id, Probe { from, to, kind, .. }) = (self.edges.len(), edge.what);
        self.edges.push(edge);
        self.by_ends.insert((from, to), id);
        if matches!(kind, ProbeKind::Indirect | ProbeKind::Return) && from != ANYWHERE {
            self.by_indirect_branch.entry(from).or_default().push(id);
        }
        if kind == ProbeKind::Return {
            self.by_return_address.entry(to).or_default().push(id);
        }
        id
    }

    /// The known returns to an address, heaviest first.
    pub fn returns_to(&self, to: u64) -> Vec<EdgeId> {
        let mut ids = self.by_return_address.get(&to).cloned().unwrap_or_default();
        ids.sort_by(|&a, &b| self.edges[b].weight.total_cmp(&self.edges[a].weight));
        ids
    }

    /// The number by which translated code names the indirect branch at `from`.
    pub fn site_number(&mut self, from: u64, kind: ProbeKind) -> u32 {
        if from == ANYWHERE {
            return NO_SITE;
        }
        // The number is added to the destination to make a hash, so an odd factor spreads neighbours.
        let next = (self.sites.len() as u32 + 1).wrapping_mul(40_503);
        let number = *self.site_numbers.entry(from).or_insert(next);
        self.sites.insert(number, (from, kind));
        number
    }

    /// Whether two site numbers agree in their low 16 bits. Until then, a hash and a destination name the site.
    pub fn sites_share_hashes(&self) -> bool {
        self.sites.len() > u16::MAX.into()
    }

    pub fn site(&self, number: u32) -> Option<(u64, ProbeKind)> {
        if number == NO_SITE { Some((ANYWHERE, ProbeKind::Return)) } else { self.sites.get(&number).copied() }
    }

    pub fn wants_probe(&self, id: EdgeId, recording: Recording) -> bool {
        let Edge { what, weighed, .. } = &self.edges[id];
        match recording {
            Recording::Count => what.from_covered && what.to_covered || !weighed,
            Recording::Log => what.from_covered || what.to_covered,
            Recording::Comparisons => false,
        }
    }

    /// The number of the edge's probe.
    pub fn probe(&mut self, id: EdgeId) -> u32 {
        let edge = &mut self.edges[id];
        *edge.probe.get_or_insert_with(|| {
            self.probes.push(edge.what);
            self.tallies.push(Tally { hits: 0, first_sample: self.samples });
            self.probes.len() as u32 - 1
        })
    }

    /// Adds one run's counters to the weights.
    pub fn sample(&mut self, counters: &[u32]) {
        self.samples = self.samples.saturating_add(1);
        for (tally, &hits) in self.tallies.iter_mut().zip(counters) {
            tally.hits += u64::from(hits);
        }
    }

    /// Turns the samples into weights and takes every probe and site number away.
    pub fn weigh(&mut self) {
        self.renumber();
        for edge in &mut self.edges {
            if let Some(tally) = edge.probe.take().map(|probe| &self.tallies[probe as usize]) {
                let measured = tally.hits as f32 / (self.samples - tally.first_sample).max(1) as f32;
                edge.weight = if edge.weighed { edge.weight.midpoint(measured) } else { measured };
            }
            edge.weighed = true;
        }
        self.choose_guesses();
        self.probes.clear();
        self.dead_probes.clear();
        self.tallies.clear();
        self.samples = 0;
    }

    /// Drops the edges with an end in `range`, whose branches get new site numbers. Ids and probes stay until
    /// the next layout.
    pub fn forget(&mut self, range: &Range<u64>) {
        for (id, edge) in self.edges.iter_mut().enumerate() {
            let Probe { from, to, .. } = edge.what;
            if (range.contains(&from) || range.contains(&to)) && !std::mem::replace(&mut edge.is_gone, true) {
                self.by_ends.remove(&(from, to));
                self.dead_probes.extend(edge.probe);
                for ids in [self.by_indirect_branch.get_mut(&from), self.by_return_address.get_mut(&to)] {
                    ids.into_iter().for_each(|ids| ids.retain(|&other| other != id));
                }
            }
        }
        self.site_numbers.retain(|from, _| !range.contains(from));
    }

    fn renumber(&mut self) {
        self.site_numbers.clear();
        self.sites.clear();
        if self.edges.iter().any(|edge| edge.is_gone) {
            self.by_ends.clear();
            self.by_indirect_branch.clear();
            self.by_return_address.clear();
            for edge in std::mem::take(&mut self.edges).into_iter().filter(|edge| !edge.is_gone) {
                self.add(edge);
            }
        }
    }
}
