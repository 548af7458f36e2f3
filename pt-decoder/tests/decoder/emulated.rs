//! Seeded traces of random programs. The walk that made a trace and libipt are both oracles for it.

use pt_decoder::{Decoder, Encoder, Summary, reference};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::program::Program;

const TRACES_PER_PROGRAM: u64 = 20;

pub fn decode_in_pieces(
    decoder: &mut Decoder,
    mut trace: &[u8],
    program: &mut Program,
    seed: u64,
) -> Summary {
    let rng = &mut SmallRng::seed_from_u64(seed);
    decoder.begin();
    while !trace.is_empty() {
        let most = if rng.random() { 20 } else { 2000 };
        let (piece, rest) = trace.split_at(rng.random_range(0..=trace.len().min(most)));
        decoder.feed(piece, &mut program.image);
        trace = rest;
    }
    decoder.finish()
}

/// Checks `traces` traces, and returns how many overflows they had.
fn check(traces: u64, compress_returns: bool, new_encoder: impl Fn(u64) -> Encoder) -> u64 {
    let mut overflows = 0;
    for program_seed in 0..traces / TRACES_PER_PROGRAM {
        let mut program = Program::new(program_seed);
        let new_decoder = if compress_returns { Decoder::with_return_compression } else { Decoder::new };
        let mut decoder = new_decoder(&program.filter);
        let mut encoder = new_encoder(program_seed);
        for seed in (program_seed * TRACES_PER_PROGRAM..).take(TRACES_PER_PROGRAM as usize) {
            let walked = program.walk(seed, 1 + (seed * 37 % 600) as usize, compress_returns, &mut encoder);
            let trace = encoder.finish();
            let summary = match seed % 3 {
                0 => decode_in_pieces(&mut decoder, trace, &mut program, seed),
                _ => decoder.decode(trace, &mut program.image),
            };
            assert_eq!(
                summary,
                Summary { overflows: summary.overflows, ..Summary::default() },
                "seed {seed}"
            );
            let edges = decoder.sorted_edges();
            if summary.overflows == 0 {
                assert_eq!(edges, walked, "seed {seed}");
            }
            for edge in &edges {
                let same = walked.binary_search_by_key(&(edge.from, edge.to), |edge| (edge.from, edge.to));
                assert!(
                    same.is_ok_and(|index| walked[index].count >= edge.count),
                    "seed {seed}: invented {edge}"
                );
            }
            let libipt = reference::decode(trace, &program.filter, &mut program.image);
            assert_eq!(libipt.first_error, None, "seed {seed}");
            assert_eq!(edges, libipt.edges, "seed {seed}");
            overflows += summary.overflows;
        }
    }
    overflows
}

#[test]
fn ten_thousand_awkward_traces_equal_the_walk_and_libipt() {
    assert_eq!(check(10_000, false, |seed| Encoder::awkward(seed, false)), 0);
}

#[test]
fn plain_traces_equal_the_walk_and_libipt() {
    assert_eq!(check(1000, false, |_| Encoder::new()), 0);
}

#[test]
fn overflows_lose_the_same_edges_as_in_libipt_and_invent_none() {
    assert!(check(3000, false, |seed| Encoder::awkward(seed, true)) > 1000);
}

#[test]
fn compressed_returns_are_ordinary_edges() {
    assert_eq!(check(2000, true, |seed| Encoder::awkward(seed, false)), 0);
}
