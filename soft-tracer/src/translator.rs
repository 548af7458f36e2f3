//! The translator's state, and the order in which it emits code.

use std::collections::BinaryHeap;
use std::ops::Range;

use hashbrown::HashMap;
use memmap2::MmapMut;
use ptfuzz_abi::context::INDIRECT_EXIT;
use ptfuzz_abi::context::reg::RSP;
use ptfuzz_abi::layout::COUNTERS;

use crate::asm::{Cell, Patch, Reg, Width};
use crate::cache::{Cache, Origin};
use crate::compare::{Routines, Site, Sites};
use crate::fetch::Fetched;
use crate::graph::{EdgeId, Graph, Probe, ProbeKind};
use crate::liveness::Liveness;
use crate::lookup::Lookup;
use crate::{Code, Error, Recording};

/// Edges taken less than this often per run are laid out after all the others.
const WARM: f32 = 0.02;

/// How many forms of one block of generated code are tried in turn before all are dropped.
const MAX_VERSIONS: u8 = 16;

/// What a branch in the cache should lead to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Goal {
    /// An original instruction.
    Code(u64),
    /// The next form of a block of generated code.
    Version { address: u64, version: u8 },
    /// One way out of a conditional branch.
    Edge { from: u64, to: u64, kind: ProbeKind },
    /// A function, from a direct call that has put the original return address in the `carrier`.
    Callee { address: u64, carrier: Reg },
    /// The same for one call alone, where no register is free.
    SoleCallee { address: u64, return_address: u64 },
    /// The second half of an indirect call.
    CallDispatch { from: u64, return_address: u64 },
    /// The next guess at where an indirect branch or a return goes.
    Destination { from: u64, kind: ProbeKind, rank: usize },
    /// The next guess at which return has led to an address.
    Return { address: u64, rank: usize },
}

/// Code that is known to be needed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    Exit(usize),
    Landing(EdgeId),
}

/// Writes one target's code cache.
pub struct Translator {
    pub(crate) recording: Recording,
    pub(crate) cache: Cache,
    pub(crate) lookup: Lookup,
    pub(crate) graph: Graph,
    pub(crate) liveness: Liveness,
    pub(crate) sites: Sites,
    /// The cache address of every original instruction that has one.
    pub(crate) translated: HashMap<u64, u64>,
    callees: HashMap<(u64, Reg), u64>,
    /// Every branch that was emitted before its goal. Stubs name theirs by index.
    exits: Vec<(Patch, Goal)>,
    /// By weight, as bits, which sort like the non-negative numbers they stand for.
    work: BinaryHeap<(u32, Work)>,
    /// The weight of the code being emitted.
    pub(crate) weight: f32,
    links_since_layout: usize,
    /// Whether landings in the edge table check the branch as well as the destination.
    pub(crate) checks_sites: bool,
    /// Whether any instruction leads straight from one region into another, as generated code may.
    pub(crate) has_linked_regions: bool,
}

impl Translator {
    /// The target maps `cache` at `address`, and `lookup` as [`ptfuzz_abi::layout::LOOKUP`].
    pub fn new(cache: MmapMut, address: u64, lookup: MmapMut, recording: Recording) -> Self {
        let mut translator = Self {
            recording,
            cache: Cache::new(cache, address),
            lookup: Lookup::new(lookup),
            graph: Graph::default(),
            liveness: Liveness::new(),
            sites: Sites::default(),
            translated: HashMap::new(),
            callees: HashMap::new(),
            exits: Vec::new(),
            work: BinaryHeap::new(),
            weight: 0.0,
            links_since_layout: 0,
            checks_sites: false,
            has_linked_regions: false,
        };
        translator.emit_shared_code();
        translator.lookup.clear();
        translator
    }

    fn emit_shared_code(&mut self) {
        self.lookup.emit_stubs(&mut self.cache);
        if self.recording == Recording::Comparisons {
            self.sites.routines = Routines::emit(&mut self.cache.code());
        }
    }

    /// Translates what an unlinked branch leads to, and returns where the target goes on. The arguments are
    /// the scratch area's fields. Where there is no code, that is the original address, so that it faults there.
    pub fn link(&mut self, code: &mut dyn Code, exit: u32, site: u32, target: u64) -> Result<u64, Error> {
        if self.cache.is_full() || self.graph.probes.len() > COUNTERS.len / 8 {
            return Err(Error::CacheFull);
        }
        self.links_since_layout += 1;
        self.weight = 0.0;
        let resume = if exit == INDIRECT_EXIT {
            let (from, kind) = self.graph.site(site).ok_or(Error::UnknownBranch)?;
            if Fetched::at(code, target).is_none() {
                return Ok(target);
            }
            let edge = self.graph.find_or_add(code, from, target, kind);
            let to = self.edge_landing(code, edge);
            self.trace(code, to);
            self.lookup.enter
        } else {
            match self.exits.get(exit as usize).ok_or(Error::UnknownBranch)?.1 {
                Goal::Code(address) if Fetched::at(code, address).is_none() => return Ok(address),
                _ => self.resolve(code, exit as usize),
            }
        };
        self.work_down_to(code, 0.0);
        self.lookup.publish();
        Ok(resume)
    }

    /// The original state at a cache address, or `None` in the middle of code that the translator added.
    pub fn origin(&self, address: u64) -> Option<Origin> {
        self.cache.origin(address)
    }

    /// What each counter or log entry stands for. The list only grows, until the next layout.
    pub fn probes(&self) -> &[Probe] {
        &self.graph.probes
    }

    /// The probes that no later run can reach, because their code has been replaced. Each is given once.
    pub fn take_dead_probes(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.graph.dead_probes)
    }

    /// What each site number in the log of comparisons stands for. The list only grows.
    pub fn sites(&self) -> &[Site] {
        &self.sites.all
    }

    /// Notes one run's counters, to learn which paths are hot.
    pub fn sample(&mut self, counters: &[u32]) {
        self.graph.sample(counters);
    }

    /// Says that the code in `range` has been replaced. Safe while the target runs.
    pub fn invalidate(&mut self, range: &Range<u64>) {
        self.graph.forget(range);
        self.sites.forget(range);
        if self.has_linked_regions {
            self.liveness.forget(&(0..u64::MAX));
            return self.abandon_translations();
        }
        // Only dispatches lead into it, so all other code can stay. Inputs may pick plug-ins for one address.
        self.liveness.forget(range);
        self.cache.shut_out(range);
        self.translated.retain(|address, _| !range.contains(address));
        self.callees.retain(|(address, _), _| !range.contains(address));
    }

    /// Whether enough code has been added piecemeal for [`Self::lay_out`] to pay.
    pub fn is_untidy(&self) -> bool {
        self.links_since_layout > self.graph.edges.len() / 64
    }

    /// Whether [`Self::lay_out`] must make room before the next run.
    pub fn is_crowded(&self) -> bool {
        self.cache.is_half_full() && self.links_since_layout > 0
    }

    /// Emits all known code again with hot paths straight and together, and renumbers the probes.
    /// No process may be inside the cache.
    pub fn lay_out(&mut self, code: &mut dyn Code) {
        self.graph.weigh();
        self.checks_sites = false;
        self.cache.clear();
        self.exits.clear();
        self.emit_shared_code();
        self.abandon_translations();
        self.links_since_layout = 0;
        for least in [WARM, 0.0] {
            self.work_down_to(code, least);
            // In order of discovery, a call comes before the return to it and so gets that code behind it.
            for id in 0..self.graph.edges.len() {
                let edge = &self.graph.edges[id];
                if edge.weight >= least && matches!(edge.what.kind, ProbeKind::Indirect | ProbeKind::Return) {
                    self.land_soon(&[id]);
                    self.work_down_to(code, least);
                }
            }
        }
        self.lookup.publish();
    }

    /// Has all code translated again when it next runs. The old stays, since another process may be in it.
    pub fn abandon_translations(&mut self) {
        self.translated.clear();
        self.callees.clear();
        self.lookup.clear();
        self.work.clear();
        self.graph.edges.iter_mut().for_each(|edge| edge.placed = false);
    }

    /// Emits the waiting code of at least that weight, heaviest first.
    fn work_down_to(&mut self, code: &mut dyn Code, least: f32) {
        while let Some(&(weight, work)) = self.work.peek().filter(|(weight, _)| *weight >= least.to_bits()) {
            self.work.pop();
            self.weight = f32::from_bits(weight);
            match work {
                _ if self.cache.is_full() => {}
                Work::Exit(exit) => drop(self.resolve(code, exit)),
                Work::Landing(edge) if self.graph.edges[edge].placed => {}
                Work::Landing(edge) => {
                    let to = self.edge_landing(code, edge);
                    self.trace(code, to);
                }
            }
        }
        if !self.checks_sites && self.graph.sites_share_hashes() {
            self.checks_sites = true;
            self.abandon_translations();
        }
    }

    /// Points an exit at its goal, emitting what is missing, and returns the goal's address.
    fn resolve(&mut self, code: &mut dyn Code, exit: usize) -> u64 {
        let (patch, goal) = self.exits[exit];
        let existing = match goal {
            Goal::Code(address) => self.translated.get(&address).copied(),
            Goal::Callee { address, carrier } => self.callees.get(&(address, carrier)).copied(),
            Goal::Edge { from, to, .. } => self.graph.find(from, to).and_then(|edge| self.shortcut(edge)),
            Goal::Version { .. }
            | Goal::CallDispatch { .. }
            | Goal::Destination { .. }
            | Goal::Return { .. }
            | Goal::SoleCallee { .. } => None,
        };
        let address = existing.unwrap_or(self.cache.here());
        if existing.is_none()
            && let Some(next) = self.begin(code, goal)
        {
            self.trace(code, next);
        }
        self.cache.patch(patch, address);
        address
    }

    /// Emits what stands between a branch and the original instruction that it leads to, and returns that.
    fn begin(&mut self, code: &mut dyn Code, goal: Goal) -> Option<u64> {
        match goal {
            Goal::Code(address) => Some(address),
            Goal::Version { address, version: MAX_VERSIONS } => {
                self.abandon_translations();
                Some(address)
            }
            Goal::Version { address, version } => self.stretch(code, address, version),
            Goal::Edge { from, to, kind } => {
                let edge = self.graph.find_or_add(code, from, to, kind);
                let dead = self.dead_for_probe(code, edge);
                self.take_edge(edge, dead);
                Some(to)
            }
            Goal::Callee { address, carrier } => {
                self.callees.insert((address, carrier), self.cache.here());
                self.cache.code().store(RSP, 0, carrier);
                Some(address)
            }
            Goal::SoleCallee { address, return_address } => {
                self.cache.code().advance(Width::Qword, RSP, 8);
                self.push_constant(return_address);
                Some(address)
            }
            Goal::CallDispatch { from, return_address } => self.call_dispatch(code, from, return_address),
            Goal::Destination { from, kind, rank } => self.guess_destination(code, from, kind, rank),
            Goal::Return { address, rank } => {
                // The target may name an exit that is out of date.
                let is_known = rank < self.graph.returns_to(address).len();
                is_known.then(|| self.guess_return(code, address, rank))
            }
        }
    }

    /// Points a branch at a stub that asks for `goal` when a run gets there.
    pub(crate) fn link_later(&mut self, patch: Patch, goal: Goal) {
        let mut out = self.cache.stubs();
        let stub = out.here();
        out.set_cell(Cell::EXIT, self.exits.len() as u32);
        out.jump_through(Cell::LINK_ENTRY);
        self.cache.patch(patch, stub);
        self.exits.push((patch, goal));
    }

    /// Has `goal` emitted before the target goes on.
    pub(crate) fn link_soon(&mut self, patch: Patch, goal: Goal, weight: f32) {
        self.work.push((weight.to_bits(), Work::Exit(self.exits.len())));
        self.link_later(patch, goal);
    }

    /// Has landings for `edges` emitted before the target goes on.
    pub(crate) fn land_soon(&mut self, edges: &[EdgeId]) {
        for &edge in edges {
            self.work.push((self.graph.edges[edge].weight.to_bits(), Work::Landing(edge)));
        }
    }

    pub(crate) fn jump_to_stub(&mut self, goal: Goal) {
        let patch = self.cache.code().jump(0);
        self.link_later(patch, goal);
    }
}
