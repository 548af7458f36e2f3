//! The control-flow graph of the code that traces have reached, and the numbering of its edges.

use std::ops::Range;

use hashbrown::HashMap;

use crate::walk::{Stop, Walker};
use crate::{Code, ErrorKind};

/// Entry points, edges, pages and remembered calls that one graph may hold in all.
const CAPACITY: usize = 1 << 21;

/// Numbers edges from 0, in the order in which a decoder first meets them.
pub type EdgeId = u32;
pub type BranchId = u32;

/// A place where decoding waits for a packet.
pub struct Branch {
    pub address: u64,
    pub stop: Stop,
    /// For a conditional branch, the two ways out, once seen.
    links: [Option<Link>; 2],
}

/// A way out of a branch.
#[derive(Clone, Copy)]
pub struct Link {
    /// `None` if the destination is not traced code.
    pub edge: Option<EdgeId>,
    pub next: BranchId,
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
            entries: HashMap::new(),
            branches: Vec::new(),
            branch_ids: HashMap::new(),
            indirect_links: HashMap::new(),
            edges: Vec::new(),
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
            self.branches.push(Branch { address: at, stop, links: [None; 2] });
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

    /// Leaves a conditional branch for `to`, which is its target if `taken`.
    #[inline]
    pub fn follow_conditional(
        &mut self,
        from: BranchId,
        taken: bool,
        to: u64,
        code: &mut dyn Code,
    ) -> Result<Link, ErrorKind> {
        let way = usize::from(taken);
        let branch = self.branch(from);
        // A branch to the next instruction has one edge, not two.
        let twin = || branch.links[1 - way].filter(|_| branch.stop == Stop::Conditional([to, to]));
        if let Some(link) = branch.links[way].or_else(twin) {
            return Ok(link);
        }
        let link = self.new_link(from, to, code)?;
        self.branches[from as usize].links[way] = Some(link);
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
        if link.edge.is_some() {
            self.indirect_links.insert((from, to), link);
        }
        Ok(link)
    }

    fn new_link(&mut self, from: BranchId, to: u64, code: &mut dyn Code) -> Result<Link, ErrorKind> {
        self.check_room()?;
        let next = self.branch_after(to, code)?;
        let landing = self.branch(next);
        if landing.address == to && matches!(landing.stop, Stop::Outside | Stop::NoCode) {
            return Ok(Link { edge: None, next });
        }
        self.edges.push((self.branch(from).address, to));
        Ok(Link { edge: Some((self.edges.len() - 1) as EdgeId), next })
    }
}
