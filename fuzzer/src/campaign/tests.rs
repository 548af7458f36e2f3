//! Whole campaigns against fake targets. Their time is simulated, so every result is exact.

use std::assert_matches;
use std::fs;
use std::sync::atomic::Ordering;
use std::time::Duration;

use nix::libc::{SIGABRT, SIGKILL, SIGSEGV};

use super::fake::{Bench, RUN_TIME, World};
use crate::mutate::Lengths;
use crate::stage::Stage;

const FOREVER: Duration = Duration::MAX;

fn aborts_on_afl(input: &[u8], world: &mut World) {
    if world.prefix(input, b"AFL") {
        world.signal = Some(SIGABRT);
    }
}

/// Has a thousand edges or so to find, and counts that vary.
fn parser(input: &[u8], world: &mut World) {
    let mut counts = [0; 16];
    for (at, &byte) in input.iter().enumerate().take(64) {
        world.hit(1000 + at as u32 * 16 + u32::from(byte >> 4), 1);
        counts[usize::from(byte & 15)] += 1;
    }
    (0..16).zip(counts).filter(|cell| cell.1 > 0).for_each(|(slot, count)| world.hit(slot, count));
}

#[test]
fn a_magic_prefix_is_found_from_any_random_seed() {
    for random_seed in 0..20 {
        let mut bench = Bench::new(&[b"aaa"], aborts_on_afl);
        let stats = bench.fuzz(500_000, |it| (it.random_seed, it.until_crash) = (random_seed, true)).unwrap();
        assert!(stats.history.runs < 200_000, "{random_seed}: {}", stats.history.runs);
        assert_matches!(&bench.inputs("crashes")[..], [crash] if crash.starts_with(b"AFL"));
    }
}

#[test]
fn a_crash_that_needs_a_long_input_is_found_without_a_hint() {
    let mut bench = Bench::new(&[], |input, world| {
        if world.branch(0, input.len() > 2000) {
            world.signal = Some(SIGSEGV);
        }
    });
    assert_eq!(bench.fuzz(300_000, |it| it.until_crash = true).unwrap().crashes, 1);
}

#[test]
fn a_repeatable_campaign_ignores_the_clock_and_the_order_of_hits() {
    let queue = |is_noisy, random_seed| {
        let mut bench = Bench::new(&[], parser);
        bench.fake.is_noisy = is_noisy;
        bench.fuzz(20_000, |it| (it.repeatable, it.random_seed) = (true, random_seed)).unwrap();
        bench.inputs("queue")
    };
    let quiet = queue(false, 1);
    assert!(quiet.len() > 100);
    assert!(quiet == queue(true, 1));
    assert!(quiet != queue(false, 2));
}

#[test]
fn generated_inputs_keep_to_the_given_lengths() {
    let mut bench = Bench::new(&[&[7; 100]], |input, world| {
        assert!((10..=20).contains(&input.len()));
        parser(input, world);
    });
    assert!(bench.fuzz(20_000, |it| it.lengths = Lengths { min: 10, max: 20 }).unwrap().entries > 10);
}

#[test]
fn trimming_cuts_only_what_makes_no_difference() {
    let seed = [&[b'.'; 1000][..], b"KEY!", &[b'.'; 1000]].concat();
    let mut bench = Bench::new(&[&seed], |input, world| {
        world.branch(0, input.windows(4).any(|window| window == b"KEY!"));
    });
    bench.fuzz(2000, |_| {}).unwrap();
    assert_eq!(bench.inputs("queue")[0], b"KEY!");
}

#[test]
fn the_deterministic_stages_skip_the_bytes_that_have_no_effect() {
    let sweep = |never_sweep: bool| {
        let mut bench = Bench::new(&[&[b'a'; 500]], |input, world| {
            let field = input.get(300..304).filter(|_| world.branch(0, input.len() == 500));
            if let Some(field) = field
                && world.branch(1, field == b"aaaa") | world.branch(2, field == b"\x7f\xff\xff\xff")
                && field[0] == 0x7f
            {
                world.signal = Some(SIGSEGV);
            }
        });
        let stats = bench.fuzz(4000, |it| {
            (it.search.options.always_sweep, it.search.options.never_sweep) = (!never_sweep, never_sweep);
            it.until_crash = true;
        });
        (stats.unwrap().history.stages, bench.files("crashes"))
    };
    let (stages, crashes) = sweep(false);
    assert!(crashes[0].to_str().unwrap().ends_with("op:interest"), "{crashes:?}");
    assert!((200..400).contains(&stages[Stage::Arith].runs), "{stages:?}");
    assert_eq!(sweep(true).0[Stage::Flip].runs, 0);
}

#[test]
fn a_trace_that_is_not_whole_is_no_instability() {
    let targets: [fn(&[u8], &mut World); 2] = [
        |_, world| {
            world.overflows = world.runs.is_multiple_of(2);
            world.hit(0, 1);
        },
        |_, world| {
            world.overflows = !world.runs.is_multiple_of(2);
            world.hit(0, 1);
        },
    ];
    for target in targets {
        let stats = Bench::new(&[b"aaa"], target).fuzz(500, |_| {}).unwrap();
        assert_eq!((stats.edges, stats.variable, stats.stability()), (1, 0, 100.0));
    }
}

#[test]
fn a_trace_that_is_not_whole_allows_no_cut() {
    let seed = [b'.'; 100];
    let mut bench = Bench::new(&[&seed], |_, world| {
        // Once the seed is calibrated, all runs look alike in having no hits.
        world.overflows = world.runs > 4;
        world.hit(0, 1);
    });
    bench.fuzz(500, |_| {}).unwrap();
    assert_eq!(bench.inputs("queue"), [seed]);
}

#[test]
fn unstable_edges_do_not_flood_the_queue() {
    let mut bench = Bench::new(&[b"aaa"], |_, world| {
        world.hit(0, 1);
        let count = (world.runs * 37 % 255) as u8 + 1;
        (1..10).for_each(|slot| world.hit(slot, count));
    });
    let stats = bench.fuzz(5000, |_| {}).unwrap();
    assert_eq!((stats.entries, stats.variable, stats.stability()), (1, 1, 10.0));
}

#[test]
fn a_frequent_crash_is_confirmed_once_and_a_kill_is_no_crash() {
    let mut bench = Bench::new(&[b"aaa"], |input, world| {
        if world.branch(0, input[0] != b'a') {
            world.signal = Some(if world.branch(1, input[0] < b'a') { SIGSEGV } else { SIGKILL });
        }
    });
    let stats = bench.fuzz(20_000, |_| {}).unwrap();
    assert_eq!((stats.crashes, stats.unconfirmed), (1, 0));
    assert!(stats.killed_runs > 1 && matches!(&bench.inputs("killed")[..], [input] if input[0] > b'a'));
    assert!(bench.fake.native_time < Duration::from_millis(13), "one check and its replays");
}

#[test]
fn a_false_crash_does_not_mask_a_real_one_on_the_same_path() {
    let mut bench = Bench::new(&[b"aaa", b"zzz"], |input, world| {
        if world.branch(0, input[0] != b'a') && (!world.is_native || input[0] < 16) {
            world.signal = Some(SIGSEGV);
        }
    });
    bench.fuzz(50_000, |_| {}).unwrap();
    assert_eq!(bench.inputs("unconfirmed"), [b"zzz"]);
    assert_matches!(&bench.inputs("crashes")[..], [crash] if crash[0] < 16);
}

#[test]
fn a_blind_campaign_saves_one_crash_for_each_place() {
    let mut bench = Bench::new(&[b"aaaaaaaa"], |input, world| {
        if input[0] != b'a' {
            (world.signal, world.fault_offset) = (Some(SIGSEGV), u64::from(input[0] & 1));
        }
    });
    bench.fake.is_blind = true;
    for _session in 0..2 {
        let stats = bench.fuzz(300_000, |_| {}).unwrap();
        assert_eq!((stats.entries, stats.crashes), (1, 2));
    }
    assert!(bench.fake.native_time < bench.fake.clock / 10);
}

#[test]
fn hangs_are_saved_and_do_not_take_over() {
    let mut bench = Bench::new(&[b"aaaaaaaa"], |input, world| {
        if world.branch(0, input[0] == 0xff) {
            world.time = FOREVER;
        }
    });
    let stats = bench.fuzz(u64::MAX, |it| it.max_time = Some(Duration::from_secs(10))).unwrap();
    assert_matches!(&bench.inputs("hangs")[..], [hang] if hang[0] == 0xff);
    assert!(RUN_TIME * stats.history.runs as u32 > bench.fake.clock / 3, "{}", stats.history.runs);
}

#[test]
fn an_input_that_is_merely_slow_is_no_hang_and_gets_little_time() {
    let mut bench = Bench::new(&[b"aaaaaaaa"], |input, world| {
        if world.branch(0, input.starts_with(b"S")) {
            world.time = Duration::from_millis(if world.branch(1, input.len() > 12) { 300 } else { 10 });
        }
    });
    let stats = bench.fuzz(u64::MAX, |it| it.max_time = Some(Duration::from_secs(10))).unwrap();
    assert_eq!((stats.entries, stats.hangs), (2, 0));
    assert!(RUN_TIME * stats.history.runs as u32 > bench.fake.clock / 4, "{:?}", stats.history);
}

#[test]
fn a_crash_that_outlasts_the_limit_is_a_crash() {
    let mut bench = Bench::new(&[b"aaa"], |input, world| {
        if world.branch(0, input[0] == 0) {
            (world.time, world.signal) = (Duration::from_millis(200), Some(SIGSEGV));
        }
    });
    let stats = bench.fuzz(10_000, |_| {}).unwrap();
    assert_eq!((stats.crashes, stats.hangs), (1, 0));
}

#[test]
fn crashing_seeds_are_saved_once_and_explained() {
    let mut bench = Bench::new(&[b"AFL1", b"AFL2"], aborts_on_afl);
    for _attempt in 0..2 {
        let message = bench.fuzz(100, |_| {}).err().unwrap().to_string();
        for part in ["every seed", "give -i", "seed0 crashes the target with SIGABRT", "last words\\u{1b}"] {
            assert!(message.contains(part), "{message}");
        }
    }
    bench.add_seed(b"aaa");
    bench.fuzz(10, |_| {}).unwrap();
    assert_eq!(bench.inputs("crashes"), [b"AFL1", b"AFL2"]);
    assert_eq!(bench.inputs("queue")[0], b"aaa");
}

#[test]
fn seeds_that_all_time_out_are_explained() {
    let message = |target| Bench::new(&[b"a"], target).fuzz(100, |_| {}).err().unwrap().to_string();
    assert!(message(|_, world| world.time = FOREVER).contains("seed0 hangs the target"));
    assert!(message(|_, world| world.time = Duration::from_millis(1500)).contains("(raise -t)"));
}

#[test]
fn resuming_keeps_files_and_counters_and_repeats_no_finding() {
    let mut bench = Bench::new(&[b"aaa and more to trim"], aborts_on_afl);
    let first = bench.fuzz(500_000, |it| it.until_crash = true).unwrap();
    let files = bench.files("queue");
    let second = bench.fuzz(100_000, |_| {}).unwrap();
    assert_eq!(second.history.runs, first.history.runs + 100_000);
    assert_eq!((second.crashes, second.max_depth, bench.files("queue")), (1, first.max_depth, files));

    let third = bench.fuzz(100_000, |it| it.until_crash = true).unwrap();
    assert!(third.history.runs < second.history.runs + 100);
}

#[test]
fn resuming_rebuilds_the_state_from_a_pruned_queue() {
    let mut bench = Bench::new(&[], parser);
    let first = bench.fuzz(3000, |_| {}).unwrap();
    let files = bench.files("queue");
    files[..files.len() - 1].iter().for_each(|file| fs::remove_file(file).unwrap());
    fs::write(files[0].with_file_name("added by hand"), [0xee; 9]).unwrap();
    let second = bench.fuzz(1, |_| {}).unwrap();
    assert_eq!(second.entries, 2);
    assert!(second.edges < first.edges);
}

#[test]
fn an_interruption_before_the_first_run_is_no_error() {
    let mut bench = Bench::new(&[b"aaa"], aborts_on_afl);
    let stats = bench.fuzz(u64::MAX, |it| it.interrupted.store(true, Ordering::Relaxed)).unwrap();
    assert_eq!(stats.history.runs, 0);
}
