//! The transition cache: a flat table from a state and a token to the next state and the edges on the way.
//!
//! A hit only bumps the transition's own counter. Counters become edge counts once per trace.

use hashbrown::HashMap;

use crate::EdgeId;
use crate::flow::State;
use crate::hits::Hits;
use crate::token::Token;

/// When the cache holds this many transitions or states, it is emptied and refills with those in use.
const CAPACITY: usize = 1 << 19;
/// Collisions cost a mispredicted branch, so the table is kept sparse.
const MIN_SLOTS_PER_TRANSITION: usize = 4;
const FIRST_SLOTS: usize = 128;

/// A state's index times an odd number, so that it needs no further hashing: the step from one state to
/// the next, which nothing can overlap, is then an add, a mask and a load.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StateId(u32);

impl StateId {
    /// [`State::LOST`], which has no transitions but the one for a PSB.
    pub const LOST: Self = Self(0);
    const FACTOR: u32 = 0x9e37_79b1;
    const INVERSE: u32 = 0x0e8b_2f51;

    fn new(index: usize) -> Self {
        const { assert!(Self::FACTOR.wrapping_mul(Self::INVERSE) == 1) };
        Self((index as u32).wrapping_mul(Self::FACTOR))
    }

    fn index(self) -> usize {
        self.0.wrapping_mul(Self::INVERSE) as usize
    }
}

#[derive(Clone, Copy)]
struct Slot {
    next: StateId,
    transition: u32,
}

const EMPTY: Slot = Slot { next: StateId::LOST, transition: u32::MAX };

struct Transition {
    token: Token,
    from: StateId,
    /// Hits since the last [`Transitions::settle`].
    count: u32,
    first_edge: u32,
    edges: u32,
}

pub struct Transitions {
    slots: Vec<Slot>,
    transitions: Vec<Transition>,
    edges: Vec<EdgeId>,
    /// The first `touched_len` are the transitions whose count is not 0. One more always fits.
    touched: Vec<u32>,
    touched_len: usize,
    states: Vec<State>,
    state_ids: HashMap<State, StateId>,
}

/// The cache, borrowed in a form that stays in registers.
pub struct Lookup<'a> {
    slots: &'a [Slot],
    transitions: &'a mut [Transition],
    touched: &'a mut [u32],
    touched_len: usize,
    saved_touched_len: &'a mut usize,
}

#[inline(always)]
fn home(from: StateId, token: Token) -> usize {
    let hash = (token.bits().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32;
    from.0.wrapping_add(hash) as usize
}

impl Lookup<'_> {
    /// Counts the transition and returns where it leads, if it is known.
    #[inline(always)]
    pub fn follow(&mut self, from: StateId, token: Token) -> Option<StateId> {
        let mut index = home(from, token);
        loop {
            let slot = *self.slots.get(index & (self.slots.len() - 1))?;
            let transition = self.transitions.get_mut(slot.transition as usize)?;
            if transition.token == token && transition.from == from {
                // Written always and kept only on the first hit: a branch here would be unpredictable.
                *self.touched.get_mut(self.touched_len)? = slot.transition;
                self.touched_len += usize::from(transition.count == 0);
                transition.count += 1;
                return Some(slot.next);
            }
            std::hint::cold_path();
            index += 1;
        }
    }
}

impl Drop for Lookup<'_> {
    fn drop(&mut self) {
        *self.saved_touched_len = self.touched_len;
    }
}

impl Transitions {
    pub fn new() -> Self {
        let room = FIRST_SLOTS / MIN_SLOTS_PER_TRANSITION;
        let mut cache = Self {
            slots: vec![EMPTY; FIRST_SLOTS],
            transitions: Vec::with_capacity(room),
            edges: Vec::with_capacity(room),
            touched: vec![0; room + 1],
            touched_len: 0,
            states: Vec::with_capacity(room),
            state_ids: HashMap::with_capacity(room / 2),
        };
        cache.state_id(State::LOST);
        cache
    }

    #[inline(always)]
    pub fn lookup(&mut self) -> Lookup<'_> {
        Lookup {
            slots: &self.slots,
            transitions: &mut self.transitions,
            touched: &mut self.touched,
            touched_len: self.touched_len,
            saved_touched_len: &mut self.touched_len,
        }
    }

    pub fn is_full(&self) -> bool {
        self.transitions.len().max(self.states.len()) >= CAPACITY
    }

    pub fn state(&self, id: StateId) -> State {
        self.states[id.index()]
    }

    pub fn state_id(&mut self, state: State) -> StateId {
        *self.state_ids.entry(state).or_insert_with(|| {
            self.states.push(state);
            StateId::new(self.states.len() - 1)
        })
    }

    /// Adds a transition that [`Lookup::follow`] did not know, with one hit.
    pub fn insert(&mut self, from: StateId, token: Token, next: StateId, edges: &[EdgeId]) {
        if self.transitions.len() * MIN_SLOTS_PER_TRANSITION >= self.slots.len() {
            self.grow();
        }
        let transition = self.transitions.len() as u32;
        let first_edge = self.edges.len() as u32;
        self.transitions.push(Transition { token, from, count: 1, first_edge, edges: edges.len() as u32 });
        self.edges.extend_from_slice(edges);
        self.place(Slot { next, transition });
        self.touched[self.touched_len] = transition;
        self.touched_len += 1;
    }

    fn place(&mut self, slot: Slot) {
        let transition = &self.transitions[slot.transition as usize];
        let mask = self.slots.len() - 1;
        let mut index = home(transition.from, transition.token);
        while self.slots[index & mask].transition != EMPTY.transition {
            index += 1;
        }
        self.slots[index & mask] = slot;
    }

    fn grow(&mut self) {
        let slots = vec![EMPTY; self.slots.len() * 4];
        self.touched.resize(slots.len() / MIN_SLOTS_PER_TRANSITION + 1, 0);
        // Oldest first: those tend to be the busiest, and the first to be placed never has to be searched for.
        let mut by_age = vec![EMPTY; self.transitions.len()];
        for slot in std::mem::replace(&mut self.slots, slots) {
            if let Some(place) = by_age.get_mut(slot.transition as usize) {
                *place = slot;
            }
        }
        by_age.into_iter().for_each(|slot| self.place(slot));
    }

    /// Moves the counts of transitions to their edges.
    pub fn settle(&mut self, hits: &mut Hits) {
        let touched = &self.touched[..std::mem::take(&mut self.touched_len)];
        hits.add_all(touched.iter().map(|&index| {
            let transition = &mut self.transitions[index as usize];
            let edges = &self.edges[transition.first_edge as usize..][..transition.edges as usize];
            (edges, std::mem::take(&mut transition.count))
        }));
    }
}
