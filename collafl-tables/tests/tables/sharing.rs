//! Slots keep their meaning between maps. Each map has its own descriptor and lock, just as a process would.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::thread;

use collafl_tables::{Cache, Edge, Location, ModuleId, SlotMap};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;

use crate::{Scratch, edges_by_slot, run_time_edge};

fn program() -> (Scratch, PathBuf) {
    let scratch = Scratch::new();
    let program = scratch.sample("program", "gcc -O1");
    (scratch, program)
}

fn only_entry(scratch: &Scratch, shelf: &str) -> PathBuf {
    let entries: Vec<_> = fs::read_dir(scratch.path("cache").join(shelf)).unwrap().collect();
    assert_eq!(entries.len(), 1);
    entries[0].as_ref().unwrap().path()
}

fn slots(map: &mut SlotMap, numbers: impl IntoIterator<Item = u64>) -> Vec<u32> {
    numbers.into_iter().map(|number| map.slot(run_time_edge(number))).collect()
}

#[test]
fn concurrent_maps_agree_whatever_order_they_meet_edges_and_modules_in() {
    let (scratch, program) = program();
    let plugins = ["-O1", "-O2"]
        .map(|level| scratch.sample(level.trim_matches('-'), &format!("gcc -fPIC -shared {level}")));
    let worker = |seed| {
        let mut map = scratch.open(&[&program]);
        let mut numbers: Vec<u64> = (0..2000).collect();
        numbers.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(seed));
        let mut seen = HashMap::new();
        for number in numbers {
            let mut edge = run_time_edge(number);
            if number % 100 < 2 {
                edge.to.module = map.add_module(&plugins[number as usize % 2]).unwrap();
            }
            seen.insert(edge, map.slot(edge));
        }
        (seen, edges_by_slot(&mut map))
    };
    let results = thread::scope(|scope| {
        [1, 2, 3, 4].map(|seed| scope.spawn(move || worker(seed))).map(|t| t.join().unwrap())
    });
    assert!(results.iter().all(|result| *result == results[0]));
    // A later map knows the plugins without loading them.
    assert_eq!(edges_by_slot(&mut scratch.open(&[&program])), results[0].1);
}

#[test]
fn late_modules_are_known_by_content_and_have_static_edges() {
    let (scratch, program) = program();
    let plugin = scratch.sample("plugin.so", "gcc -O2 -fPIC -shared");
    let copy = scratch.write("copy.so", fs::read(&plugin).unwrap());
    let alone = edges_by_slot(&mut scratch.open(&[&plugin]));
    let (mut first, mut second) = (scratch.open(&[&program]), scratch.open(&[&program]));
    let before = first.slot(run_time_edge(0));

    assert_eq!(first.add_module(&plugin).unwrap(), ModuleId(1));
    assert_eq!(first.add_module(&copy).unwrap(), ModuleId(1));
    assert_eq!(first.add_module(&program).unwrap(), ModuleId(0));
    second.catch_up();
    assert_eq!(second.module_name(ModuleId(1)), "plugin.so");
    let moved = |end| Location { module: ModuleId(1), ..end };
    let expected: Vec<_> =
        alone.iter().map(|edge| Edge { from: moved(edge.from), to: moved(edge.to) }).collect();
    assert_eq!(edges_by_slot(&mut second)[before as usize + 1..], expected);
}

#[test]
fn the_map_doubles_only_when_it_is_full() {
    let (scratch, program) = program();
    let mut map = scratch.open(&[&program]);
    let free = (65536 - map.edge_count()) as u64;
    slots(&mut map, 0..free);
    assert_eq!(map.size(), 65536);
    assert_eq!(map.slot(run_time_edge(free)), 65536);
    assert_eq!(map.size(), 131072);
    assert_eq!(scratch.open(&[&program]).size(), 131072);
}

#[test]
fn an_unusable_cache_gives_the_slots_of_an_empty_one() {
    let (scratch, program) = program();
    let blocked = Cache::in_folder(scratch.write("a file", ""));
    let [mut cached, mut in_memory] =
        [scratch.cache(), blocked].map(|cache| SlotMap::open_in(cache, &[&program]).unwrap());
    assert_eq!(slots(&mut cached, [5, 3, 5, 9]), slots(&mut in_memory, [5, 3, 5, 9]));
    assert_eq!(edges_by_slot(&mut cached), edges_by_slot(&mut in_memory));
}

#[test]
fn a_log_that_cannot_be_written_leaves_the_map_working() {
    let (scratch, program) = program();
    let used = scratch.open(&[&program]).edge_count() as u32;
    let log = only_entry(&scratch, "programs").join("log");
    fs::remove_file(&log).unwrap();
    std::os::unix::fs::symlink("/dev/full", log).unwrap();
    assert_eq!(slots(&mut scratch.open(&[&program]), [1, 2, 1]), [used, used + 1, used]);
}

#[test]
fn a_log_cut_at_any_byte_keeps_its_whole_records() {
    let (scratch, program) = program();
    let original = slots(&mut scratch.open(&[&program]), 0..3);
    let log = only_entry(&scratch, "programs").join("log");
    let bytes = fs::read(&log).unwrap();
    for len in 0..bytes.len() {
        fs::write(&log, &bytes[..len]).unwrap();
        let whole = len / (bytes.len() / 3);
        let mut map = scratch.open(&[&program]);
        assert_eq!(map.slot(run_time_edge(99)), original[whole]);
        assert_eq!(slots(&mut map, 0..whole as u64), original[..whole]);
        assert_eq!(scratch.open(&[&program]).edge(original[whole]), Some(run_time_edge(99)));
    }
}

#[test]
fn a_log_rewritten_under_a_live_map_changes_none_of_its_slots() {
    let (scratch, program) = program();
    let mut live = scratch.open(&[&program]);
    let original = slots(&mut live, 0..3);
    let log = only_entry(&scratch, "programs").join("log");
    let mut bytes = fs::read(&log).unwrap();
    bytes[5] ^= 1;
    fs::write(&log, bytes).unwrap();
    let rewritten = slots(&mut scratch.open(&[&program]), 10..15);
    assert_eq!(rewritten[0], original[0]);

    assert_eq!(slots(&mut live, 0..5), rewritten);
    edges_by_slot(&mut live);
    assert_eq!(slots(&mut scratch.open(&[&program]), 10..15), rewritten);
}

#[test]
fn a_cached_table_is_reused_and_a_damaged_one_rebuilt() {
    use std::os::unix::fs::MetadataExt;
    let (scratch, program) = program();
    let edges = edges_by_slot(&mut scratch.open(&[&program]));
    let table = only_entry(&scratch, "tables");
    let (bytes, inode) = (fs::read(&table).unwrap(), table.metadata().unwrap().ino());
    scratch.open(&[&program]);
    assert_eq!(table.metadata().unwrap().ino(), inode);

    for at in (0..bytes.len()).step_by(97).chain(0..24) {
        let mut flipped = bytes.clone();
        flipped[at] ^= 0x80;
        for damaged in [&flipped[..], &bytes[..at]] {
            fs::write(&table, damaged).unwrap();
            assert_eq!(edges_by_slot(&mut scratch.open(&[&program])), edges);
            assert_eq!(fs::read(&table).unwrap(), bytes);
        }
    }
}
