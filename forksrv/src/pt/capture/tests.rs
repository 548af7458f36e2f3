use nix::unistd::getpid;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;
use crate::pt::Loss;

fn run<'a>(capture: &'a mut Capture, packets: &[u8], switch_every: usize) -> Trace<'a> {
    capture.begin(getpid()).unwrap();
    let producer = capture.producer().unwrap();
    for piece in packets.chunks(switch_every) {
        producer.write(piece);
        producer.switch_out();
    }
    capture.finish().unwrap()
}

#[test]
fn every_trace_is_whole_or_marked_as_cut() {
    let mut rng = StdRng::seed_from_u64(3);
    let mut capture = Capture::emulated(PAGE).unwrap();
    let mut cut = 0;
    for _ in 0..3000 {
        let packets: Vec<u8> = (0..rng.random_range(1..PAGE * 5 / 4)).map(|_| rng.random()).collect();
        let trace = run(&mut capture, &packets, rng.random_range(100..2 * PAGE));
        if trace.loss.is_some() {
            assert_eq!(trace.loss, Some(Loss::Truncated));
            assert!(packets.starts_with(trace.bytes) && trace.bytes.len() > PAGE * 3 / 4);
            cut += 1;
        } else {
            assert_eq!(trace.bytes, packets);
        }
    }
    assert!((500..1500).contains(&cut), "{cut}");
}

#[test]
fn exactly_full_ring_is_read_and_the_next_run_is_clean() {
    let mut capture = Capture::emulated(PAGE).unwrap();
    let trace = run(&mut capture, &[7; 2 * PAGE], PAGE);
    assert_eq!((trace.bytes.len(), trace.loss), (PAGE, Some(Loss::Truncated)));
    let trace = run(&mut capture, b"next", PAGE);
    assert_eq!((trace.bytes, trace.loss), (&b"next"[..], None));
}

#[test]
fn growing_cures_both_a_long_trace_and_too_many_records() {
    for (len, switch_every, grown) in [(100_000, 100_000, 128 << 10), (1000, 1, 512 << 10)] {
        let packets: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
        let mut capture = Capture::emulated(PAGE).unwrap();
        while let Some(loss) = run(&mut capture, &packets, switch_every).loss {
            assert!(loss.needs_room() && capture.grow());
        }
        assert_eq!(run(&mut capture, &packets, switch_every).bytes, packets);
        assert_eq!(capture.ring_size(), grown);
    }
}

#[test]
fn growth_has_an_end() {
    let mut capture = Capture::emulated(MAX_RING_SIZE / 2).unwrap();
    assert!(capture.grow());
    assert!(!capture.grow());
    assert_eq!(run(&mut capture, b"still works", PAGE).loss, None);
}

#[test]
fn bytes_outside_a_run_or_from_an_abandoned_one_are_dropped() {
    let mut capture = Capture::emulated(PAGE).unwrap();
    capture.producer().unwrap().write(b"before");
    assert_eq!(capture.finish().unwrap().loss, Some(Loss::Empty));
    capture.begin(getpid()).unwrap();
    capture.producer().unwrap().write(b"abandoned");
    assert_eq!(run(&mut capture, b"run", PAGE).bytes, b"run");
}

#[test]
fn cover_uses_the_filters_that_are_left() {
    let covered = [10..20, 30..40, 900..910];
    let mut capture = Capture::emulated(PAGE).unwrap();
    assert_eq!(capture.cover(&covered, &[]), [10..40, 900..910]);
    let mut capture = Capture::with_setup(&Setup { no_filters: true, ..Setup::default() }, None).unwrap();
    assert_eq!(capture.cover(&covered, &[]), []);
}
