//! Bad files give an error or partial tables.

use std::assert_matches;
use std::fs;

use collafl_tables::{Cache, Error, Flaw, SlotMap};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::{Scratch, edges_by_slot, tool};

#[test]
fn each_kind_of_wrong_file_is_named() {
    let scratch = Scratch::new();
    let sound = fs::read(scratch.sample("sample", "gcc -O1")).unwrap();
    let with = |at: usize, byte| [&sound[..at], &[byte], &sound[at + 1..]].concat();
    let flaw = |bytes: &[u8]| match SlotMap::open_in(scratch.cache(), &[&scratch.write("file", bytes)]) {
        Err(Error::Unusable { flaw, .. }) => flaw,
        other => panic!("{:?}", other.err()),
    };
    assert_eq!(flaw(b""), Flaw::NotElf);
    assert_eq!(flaw(b"#!/bin/sh\n"), Flaw::Script("/bin/sh".into()));
    assert_eq!(flaw(&with(4, 1)), Flaw::Not64Bit);
    assert_eq!(flaw(&with(16, 1)), Flaw::Object);
    assert_eq!(flaw(&with(18, 183)), Flaw::Foreign("AARCH64"));
    for len in [10, 100, 5000] {
        assert_matches!(flaw(&sound[..len]), Flaw::Damaged(_), "{len}");
    }
}

#[test]
fn what_is_no_readable_file_is_refused_with_its_name_escaped() {
    let scratch = Scratch::new();
    tool("mkfifo", scratch.path("fifo"));
    for name in ["fifo", ".", "missing\x1b[2J"] {
        let error = SlotMap::open_in(scratch.cache(), &[&scratch.path(name)]).err().unwrap();
        assert!(matches!(error, Error::Unreadable { .. }) && !error.to_string().contains('\x1b'), "{error}");
    }
}

#[test]
fn mutated_files_give_an_error_or_collision_free_tables() {
    const EXTREMES: [u64; 8] =
        [0, 1, u64::MAX, u64::MAX - 4095, 1 << 63, 0xffff_ffff, 0xffff_e000, 0x7fff_ffff];
    let scratch = Scratch::new();
    let no_cache = Cache::in_folder(scratch.write("a file", ""));
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let (mut accepted, mut refused) = (0, 0);
    for flags in ["-pie -Wl,-z,pack-relative-relocs", "-fno-PIE -no-pie", "-fPIC -shared"] {
        // Packed tightly, so that few mutations fall on padding.
        let sound =
            fs::read(scratch.sample("sample", &format!("gcc -O2 {flags} -Wl,-z,noseparate-code"))).unwrap();
        for _ in 0..2000 {
            let mut bytes = sound.clone();
            for _ in 0..1 << random.random_range(0..7) {
                let region = if random.random_ratio(1, 4) { 1024 } else { bytes.len() - 8 };
                let at = random.random_range(0..region);
                match random.random_range(0..3) {
                    0 => bytes[at] = random.random(),
                    1 => bytes[at & !7..][..8]
                        .copy_from_slice(&EXTREMES.choose(&mut random).unwrap().to_le_bytes()),
                    _ => bytes
                        .copy_within(at & !7..(at & !7) + 8, random.random_range(0..sound.len() - 8) & !7),
                }
            }
            let file = scratch.write("mutant", bytes);
            // Whether the libraries are still found is a matter of chance; the search only has to end.
            let _ = collafl_tables::needed_libraries(&file);
            match SlotMap::open_in(no_cache.clone(), &[&file]) {
                Ok(mut map) => accepted += usize::from(!edges_by_slot(&mut map).is_empty()),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(accepted > 1000 && refused > 100, "{accepted} accepted, {refused} refused");
}

#[test]
fn many_jumps_through_one_huge_table_give_partial_tables() {
    const COUNT: usize = 20_000;
    let jumps = format!(".rept {COUNT}; cmp ${COUNT}, %rax; ja 1f; jmp *table(,%rax,8); 1: nop; .endr");
    let table = format!(".set n, 0; .rept {COUNT}; .quad cases + n; .set n, n + 1; .endr");
    let assembly =
        format!(".globl _start; _start: {jumps}; cases: .fill {COUNT}, 1, 0xc3; .data; table: {table}");
    let scratch = Scratch::new();
    let file = scratch.compile("program", &format!("__asm__({assembly:?});"), "gcc -nostdlib -static");
    let edges = scratch.open(&[&file]).edge_count();
    assert!((3 * COUNT..50 * COUNT).contains(&edges), "{edges}");
}
