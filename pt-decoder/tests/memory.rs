//! The memory bound, under traces made to reach it. Alone in its program, because it reads the peak of the process.

use pt_decoder::{Code, Decoder, Encoder, ErrorKind, MEMORY_BOUND};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

/// All of memory, filled with one two-byte instruction.
struct Endless([u8; 2]);

impl Code for Endless {
    fn read(&mut self, address: u64, into: &mut [u8]) -> usize {
        into.iter_mut().zip(address..).for_each(|(byte, address)| *byte = self.0[address as usize % 2]);
        into.len()
    }
}

fn peak_memory() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    kilobytes.unwrap().parse::<usize>().unwrap() << 10
}

fn total_hits(decoder: &Decoder) -> u64 {
    decoder.hits().map(|(_, count)| count).sum()
}

/// A gigabyte of one loop takes an edge more than 2^32 times.
fn a_gigabyte_is_counted_exactly() {
    let jump_to_itself_if_zero = &mut Endless([0x74, 0xfe]);
    let mut encoder = Encoder::new();
    encoder.begin();
    encoder.enable(0x1000);
    let mut decoder = Decoder::new(&[]);
    decoder.begin();
    decoder.feed(encoder.finish(), jump_to_itself_if_zero);
    let six_taken = vec![0xfe; 1 << 20];
    (0..1024).for_each(|_| decoder.feed(&six_taken, jump_to_itself_if_zero));
    assert!(decoder.finish().is_complete());
    assert_eq!(total_hits(&decoder), 6 << 30);
}

/// Few edges, but more distinct tokens than the transition cache holds.
fn a_full_cache_loses_no_hit() {
    let rng = &mut SmallRng::seed_from_u64(1);
    let mut encoder = Encoder::new();
    encoder.begin();
    for _ in 0..700_000 {
        encoder.enable(0x1000 + 2 * rng.random_range(0..2000));
        (0..12).for_each(|_| encoder.conditional(0, rng.random()));
        encoder.disable(None);
    }
    let mut decoder = Decoder::new(&[]);
    assert!(decoder.decode(encoder.finish(), &mut Endless([0x74, 0x02])).is_complete());
    assert_eq!(total_hits(&decoder), 700_000 * 12);
}

/// Entry points cost the most, so the trace has nothing else.
fn too_much_code_is_an_error_and_the_next_trace_starts_afresh() {
    let jump_to_rax = &mut Endless([0xff, 0xe0]);
    let mut encoder = Encoder::new();
    encoder.begin();
    for index in 0..2_200_000 {
        encoder.enable(2 * index);
        encoder.disable(None);
    }
    let mut decoder = Decoder::new(&[]);
    let summary = decoder.decode(encoder.finish(), jump_to_rax);
    assert_eq!(summary.first_error.map(|error| error.kind), Some(ErrorKind::TooMuchCode));

    encoder.begin();
    encoder.enable(0x1000);
    encoder.indirect(0x1000, 0x2000);
    let summary = decoder.decode(encoder.finish(), jump_to_rax);
    assert!(summary.is_complete() && summary.ids_reset);
    assert_eq!(total_hits(&decoder), 1);
}

#[test]
fn memory_stays_within_the_bound() {
    a_gigabyte_is_counted_exactly();
    assert!(peak_memory() < 16 << 20, "{}", peak_memory());
    a_full_cache_loses_no_hit();
    too_much_code_is_an_error_and_the_next_trace_starts_afresh();
    println!("peak: {} MiB", peak_memory() >> 20);
    assert!(peak_memory() < MEMORY_BOUND);
}
