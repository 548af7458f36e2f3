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
const FIRST_SLOTS: usize = 256;
/// Up to this size the table grows fourfold, to move its slots less often.
const SMALL_SLOTS: usize = 4096;

/// A state id and a transition index each fit in this many bits, so that a slot takes 16 bytes.
const FIELD_BITS: u32 = 20;
const FIELD_MASK: u64 = (1 << FIELD_BITS) - 1;
const SLOT_SIZE_BITS: u32 = size_of::<Slot>().ilog2();

/// A state's index times an odd number, so that it needs no further hashing, and scaled to a byte offset in
/// the table. The step from one state to the next, which nothing can overlap, is an xor, a mask and a load.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StateId(u64);

impl StateId {
    /// [`State::LOST`], which has no transition but the one for a PSB.
    pub const LOST: Self = Self(0);
    const FACTOR: u64 = 0x9_e377;
    const INVERSE: u64 = 0x3e647;
    const MASK: u64 = FIELD_MASK << SLOT_SIZE_BITS;

    fn new(index: usize) -> Self {
        const { assert!((Self::FACTOR * Self::INVERSE) & FIELD_MASK == 1) };
        Self((index as u64 * Self::FACTOR) << SLOT_SIZE_BITS & Self::MASK)
    }

    fn index(self) -> usize {
        ((self.0 * Self::INVERSE) >> SLOT_SIZE_BITS & FIELD_MASK) as usize
    }
}

/// All zeros if empty; no token is 0.
#[derive(Clone, Copy, Default)]
#[repr(align(16))]
struct Slot {
    token: u64,
    /// From the low bits up: the next state, the state that it starts from, the transition's index.
    fields: u64,
}

impl Slot {
    const TRANSITION_SHIFT: u32 = u64::BITS - FIELD_BITS;

    fn new(from: StateId, token: Token, next: StateId, transition: usize) -> Self {
        let fields = (transition as u64) << Self::TRANSITION_SHIFT | from.0 << FIELD_BITS | next.0;
        Self { token: token.bits(), fields }
    }

    fn is_for(self, from: StateId, token: Token) -> bool {
        self.token == token.bits() && self.start() == from
    }

    fn next(self) -> StateId {
        StateId(self.fields & StateId::MASK)
    }

    fn start(self) -> StateId {
        StateId(self.fields >> FIELD_BITS & StateId::MASK)
    }

    fn transition(self) -> usize {
        (self.fields >> Self::TRANSITION_SHIFT) as usize
    }
}

struct Transition {
    /// Hits since the last [`Transitions::settle`]. Without edges it is never settled, and may wrap.
    count: u32,
    /// Where its edges start in [`Transitions::edges`], above [`EDGE_COUNT_BITS`] that say how many.
    edges: u32,
}

/// A token has at most 63 results that waited for its TIP, and 48 of its own.
const EDGE_COUNT_BITS: u32 = 7;
const EDGE_CAPACITY: usize = 1 << 22;

pub struct Transitions {
    slots: Vec<Slot>,
    transitions: Vec<Transition>,
    edges: Vec<EdgeId>,
    /// The first `touched_len` are the transitions whose count has risen from 0. One more always fits.
    touched: Vec<u32>,
    touched_len: usize,
    states: Vec<State>,
    /// For each branch, the first state that waited at it, or `LOST`. Most have only one, found without hashing.
    first_states: Vec<StateId>,
    other_states: HashMap<State, StateId>,
}

/// The cache, borrowed in a form that stays in registers.
pub struct Lookup<'a> {
    slots: &'a mut [Slot],
    transitions: &'a mut [Transition],
    touched: &'a mut [u32],
    touched_len: usize,
    saved_touched_len: &'a mut usize,
}

/// The first slot to try in a table of `mask + 1`.
#[inline(always)]
fn home(from: StateId, token: u64, mask: usize) -> usize {
    let hash = token.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 39;
    ((from.0 ^ hash) as usize & mask << SLOT_SIZE_BITS) >> SLOT_SIZE_BITS
}

impl Lookup<'_> {
    /// Counts the transition and returns where it leads, if it is known.
    #[inline(always)]
    pub fn follow(&mut self, from: StateId, token: Token) -> Option<StateId> {
        let mask = self.slots.len().checked_sub(1)?;
        let home = home(from, token.bits(), mask);
        let mut slot = *self.slots.get(home)?;
        if !slot.is_for(from, token) {
            std::hint::cold_path();
            let mut index = home;
            while !slot.is_for(from, token) {
                if slot.token == 0 {
                    return None;
                }
                index = (index + 1) & mask;
                slot = self.slots[index];
            }
            // The last one used is the likeliest next, so it gets the slot that is tried first.
            self.slots.swap(home, index);
        }
        let transition = self.transitions.get_mut(slot.transition())?;
        // Written always and kept only on the first hit: a branch here would be unpredictable.
        *self.touched.get_mut(self.touched_len)? = slot.transition() as u32;
        self.touched_len += usize::from(transition.count == 0);
        transition.count = transition.count.wrapping_add(1);
        Some(slot.next())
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
            slots: vec![Slot::default(); FIRST_SLOTS],
            transitions: Vec::with_capacity(room),
            edges: Vec::with_capacity(room),
            touched: vec![0; room + 1],
            touched_len: 0,
            states: Vec::with_capacity(room),
            first_states: Vec::new(),
            other_states: HashMap::new(),
        };
        cache.state_id(State::LOST);
        cache
    }

    #[inline(always)]
    pub fn lookup(&mut self) -> Lookup<'_> {
        Lookup {
            slots: &mut self.slots,
            transitions: &mut self.transitions,
            touched: &mut self.touched,
            touched_len: self.touched_len,
            saved_touched_len: &mut self.touched_len,
        }
    }

    pub fn is_full(&self) -> bool {
        self.transitions.len().max(self.states.len()) >= CAPACITY || self.edges.len() >= EDGE_CAPACITY
    }

    pub fn state(&self, id: StateId) -> State {
        self.states[id.index()]
    }

    #[inline]
    pub fn state_id(&mut self, state: State) -> StateId {
        if let Some(branch) = state.branch().map(|branch| branch as usize) {
            if self.first_states.len() <= branch {
                self.first_states.resize((branch + 1).next_multiple_of(256), StateId::LOST);
            }
            let first = &mut self.first_states[branch];
            if *first == StateId::LOST {
                *first = StateId::new(self.states.len());
                self.states.push(state);
            }
            if self.states[first.index()] == state {
                return *first;
            }
        }
        *self.other_states.entry(state).or_insert_with(|| {
            self.states.push(state);
            StateId::new(self.states.len() - 1)
        })
    }

    /// Adds a transition that [`Lookup::follow`] did not know, with one hit.
    pub fn insert(&mut self, from: StateId, token: Token, next: StateId, edges: &[EdgeId]) {
        if self.transitions.len() * MIN_SLOTS_PER_TRANSITION >= self.slots.len() {
            self.grow();
        }
        let index = self.transitions.len();
        let place = (self.edges.len() << EDGE_COUNT_BITS | edges.len()) as u32;
        self.transitions.push(Transition { count: 1, edges: place });
        self.edges.extend_from_slice(edges);
        self.place(Slot::new(from, token, next, index));
        self.touched[self.touched_len] = index as u32;
        // One without edges needs no settling. Left out now, it keeps its count and so is not listed later.
        self.touched_len += usize::from(!edges.is_empty());
    }

    fn place(&mut self, slot: Slot) {
        let mask = self.slots.len() - 1;
        let mut index = home(slot.start(), slot.token, mask);
        while self.slots[index & mask].token != 0 {
            index += 1;
        }
        self.slots[index & mask] = slot;
    }

    fn grow(&mut self) {
        let factor = if self.slots.len() < SMALL_SLOTS { 4 } else { 2 };
        let slots = vec![Slot::default(); self.slots.len() * factor];
        self.touched.resize(slots.len() / MIN_SLOTS_PER_TRANSITION + 1, 0);
        for slot in std::mem::replace(&mut self.slots, slots) {
            if slot.token != 0 {
                self.place(slot);
            }
        }
    }

    /// Moves the counts of transitions to their edges.
    pub fn settle(&mut self, hits: &mut Hits) {
        let touched = &self.touched[..std::mem::take(&mut self.touched_len)];
        hits.add_all(touched.iter().map(|&index| {
            let Transition { count, edges } = &mut self.transitions[index as usize];
            let (first, len) = (*edges >> EDGE_COUNT_BITS, *edges & ((1 << EDGE_COUNT_BITS) - 1));
            (&self.edges[first as usize..][..len as usize], std::mem::take(count))
        }));
    }
}
