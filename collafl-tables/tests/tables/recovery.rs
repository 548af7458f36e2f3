//! Edges recovered from stripped files, against the disassembly of the same files before stripping.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use collafl_tables::{Edge, Location, ModuleId};

use crate::objdump::{Line, conditional_edges, disassemble};
use crate::{Scratch, edges_by_slot, tool};

const LINK_MODES: [&str; 4] = ["-fPIE -pie", "-fno-PIE -no-pie", "-static", "-fPIC -shared"];
/// The functions of `sample.c` that hold switches, with the number of cases of each.
const SWITCHES: [(&str, &[usize]); 3] =
    [("checked_switch", &[7]), ("looping_switch", &[9]), ("unchecked_switches", &[6, 8])];

fn recovered(scratch: &Scratch, file: &Path) -> BTreeSet<(u64, u64)> {
    edges_by_slot(&mut scratch.open(&[file])).iter().map(|edge| (edge.from.offset, edge.to.offset)).collect()
}

fn remove_section_headers(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    // e_shoff, then e_shnum and e_shstrndx.
    bytes[0x28..0x30].fill(0);
    bytes[0x3c..0x40].fill(0);
    fs::write(file, bytes).unwrap();
}

/// Checks that the conditional edges are exactly the listing's, and that all others are the cases of switches.
fn assert_matches(edges: &BTreeSet<(u64, u64)>, lines: &[Line], context: &str) {
    let conditional = conditional_edges(lines);
    assert_eq!(conditional.difference(edges).next(), None, "missed with {context}");
    let line_at: BTreeMap<_, _> = lines.iter().map(|line| (line.offset, line)).collect();
    let mut cases = BTreeMap::<_, usize>::new();
    for (from, to) in edges.difference(&conditional) {
        let is_sound =
            line_at.get(from).is_some_and(|line| line.is_indirect_jump()) && line_at.contains_key(to);
        assert!(is_sound, "false edge {from:#x} {to:#x} with {context}");
        if line_at[from].function == line_at[to].function {
            *cases.entry(from).or_default() += 1;
        }
    }
    for (function, expected) in SWITCHES {
        let in_function = cases.iter().filter(|(jump, _)| line_at[**jump].function == function);
        // A compiler may copy a jump, so equal counts are one.
        let found: BTreeSet<_> = in_function.map(|(_, &count)| count).collect();
        assert_eq!(Vec::from_iter(found), expected, "cases in {function} with {context}");
    }
}

fn check_link_modes(compiler: &str) {
    for mode in LINK_MODES {
        let scratch = Scratch::new();
        let command = format!("{compiler} {mode}");
        let file = scratch.sample("sample", &command);
        let lines = disassemble(&file);
        tool("strip", &file);
        assert_matches(&recovered(&scratch, &file), &lines, &command);
    }
}

#[test]
fn optimised_gcc_code_is_recovered_in_every_link_mode() {
    check_link_modes("gcc -O2");
}

#[test]
fn unoptimised_gcc_code_is_recovered_in_every_link_mode() {
    check_link_modes("gcc -O0");
}

#[test]
fn clang_code_is_recovered_in_every_link_mode() {
    if std::process::Command::new("clang").arg("--version").output().is_err() {
        use std::io::Write;
        // Past the test harness, which hides what a passing test prints.
        writeln!(std::io::stderr(), "SKIPPED: recovery of clang's code, as clang is not installed").unwrap();
        return;
    }
    check_link_modes("clang -O2");
}

/// With no section headers nothing is swept but what has a frame description, so each source has to do its part.
#[test]
fn recovery_needs_no_section_headers() {
    let bare = "-fno-asynchronous-unwind-tables";
    let packed = format!("-pie {bare} -Wl,-z,pack-relative-relocs");
    for flags in ["-pie", "-fno-PIE -no-pie", "-fPIC -shared", &format!("-pie {bare}"), &packed] {
        let scratch = Scratch::new();
        let file = scratch.sample("sample", &format!("gcc -O2 {flags}"));
        let mut lines = disassemble(&file);
        tool("strip", &file);
        remove_section_headers(&file);
        let edges = recovered(&scratch, &file);
        if flags.contains(bare) {
            // Only the sweep finds the cases of a switch that has no range check.
            lines.retain(|line| line.function != "unchecked_switches");
            assert_eq!(conditional_edges(&lines).difference(&edges).next(), None, "missed with {flags}");
        } else {
            assert_matches(&edges, &lines, flags);
        }
    }
}

/// Assembles a static program and returns its edges, relative to the first of them.
fn edges_of_assembly(assembly: &str) -> Vec<(u64, u64)> {
    let scratch = Scratch::new();
    let source = format!("__asm__({:?});", format!(".globl _start; _start: {assembly}"));
    let edges = recovered(&scratch, &scratch.compile("program", &source, "gcc -nostdlib -static"));
    let first = edges.first().unwrap().0;
    edges.iter().map(|(from, to)| (from - first, to - first)).collect()
}

#[test]
fn a_branch_to_its_own_fall_through_has_one_edge_and_direct_transfers_have_none() {
    assert_eq!(edges_of_assembly("je 1f; 1: call 2f; jmp 2f; 2: ret"), [(0, 2)]);
}

#[test]
fn branches_that_overlap_each_other_get_their_own_slots() {
    // After the 0xb0, which swallows a byte, comes a branch that starts inside the one at label 2.
    let edges =
        edges_of_assembly("je 1f; jmp 2f; 1: .byte 0xb0; 2: .byte 0x74, 0x74, 0x50; .fill 120, 1, 0xc3");
    assert_eq!(edges, [(0, 2), (0, 4), (5, 7), (5, 123), (6, 8), (6, 88)]);
}

#[test]
fn a_static_edge_is_not_confused_with_one_between_modules() {
    let scratch = Scratch::new();
    let file = scratch.sample("sample", "gcc -O2");
    let mut map = scratch.open(&[&file, &file]);
    let edges = edges_by_slot(&mut map);
    let crossing = Edge { to: Location { module: ModuleId(1), ..edges[0].to }, ..edges[0] };
    let far = Edge { to: Location { offset: edges[0].to.offset + (1 << 32), ..edges[0].to }, ..edges[0] };
    assert_eq!([map.slot(crossing), map.slot(far)], [edges.len() as u32, edges.len() as u32 + 1]);
}

#[test]
fn afl_collisions_are_what_chance_predicts() {
    let scratch = Scratch::new();
    let summary = scratch.open(&[&scratch.sample("sample", "gcc -O2 -static")]).summary();
    let edges = summary.total.edges as f64;
    let expected = edges * (1.0 - (-edges / 65536.0).exp());
    assert!(edges > 10_000.0);
    assert!((summary.afl_colliding_edges as f64 / expected - 1.0).abs() < 0.1, "{summary:?}");
}
