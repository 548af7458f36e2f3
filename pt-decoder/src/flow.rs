//! The meaning of packets: how each one moves execution through the graph.
//!
//! Without return compression the outcome of a packet depends on a small [`State`] and nothing else,
//! which is what lets the transition cache remember it.

use crate::graph::{BranchId, EdgeId, Graph, Link};
use crate::packet::{Ip, Packet, Tnt};
use crate::walk::Stop;
use crate::{Code, ErrorKind};

/// The CPU compresses a return only if its call is among the last 64. This leaves a wide margin.
const CALL_STACK_LIMIT: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Position {
    /// Nothing can be trusted before the next PSB.
    Lost,
    Off,
    /// Running towards this branch.
    Before(BranchId),
    /// The same, on the word of a FUP that errata BDM70 and APL12 also send while tracing is off.
    ProbablyBefore(BranchId),
    /// An asynchronous event has stopped execution; a TIP or TIP.PGD says what became of it.
    Interrupted,
    Overflowed,
}

/// What the next FUP means.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum FupRole {
    Interrupt,
    /// It only gives the address of the packet before it.
    Annotation,
    /// Inside PSB+, before any FUP: one would say that tracing is on, and where.
    PsbStatus,
    /// Inside PSB+, after its FUP.
    PsbDone,
}

/// All that the packets so far mean for the packets to come.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct State {
    /// Without its low 16 bits, which every IP replaces. That makes far fewer distinct states.
    last_ip: u64,
    /// Results that came ahead of the deferred TIP that `position` waits for.
    pending: Tnt,
    position: Position,
    fup_role: FupRole,
    is_64_bit: bool,
}

impl State {
    pub const LOST: Self = Self {
        last_ip: 0,
        pending: Tnt::EMPTY,
        position: Position::Lost,
        fup_role: FupRole::Interrupt,
        is_64_bit: true,
    };

    pub fn is_lost(&self) -> bool {
        self.position == Position::Lost
    }

    pub fn branch(&self) -> Option<BranchId> {
        match self.position {
            Position::Before(branch) | Position::ProbablyBefore(branch) => Some(branch),
            _ => None,
        }
    }

    fn in_psb(&self) -> bool {
        matches!(self.fup_role, FupRole::PsbStatus | FupRole::PsbDone)
    }
}

/// Whether [`Flow::step`] would do anything with the packet.
#[inline(always)]
pub fn affects_flow(packet: Packet) -> bool {
    use Packet::*;
    match packet {
        Pad | Cbr | Tsc | Tma | Mtc | Cyc | Pip | Vmcs | Mnt | Mwait | Pwre | Pwrx | Evd | Bbp | Bip => false,
        Bep { owns_fup } | Ptw { owns_fup } | ExStop { owns_fup } | Cfe { owns_fup } | Trig { owns_fup } => {
            owns_fup
        }
        _ => true,
    }
}

/// A state and all that it needs to move on.
pub struct Flow<'a> {
    pub state: State,
    pub graph: &'a mut Graph,
    pub code: &'a mut dyn Code,
    /// Return addresses, if returns are compressed.
    pub call_stack: Option<&'a mut Vec<u64>>,
    /// Receives each edge as it is taken.
    pub edges: &'a mut Vec<EdgeId>,
}

impl Flow<'_> {
    /// Applies one packet. After an error the state is lost, unless the packet itself gave a new position.
    #[inline(always)]
    pub fn step(&mut self, packet: Packet) -> Result<(), ErrorKind> {
        match self.try_step(packet) {
            Ok(None) => Ok(()),
            Ok(Some(survived)) => Err(survived),
            Err(fatal) => {
                self.state = State::LOST;
                Err(fatal)
            }
        }
    }

    #[inline(always)]
    fn try_step(&mut self, packet: Packet) -> Result<Option<ErrorKind>, ErrorKind> {
        let in_psb = self.state.in_psb();
        match packet {
            Packet::Psb => self.psb(),
            Packet::PsbEnd if in_psb => self.psb_end()?,
            Packet::Ovf => self.restart(Position::Overflowed),
            Packet::Fup(ip) => return self.fup(ip),
            Packet::ModeExec { is_64_bit } => {
                self.state.is_64_bit = is_64_bit;
                // With event tracing on, a change of the interrupt flag is a MODE.Exec and a FUP.
                self.claim_fup(self.state.branch().is_some());
            }
            // The FUP of an abort is an interrupt like any other: a TIP or TIP.PGD follows it.
            Packet::ModeTsx { aborted } => self.claim_fup(!aborted && self.state.branch().is_some()),
            Packet::Bep { owns_fup }
            | Packet::Ptw { owns_fup }
            | Packet::ExStop { owns_fup }
            | Packet::Cfe { owns_fup }
            | Packet::Trig { owns_fup } => self.claim_fup(owns_fup),
            _ if !affects_flow(packet) => {}
            Packet::ShortTnt(results) | Packet::LongTnt(results) if !in_psb => self.tnt(results)?,
            Packet::Tip(ip) if !in_psb => self.tip(ip)?,
            Packet::TipPge(ip) if !in_psb => self.enable(ip)?,
            Packet::TipPgd(ip) if !in_psb => self.disable(ip)?,
            Packet::TraceStop => self.state.position = Position::Off,
            _ => return Err(ErrorKind::UnexpectedPacket),
        }
        Ok(None)
    }

    fn psb(&mut self) {
        if self.state.is_lost() {
            self.restart(Position::Off);
        }
        self.state.last_ip = 0;
        self.state.fup_role = FupRole::PsbStatus;
    }

    fn psb_end(&mut self) -> Result<(), ErrorKind> {
        if self.state.fup_role == FupRole::PsbStatus {
            self.state.position = Position::Off;
            self.state.pending = Tnt::EMPTY;
        }
        self.state.fup_role = FupRole::Interrupt;
        // The mode may come after the FUP.
        match self.state.branch().filter(|_| !self.state.is_64_bit) {
            Some(branch) => Err(ErrorKind::Not64Bit(self.graph.branch(branch).address)),
            None => Ok(()),
        }
    }

    fn restart(&mut self, position: Position) {
        self.state = State { position, is_64_bit: self.state.is_64_bit, ..State::LOST };
        if let Some(stack) = &mut self.call_stack {
            stack.clear();
        }
    }

    fn claim_fup(&mut self, claims: bool) {
        if claims && !self.state.in_psb() {
            self.state.fup_role = FupRole::Annotation;
        }
    }

    fn expand(&mut self, ip: Ip) -> Option<u64> {
        let address = ip.expand(self.state.last_ip)?;
        self.state.last_ip = address & !0xffff;
        Some(address)
    }

    /// The address in a TIP or TIP.PGE.
    fn destination(&mut self, ip: Ip) -> Result<u64, ErrorKind> {
        self.state.fup_role = FupRole::Interrupt;
        self.expand(ip).ok_or(ErrorKind::UnexpectedPacket)
    }

    fn tnt(&mut self, results: Tnt) -> Result<(), ErrorKind> {
        match self.state.branch() {
            Some(branch) => {
                self.state.pending = self.state.pending.then(results).ok_or_else(|| self.mismatch(branch))?;
                self.run(branch)
            }
            // Erratum SKD010: the FUP after an overflow can be missing. The next TIP gives a position.
            None if self.state.position == Position::Overflowed => Ok(()),
            None => Err(ErrorKind::UnexpectedPacket),
        }
    }

    /// Spends the pending results, starting at `branch`, until they run out or a TIP is needed.
    fn run(&mut self, mut branch: BranchId) -> Result<(), ErrorKind> {
        let results = self.state.pending;
        let mut left = results.len();
        while left > 0 {
            let taken = results.0 >> (left - 1) & 1 == 1;
            if self.call_stack.is_none()
                && let Some((edge, next)) = self.graph.known_conditional(branch, taken)
            {
                self.edges.push(edge);
                (branch, left) = (next, left - 1);
                continue;
            }
            let (link, to) = match self.graph.branch(branch).stop {
                Stop::Conditional(ways) => {
                    (self.graph.follow_conditional(branch, ways, taken, self.code)?, ways[usize::from(taken)])
                }
                // The TIP of a return is never deferred, so this result is the return itself.
                Stop::Return => {
                    let Some(stack) = &mut self.call_stack else {
                        return Err(ErrorKind::CompressedReturn(self.graph.branch(branch).address));
                    };
                    let to = stack.pop().filter(|_| taken);
                    let to = to.ok_or_else(|| self.mismatch(branch))?;
                    (self.graph.follow_indirect(branch, to, self.code)?, to)
                }
                Stop::IndirectJump | Stop::IndirectCall { .. } | Stop::Far => break,
                Stop::DeadEnd | Stop::Outside | Stop::NoCode => return Err(self.mismatch(branch)),
            };
            branch = self.take(link, to);
            left -= 1;
        }
        self.state.pending = results.newest(left);
        self.state.position = Position::Before(branch);
        Ok(())
    }

    fn tip(&mut self, ip: Ip) -> Result<(), ErrorKind> {
        let to = self.destination(ip)?;
        let next = match self.state.branch() {
            Some(branch) => self.resolve(branch, to)?,
            None if self.state.position == Position::Off => return Err(ErrorKind::UnexpectedPacket),
            None => self.enter(to)?,
        };
        self.run(next)
    }

    fn resolve(&mut self, branch: BranchId, to: u64) -> Result<BranchId, ErrorKind> {
        match (self.graph.branch(branch).stop, &mut self.call_stack) {
            (Stop::Far, _) => return self.enter(to),
            (Stop::IndirectCall { returns_to }, Some(stack)) => stack.push(returns_to),
            (Stop::Return, Some(stack)) => drop(stack.pop()),
            (Stop::IndirectJump | Stop::IndirectCall { .. } | Stop::Return, _) => {}
            _ => return Err(self.mismatch(branch)),
        }
        let link = self.graph.follow_indirect(branch, to, self.code)?;
        Ok(self.take(link, to))
    }

    fn enable(&mut self, ip: Ip) -> Result<(), ErrorKind> {
        let to = self.destination(ip)?;
        match self.state.position {
            Position::Before(_) | Position::Interrupted => return Err(ErrorKind::UnexpectedPacket),
            Position::ProbablyBefore(branch) => drop(self.stop_at(to, branch)?),
            _ => {}
        }
        self.state.position = Position::Before(self.enter(to)?);
        Ok(())
    }

    /// Any branch can end tracing and none makes an edge by it, so there is no need to find which one did.
    /// That also covers erratum SKL014, a TIP.PGD that lacks its IP, and APL11, a stray one after OVF.
    fn disable(&mut self, ip: Ip) -> Result<(), ErrorKind> {
        self.expand(ip);
        match self.state.branch() {
            Some(branch) if !self.state.pending.is_empty() => return Err(self.mismatch(branch)),
            Some(branch) if self.graph.branch(branch).stop == Stop::Return => {
                self.call_stack.as_mut().and_then(|stack| stack.pop());
            }
            None if self.state.position == Position::Off => return Err(ErrorKind::UnexpectedPacket),
            _ => {}
        }
        self.state.position = Position::Off;
        self.state.fup_role = FupRole::Interrupt;
        Ok(())
    }

    /// Returns, inside `Ok`, an error that decoding survives because the FUP says where execution really is.
    fn fup(&mut self, ip: Ip) -> Result<Option<ErrorKind>, ErrorKind> {
        let at = self.expand(ip);
        let role = self.state.fup_role;
        self.state.fup_role = if self.state.in_psb() { FupRole::PsbDone } else { FupRole::Interrupt };
        let resumes = role == FupRole::PsbStatus || self.state.position == Position::Overflowed;
        if role == FupRole::Annotation && !resumes {
            return Ok(None);
        }
        let at = at.ok_or(ErrorKind::UnexpectedPacket)?;
        let mismatch = match self.state.branch() {
            Some(_) if role == FupRole::PsbDone => return Err(ErrorKind::UnexpectedPacket),
            Some(expected) => {
                let was_sure = self.state.position == Position::Before(expected);
                self.stop_at(at, expected)?.filter(|_| was_sure || !resumes)
            }
            None if resumes => None,
            None => return Err(ErrorKind::UnexpectedPacket),
        };
        self.state.position =
            if resumes { Position::ProbablyBefore(self.enter(at)?) } else { Position::Interrupted };
        Ok(mismatch)
    }

    /// Checks that `at` lies on the way to `expected`, and takes back the calls that had not run yet.
    fn stop_at(&mut self, at: u64, expected: BranchId) -> Result<Option<ErrorKind>, ErrorKind> {
        let fits = self.graph.branch_after(at, self.code)? == expected && self.state.pending.is_empty();
        self.state.pending = Tnt::EMPTY;
        if let Some(stack) = &mut self.call_stack {
            let kept = if fits { stack.len().saturating_sub(self.graph.calls_after(at).len()) } else { 0 };
            stack.truncate(kept);
        }
        Ok((!fits).then(|| self.mismatch(expected)))
    }

    /// Goes to `address` without an edge.
    fn enter(&mut self, address: u64) -> Result<BranchId, ErrorKind> {
        if !self.state.is_64_bit {
            return Err(ErrorKind::Not64Bit(address));
        }
        let next = self.graph.branch_after(address, self.code)?;
        Ok(self.take(Link::without_edge(next), address))
    }

    #[inline]
    fn take(&mut self, link: Link, to: u64) -> BranchId {
        if let Some(edge) = link.edge() {
            self.edges.push(edge);
        }
        if let Some(stack) = &mut self.call_stack {
            stack.extend_from_slice(self.graph.calls_after(to));
            if stack.len() > CALL_STACK_LIMIT {
                stack.drain(..stack.len() - CALL_STACK_LIMIT / 2);
            }
        }
        link.next
    }

    fn mismatch(&self, branch: BranchId) -> ErrorKind {
        let branch = self.graph.branch(branch);
        match branch.stop {
            Stop::NoCode => ErrorKind::NoCode(branch.address),
            _ => ErrorKind::Mismatch(branch.address),
        }
    }
}
