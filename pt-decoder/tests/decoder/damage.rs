//! Fuzzes the decoder with damaged traces and damaged code. `PTFUZZ_TEST_SECONDS` keeps it going for that long.

use std::time::{Duration, Instant};

use pt_decoder::packet::PSB;
use pt_decoder::{Decoder, Encoder, reference};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt, SeedableRng};

use crate::emulated::decode_in_pieces;
use crate::program::Program;

const SNIPPETS: [&[u8]; 10] = [
    &PSB,
    &[0x02, 0x82],
    &[0x02, 0x23],
    &[0x02, 0xf3],
    &[0x02, 0x63, 0x80],
    &[0x02, 0xa3, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff],
    &[0x99, 0x22],
    &[0xcd, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff],
    &[0xfe; 24],
    &[0xff; 20],
];

fn damage(trace: &mut Vec<u8>, rng: &mut SmallRng) {
    let at = rng.random_range(0..=trace.len());
    let end = trace.len().min(at + rng.random_range(1..40));
    match rng.random_range(0..6) {
        0 if at < end => trace[at] ^= 1 << rng.random_range(0..8),
        1 => rng.fill_bytes(&mut trace[at..end]),
        2 => drop(trace.drain(at..end)),
        3 => drop(trace.splice(at..at, trace[at..end].to_vec())),
        4 if rng.random_ratio(1, 4) => trace.truncate(at),
        _ => drop(trace.splice(at..at, SNIPPETS.choose(rng).unwrap().iter().copied())),
    }
}

#[test]
fn damaged_traces_decode_alike_cold_warm_and_in_pieces() {
    let seconds = std::env::var("PTFUZZ_TEST_SECONDS").map_or(0, |text| text.parse().unwrap());
    let deadline = Instant::now() + Duration::from_secs(seconds);
    let mut resyncs = 0;
    for seed in (0..).take_while(|&seed| seed < 300 || Instant::now() < deadline) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let mut program = Program::new(seed);
        if seed % 4 == 0 {
            let mut junk = vec![0; 200];
            rng.fill_bytes(&mut junk);
            program.image.add(if seed % 8 == 0 { program.filter[0].start } else { u64::MAX - 100 }, junk);
            program.filter.clear();
        }
        let compressed = seed % 3 == 0;
        let new_decoder = if compressed { Decoder::with_return_compression } else { Decoder::new };
        let mut warm = new_decoder(&program.filter);
        let mut encoder = Encoder::awkward(seed, true);
        for _ in 0..30 {
            program.walk(rng.random(), 400, compressed, &mut encoder);
            let mut trace = encoder.finish().to_vec();
            (0..1 << rng.random_range(0..4)).for_each(|_| damage(&mut trace, rng));

            let mut cold = new_decoder(&program.filter);
            let summary = cold.decode(&trace, &mut program.image);
            let edges = cold.sorted_edges();
            assert_eq!(decode_in_pieces(&mut warm, &trace, &mut program, seed), summary, "seed {seed}");
            assert_eq!(warm.sorted_edges(), edges, "seed {seed}");

            assert!(
                summary.first_error.is_none_or(|error| error.offset <= trace.len() as u64),
                "seed {seed}"
            );
            // Each hit takes at least one bit of trace.
            assert!(
                edges.iter().map(|edge| edge.count).sum::<u64>() <= 8 * trace.len() as u64,
                "seed {seed}"
            );
            let is_traced = |address| program.filter.iter().any(|range| range.contains(&address));
            let all_traced = edges.iter().all(|edge| is_traced(edge.from) && is_traced(edge.to));
            assert!(all_traced || program.filter.is_empty(), "seed {seed}");
            // The reference must survive damage too. Its edges may differ, as the two notice different faults.
            if seed % 5 == 0 {
                let libipt = reference::decode(&trace, &program.filter, &mut program.image);
                assert_eq!(libipt.errors > 0, libipt.first_error.is_some(), "seed {seed}");
            }
            resyncs += summary.resyncs;
        }
    }
    assert!(resyncs > 1000, "{resyncs}");
}
