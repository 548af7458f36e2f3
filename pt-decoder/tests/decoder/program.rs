//! Random programs, and random walks through them that know their own edges.

use std::collections::BTreeMap;
use std::ops::Range;

use pt_decoder::{Edge, Encoder, Image};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

/// Instructions that do not branch, some with bytes in them that look like branches.
const FILLERS: [&[u8]; 7] = [
    &[0x90],
    &[0x48, 0x89, 0xe5],
    &[0xf3, 0xa4],
    &[0xf3, 0x0f, 0x1e, 0xfa],
    &[0x48, 0xb8, 0xc3, 0xff, 0xe0, 0x74, 0x02, 0xe8, 0xeb, 0xcc],
    &[0x62, 0xf1, 0x7c, 0x48, 0x58, 0xc1],
    &[0xe8, 0, 0, 0, 0],
];

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Conditional,
    Jump,
    Call,
    IndirectJump,
    IndirectCall,
    Return,
    SystemCall,
    FarReturn,
}

/// Each ending with its encodings. Those that have a target take a 32-bit displacement after these bytes.
const ENDINGS: [(Ending, &[&[u8]], u32); 8] = [
    (Ending::Conditional, &[&[0x0f, 0x84], &[0x3e, 0x0f, 0x8f]], 16),
    (Ending::Jump, &[&[0xe9], &[0xf2, 0xe9]], 2),
    (Ending::Call, &[&[0xe8]], 4),
    (Ending::IndirectJump, &[&[0xff, 0xe0], &[0x3e, 0xff, 0x24, 0xc3]], 2),
    (Ending::IndirectCall, &[&[0xff, 0xd0], &[0x41, 0xff, 0x50, 0xe8]], 2),
    (Ending::Return, &[&[0xc3], &[0xf3, 0xc3], &[0xc2, 8, 0]], 5),
    (Ending::SystemCall, &[&[0x0f, 0x05]], 1),
    (Ending::FarReturn, &[&[0x48, 0xcf], &[0x48, 0xcb]], 1),
];

struct Block {
    start: u64,
    /// The address of its last instruction.
    branch: u64,
    ending: Ending,
    /// The block that a direct branch goes to.
    target: usize,
    traced: bool,
}

pub struct Program {
    blocks: Vec<Block>,
    pub image: Image,
    pub filter: Vec<Range<u64>>,
}

impl Program {
    /// Three modules: two that direct branches connect, the second not traced, and a distant one.
    pub fn new(seed: u64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let near = *[0x40_0000, 0x5555_5555_fe00, 0xffff_fd00].choose(rng).unwrap();
        let far = *[0x7fff_f7a0_0000, 0xffff_ffff_8100_0000, 0x00ab_0000_1000_0000].choose(rng).unwrap();
        let (main, library, distant) =
            (rng.random_range(4..120), rng.random_range(1..10), rng.random_range(1..30));
        let linked = main + library;
        let modules = [(near, 0..main, true), (near + 0x10_0000, main..linked, false)];
        let modules = modules.into_iter().chain([(far, linked..linked + distant, true)]);

        let mut program = Self { blocks: Vec::new(), image: Image::default(), filter: Vec::new() };
        let mut assembled = Vec::new();
        for (base, indices, traced) in modules {
            let reach = if base == far { indices.clone() } else { 0..linked };
            let (bytes, displacements) = program.assemble(rng, base, indices, reach, traced);
            if traced {
                program.filter.push(base..base + bytes.len() as u64);
            }
            assembled.push((base, bytes, displacements));
        }
        for (base, mut bytes, displacements) in assembled {
            for (end, target) in displacements {
                let distance = program.blocks[target].start.wrapping_sub(base + end as u64);
                bytes[end - 4..end].copy_from_slice(&(distance as u32).to_le_bytes());
            }
            program.image.add(base, bytes);
        }
        program
    }

    /// Returns a module's bytes, and the end and target of each displacement still to be filled in.
    fn assemble(
        &mut self,
        rng: &mut SmallRng,
        base: u64,
        indices: Range<usize>,
        reach: Range<usize>,
        traced: bool,
    ) -> (Vec<u8>, Vec<(usize, usize)>) {
        let (mut bytes, mut displacements) = (Vec::new(), Vec::new());
        for index in indices.clone() {
            let start = base + bytes.len() as u64;
            let most_fillers = if rng.random_ratio(1, 30) { 80 } else { 3 };
            for _ in 0..rng.random_range(0..most_fillers) {
                bytes.extend_from_slice(FILLERS.choose(rng).unwrap());
            }
            let target = rng.random_range(reach.clone());
            let (ending, encodings, _) = loop {
                let choice = *ENDINGS.choose_weighted(rng, |choice| choice.2).unwrap();
                // Direct branches go forward, so that every loop has a packet in it.
                let direct = matches!(choice.0, Ending::Jump | Ending::Call);
                let is_last = index + 1 == indices.end;
                if (!direct || target > index + 1) && (!is_last || choice.0 == Ending::Return) {
                    break choice;
                }
            };
            self.blocks.push(Block { start, branch: base + bytes.len() as u64, ending, target, traced });
            bytes.extend_from_slice(encodings.choose(rng).unwrap());
            if matches!(ending, Ending::Conditional | Ending::Jump | Ending::Call) {
                bytes.extend_from_slice(&[0; 4]);
                displacements.push((bytes.len(), target));
            }
        }
        (bytes, displacements)
    }

    /// Runs `steps` blocks at random, tells `encoder`, and returns the edges that were taken.
    pub fn walk(&self, seed: u64, steps: usize, compress_returns: bool, encoder: &mut Encoder) -> Vec<Edge> {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let mut counts = BTreeMap::<(u64, u64), u64>::new();
        // Where each call returns to, and whether the CPU saw the call.
        let mut calls = Vec::<(usize, bool)>::new();
        let mut at = 0;
        encoder.begin();
        for _ in 0..steps {
            let block = &self.blocks[at];
            if block.traced && !encoder.is_enabled() {
                encoder.enable(block.start);
            }
            if block.traced && rng.random_ratio(1, 50) {
                encoder.interrupt(block.start);
                // A signal handler, or another thread.
                if !compress_returns && rng.random() {
                    at = rng.random_range(0..self.blocks.len());
                }
                continue;
            }
            let anywhere = rng.random_range(0..self.blocks.len());
            let taken: bool = rng.random();
            let mut call_was_seen = false;
            let next = match block.ending {
                Ending::Conditional if !taken => at + 1,
                Ending::Conditional | Ending::Jump | Ending::Call => block.target,
                Ending::SystemCall => at + 1,
                Ending::Return if !calls.is_empty() => {
                    let (next, seen) = calls.pop().unwrap();
                    call_was_seen = seen;
                    next
                }
                _ => anywhere,
            };
            let (from, to) = (block.branch, self.blocks[next].start);
            let stays = block.traced && self.blocks[next].traced;
            if matches!(block.ending, Ending::Call | Ending::IndirectCall) {
                calls.push((at + 1, stays));
            }
            // Hardware forgets calls too; a return is never obliged to be compressed.
            if calls.len() > 60 || (block.traced && !stays) {
                calls.iter_mut().for_each(|call| call.1 = false);
            }
            match block.ending {
                _ if !block.traced => {}
                Ending::SystemCall => encoder.disable(None),
                // Erratum SKL014 leaves out the address.
                Ending::Jump | Ending::Call if !stays && rng.random() => encoder.disable(None),
                _ if !stays => encoder.disable(Some(to)),
                Ending::Jump | Ending::Call => {}
                Ending::Conditional => encoder.conditional(from, taken),
                Ending::IndirectJump | Ending::IndirectCall => encoder.indirect(from, to),
                Ending::Return if compress_returns && call_was_seen => encoder.conditional(from, true),
                Ending::Return | Ending::FarReturn => encoder.ret(from, to),
            }
            let silent = [Ending::Jump, Ending::Call, Ending::SystemCall, Ending::FarReturn];
            if stays && !silent.contains(&block.ending) {
                *counts.entry((from, to)).or_default() += 1;
            }
            at = next;
        }
        counts.into_iter().map(|((from, to), count)| Edge { from, to, count }).collect()
    }
}
