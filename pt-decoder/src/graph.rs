//! The control-flow graph of the code that traces have reached, and the numbering of its edges.

use std::ops::Range;

use hashbrown::HashMap;

use crate::walk::{Stop, Walker};
use crate::{Code, ErrorKind};

/// Entry points, edges, pages and remembered calls that one graph may hold in all.
const CAPACITY: usize = 1 << 21;
/// Even a small program needs this much, so growing up to it would be wasted work.
const FIRST_CAPACITY: usize = 800;

/// Numbers edges from 0, in the order in which a decoder first meets them.
pub type EdgeId = u32;
pub type BranchId = u32;

/// A place where decoding waits for a packet.
pub struct Branch {
    pub address: u64,
    pub stop: Stop,
}

/// A way out of a branch.
#[derive(Clone, Copy)]
pub struct Link {
    /// [`NO_EDGE`] if the destination is not traced code.
    edge: EdgeId,
    pub next: BranchId,
}

const NO_EDGE: EdgeId = EdgeId::MAX;

impl Link {
    pub fn without_edge(next: BranchId) -> Self {
        Self { edge: NO_EDGE, next }
    }

    pub fn edge(self) -> Option<EdgeId> {
        (self.edge != NO_EDGE).then_some(self.edge)
    }
}

/// What follows from starting at some address.
#[derive(Clone, Copy)]
struct Entry {
    branch: BranchId,
    first_call: u32,
    calls: u32,
}

pub struct Graph {
    walker: Walker,
    keeps_calls: bool,
    entries: HashMap<u64, Entry>,
    branches: Vec<Branch>,
    /// For each branch, its ways out when not taken and when taken, once they have made an edge.
    conditional_links: Vec<[Link; 2]>,
    branch_ids: HashMap<u64, BranchId>,
    indirect_links: HashMap<(BranchId, u64), Link>,
    edges: Vec<(u64, u64)>,
    return_addresses: Vec<u64>,
}

impl Graph {
    pub fn new(filter: Vec<Range<u64>>, keeps_calls: bool) -> Self {
        Self {
            walker: Walker::new(filter),
            keeps_calls,
            entries: HashMap::with_capacity(FIRST_CAPACITY),
            branches: Vec::with_capacity(FIRST_CAPACITY),
            conditional_links: Vec::with_capacity(FIRST_CAPACITY),
            branch_ids: HashMap::with_capacity(FIRST_CAPACITY),
            indirect_links: HashMap::new(),
            edges: Vec::with_capacity(FIRST_CAPACITY),
            return_addresses: Vec::new(),
        }
    }

    pub fn filter(&self) -> &[Range<u64>] {
        self.walker.filter()
    }

    pub fn depends_on(&self, range: &Range<u64>) -> bool {
        self.walker.has_read(range)
    }

    pub fn is_half_full(&self) -> bool {
        self.size() > CAPACITY / 2
    }

    fn size(&self) -> usize {
        self.entries.len() + self.edges.len() + self.return_addresses.len() + self.walker.pages_read()
    }

    fn check_room(&self) -> Result<(), ErrorKind> {
        if self.size() < CAPACITY { Ok(()) } else { Err(ErrorKind::TooMuchCode) }
    }

    pub fn edges(&self) -> &[(u64, u64)] {
        &self.edges
    }

    pub fn branch(&self, id: BranchId) -> &Branch {
        &self.branches[id as usize]
    }

    /// The first branch that execution from `address` reaches.
    pub fn branch_after(&mut self, address: u64, code: &mut dyn Code) -> Result<BranchId, ErrorKind> {
        if let Some(entry) = self.entries.get(&address) {
            return Ok(entry.branch);
        }
        self.check_room()?;
        let first_call = self.return_addresses.len();
        let (at, stop) = self.walker.walk(address, code, |return_address| {
            if self.keeps_calls && self.return_addresses.len() < CAPACITY {
                self.return_addresses.push(return_address);
            }
        });
        let branch = *self.branch_ids.entry(at).or_insert_with(|| {
            self.branches.push(Branch { address: at, stop });
            self.conditional_links.push([Link::without_edge(0); 2]);
            (self.branches.len() - 1) as BranchId
        });
        let calls = (self.return_addresses.len() - first_call) as u32;
        self.entries.insert(address, Entry { branch, first_call: first_call as u32, calls });
        Ok(branch)
    }

    /// The return addresses of the direct calls between `address` and [`Self::branch_after`] it.
    pub fn calls_after(&self, address: u64) -> &[u64] {
        self.entries
            .get(&address)
            .map_or(&[], |entry| &self.return_addresses[entry.first_call as usize..][..entry.calls as usize])
    }

    /// The edge and the next branch, if `from` is a conditional branch that has gone that way before.
    #[inline]
    pub fn known_conditional(&self, from: BranchId, taken: bool) -> Option<(EdgeId, BranchId)> {
        let link = self.conditional_links[from as usize][usize::from(taken)];
        Some((link.edge()?, link.next))
    }

    /// Leaves a conditional branch that goes to `ways[0]` when not taken and to `ways[1]` when taken.
    pub fn follow_conditional(
        &mut self,
        from: BranchId,
        ways: [u64; 2],
        taken: bool,
        code: &mut dyn Code,
    ) -> Result<Link, ErrorKind> {
        if let Some((edge, next)) = self.known_conditional(from, taken) {
            return Ok(Link { edge, next });
        }
        let link = self.new_link(from, ways[usize::from(taken)], code)?;
        let links = &mut self.conditional_links[from as usize];
        links[usize::from(taken)] = link;
        // A branch to the next instruction has one edge, not two.
        if ways[0] == ways[1] {
            *links = [link; 2];
        }
        Ok(link)
    }

    /// Leaves an indirect branch or a return for `to`.
    pub fn follow_indirect(
        &mut self,
        from: BranchId,
        to: u64,
        code: &mut dyn Code,
    ) -> Result<Link, ErrorKind> {
        if let Some(&link) = self.indirect_links.get(&(from, to)) {
            return Ok(link);
        }
        let link = self.new_link(from, to, code)?;
        if link.edge().is_some() {
            self.indirect_links.insert((from, to), link);
        }
        Ok(link)
    }

    fn new_link(&mut self, from: BranchId, to: u64, code: &mut dyn Code) -> Result<Link, ErrorKind> {
        self.check_room()?;
        let next = self.branch_after(to, code)?;
        let landing = self.branch(next);
        if landing.address == to && matches!(landing.stop, Stop::Outside | Stop::NoCode) {
            return Ok(Link::without_edge(next));
        }
        self.edges.push((self.branch(from).address, to));
        Ok(Link { edge: (self.edges.len() - 1) as EdgeId, next })
    }
}
