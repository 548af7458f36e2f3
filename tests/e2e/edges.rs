//! Every tracer reports exactly the edges that single-stepping the untouched program finds.

use forksrv::Outcome;

use crate::support::coverage::{self, Edges, Place};
use crate::support::mode::Mode;
use crate::support::reference;
use crate::support::run::{AMPLE_TIME, Run, Subject};
use crate::support::sample::{build, own_symbols};

const PIE: &[&str] = &["-fPIE", "-pie"];
const FIXED: &[&str] = &["-fno-PIE", "-no-pie"];
const STATIC: &[&str] = &["-static"];
const FREESTANDING: &[&str] = &["-nostdlib", "-static", "-fno-stack-protector"];
const LEVELS: [&str; 2] = ["-O0", "-O2"];

/// Their lengths put a loop's count just below, at and above 255. The first comes again, to a warm cache.
const TEXTS: &[&[u8]] = &[b"fuzz", b"012345", b"zyxwv", b"jump tables", b"fuzz"];

fn assert_matches_reference(subject: &Subject, inputs: &[&[u8]], compared: impl Fn(&Place) -> bool) {
    let restrict = |mut edges: Edges| {
        edges.retain(|(from, _), _| compared(from));
        edges
    };
    let expected: Vec<Edges> =
        inputs.iter().map(|input| restrict(reference::edges(subject, input))).collect();
    assert!(expected.iter().all(|edges| edges.len() >= 4), "the reference saw next to nothing");

    for mode in Mode::all().filter(Mode::has_coverage) {
        for (index, found) in coverage::showmap(subject, mode, inputs).into_iter().enumerate() {
            let differences = coverage::differences(&restrict(found), &expected[index]);
            assert!(differences.is_empty(), "{mode}, {:?}, input {index}:\n{differences}", subject.target);
        }
    }
}

/// Checks the program that `source` gives at each optimisation level.
fn check(source: &str, linkage: &[&str], inputs: &[&[u8]]) {
    for level in LEVELS {
        let binary = build("sample", &[&[source, level], linkage].concat());
        let subject = Subject::new(&binary, &["@@"]);
        if linkage == STATIC {
            // Here libc is covered too, and its path depends on addresses and on the kind of file that
            // stdout is, which differ between any two starts. Only the sample's own branches can be compared.
            let own = own_symbols(&binary, source);
            assert_matches_reference(&subject, inputs, |(_, at)| own.values().any(|code| code.contains(at)));
        } else {
            assert_matches_reference(&subject, inputs, |_| true);
        }
    }
}

#[test]
fn reference_finds_the_edges_of_a_known_program() {
    let binary = build("known", &[&["known_edges.S"], FREESTANDING].concat());
    let labels = own_symbols(&binary, "known_edges.S");
    let at = |label: &str| ("known".to_owned(), labels[label].start);
    let expected = Edges::from([
        // 299 hits.
        ((at("loop_branch"), at("turn")), 44),
        ((at("loop_branch"), at("after_loop")), 1),
        ((at("callee"), at("after_call")), 1),
        ((at("indirect_jump"), at("leave")), 1),
    ]);
    assert_eq!(reference::edges(&Subject::new(binary, &["@@"]), b"x"), expected);
}

#[test]
fn branches_that_share_a_hash_and_a_destination_stay_apart() {
    const JUMPS: usize = 66_000;
    let binary = build("many", &[&["many_branches.S", &format!("-DJUMPS={JUMPS}")], FREESTANDING].concat());
    let mut executor = Subject::new(binary, &["@@"]).start(Mode::USUAL);
    for _ in 0..2 {
        assert_eq!(executor.run(b"x", AMPLE_TIME).unwrap(), Outcome::Exited(0));
        assert_eq!(executor.hits().iter().filter(|hit| hit.count == 1).count(), 2 * JUMPS);
    }
}

#[test]
fn flow_in_a_pie() {
    check("flow.c", PIE, TEXTS);
}

#[test]
fn flow_at_a_fixed_address() {
    check("flow.c", FIXED, TEXTS);
}

#[test]
fn flow_with_static_libc() {
    check("flow.c", STATIC, TEXTS);
}

#[test]
fn flow_without_libc() {
    check("freestanding.c", FREESTANDING, TEXTS);
}

#[test]
fn a_loop_of_more_than_65536_turns() {
    assert_matches_reference(&Subject::new(build("flow", &["flow.c"]), &["@@"]), &[b"+"], |_| true);
}

const THROWS: &[&[u8]] = &[b"2", b"0", b"3"];

#[test]
fn exceptions_in_a_pie() {
    check("exceptions.cpp", PIE, THROWS);
}

#[test]
fn exceptions_at_a_fixed_address() {
    check("exceptions.cpp", FIXED, THROWS);
}

#[test]
fn exceptions_with_static_libc() {
    check("exceptions.cpp", STATIC, THROWS);
}

#[test]
fn linked_and_loaded_libraries() {
    for (level, linkage) in LEVELS.into_iter().zip([FIXED, PIE]) {
        // Files with the same bytes are one module, so each gets its own name inside.
        let library =
            |name| build(name, &["library.c", level, "-shared", "-fPIC", &format!("-Wl,-rpath,/{name}")]);
        let (linked, plugin) = (library("liblinked.so"), library("plugin.so"));
        let binary =
            build("modules", &[&["modules.c", level, linked.to_str().unwrap(), "-ldl"], linkage].concat());
        let subject = Subject::new(binary, &["@@"]).env("PLUGIN", plugin);
        assert_matches_reference(&subject, &[b"plug", b"linked only", b"plug again"], |_| true);
    }
}

/// The translator keeps the rest of its code, with guesses that lead into the one and out of it.
#[test]
fn libraries_that_take_turns_at_one_address() {
    // The same code at the same offsets, and other code.
    for level in ["-O2", "-O1"] {
        let library = |name, level| {
            build(name, &["library.c", level, "-shared", "-fPIC", &format!("-Wl,-rpath,/{name}")])
        };
        let binary =
            build("modules", &["modules.c", library("liblinked.so", "-O2").to_str().unwrap(), "-ldl"]);
        let subject =
            Subject::new(binary, &["@@"]).env("A", library("a.so", "-O2")).env("B", library("b.so", level));
        let inputs = [&b"A fuzz"[..], b"B fuzz"];
        let expected = inputs.map(|input| (subject.native(input), reference::edges(&subject, input)));
        let mut executor = subject.start(Mode::USUAL);
        for (which, runs) in [(0, 600), (1, 2), (0, 2), (1, 600), (0, 2), (1, 2)] {
            for _ in 0..runs {
                assert_eq!(Run::of(&mut executor, inputs[which]).difference_from(&expected[which].0), None);
                assert_eq!(coverage::differences(&coverage::last_run(&executor), &expected[which].1), "");
            }
        }
    }
}

#[test]
fn hand_written_assembly() {
    for linkage in [PIE, FIXED] {
        let binary = build("machine", &[&["machine.c", "machine.S"], linkage].concat());
        assert_matches_reference(&Subject::new(binary, &["@@"]), &[b"\x2a", b"\x15"], |_| true);
    }
}
