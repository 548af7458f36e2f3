//! The guarded allocator: what it finds, what it leaves alone, and how a campaign uses it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use forksrv::{GuardedEnd, Native, NativeRun, Outcome, StackFrame, Target, Unguardable};

use crate::support::command::{Campaign, ptfuzz};
use crate::support::run::AMPLE_TIME;
use crate::support::sample::{MUSL, WITH_SYMBOLS, build, own_symbols, sample};
use crate::triage::{bugs_in, text};

/// An input, its error, and the function that makes it.
const ERRORS: [(&str, &str, &str); 17] = [
    ("a", "heap overflow (write)", "writes_one_past"),
    ("b", "heap overflow (read)", "reads_past"),
    ("c", "heap underflow (write)", "writes_before"),
    ("d", "heap underflow (read)", "reads_before"),
    ("e", "use after free (read)", "reads_freed"),
    ("f", "use after free (write)", "writes_freed"),
    ("g", "double free", "frees_twice"),
    ("h", "invalid free", "frees_the_middle"),
    ("i", "heap overflow (write)", "copies_one_past_and_leaks"),
    ("j", "heap overflow (write)", "overflows_early_block"),
    ("k", "use after free (read)", "uses_moved"),
    ("l", "heap overflow (read)", "sends_past"),
    ("m", "use after free (read)", "sends_freed"),
    ("n", "heap overflow (write)", "receives_past_from_a_pipe"),
    ("o", "heap overflow (write)", "receives_past_from_a_file"),
    ("p", "use after free (read)", "sends_freed_path"),
    ("q", "heap overflow (read)", "sends_unended_path"),
];

fn native(program: &Path) -> Native {
    Native::new(&Target { program: program.into(), ..Target::default() }).unwrap()
}

fn heap_error(native: &Native, input: &str) -> Option<NativeRun> {
    native.find_heap_error(input.as_bytes(), AMPLE_TIME, &GuardedEnd::BOTH).unwrap()
}

fn unusual(flags: &[&str]) -> PathBuf {
    build("heap", &[&["heap.c", "-DUNUSUAL"], flags].concat())
}

/// Stripped and dynamic, and static with each C library.
fn every_linking() -> [PathBuf; 3] {
    let with_symbols = |flags| unusual(flags).with_file_name(WITH_SYMBOLS);
    [unusual(&[]), with_symbols(&["-static-pie", "-DSTATIC"]), with_symbols(&["-static", MUSL])]
}

#[test]
fn each_error_is_named_with_its_sites() {
    for program in every_linking() {
        let (native, symbols) = (native(&program), own_symbols(&program, "heap.c"));
        let function = |stack: &[StackFrame]| {
            let own = stack.iter().filter(|frame| frame.module == program);
            own.flat_map(|frame| symbols.iter().find(|(_, extent)| extent.contains(&frame.offset.into())))
                .map(|(name, _)| name.split('.').next().unwrap().to_owned())
                .next()
        };
        for (input, kind, culprit) in ERRORS {
            let run = heap_error(&native, input).unwrap_or_else(|| panic!("{program:?}: none in {input}"));
            let (crash, block) = (&run.crash, run.crash.block.as_ref().unwrap());
            assert_eq!(run.cause().unwrap().to_string(), kind, "{program:?}, {input}");
            if culprit.starts_with("sends") || culprit.starts_with("receives") {
                // musl's wrappers have no unwind tables, so a stale frame may come between.
                assert!(
                    crash.stack.chunks(1).any(|frame| function(frame).as_deref() == Some(culprit)),
                    "{crash:?}"
                );
            } else if crash.instruction.is_none() && kind.ends_with("(write)") {
                crate::support::skip("no debug registers, so the write to a canary is not located");
            } else {
                assert_eq!(function(&crash.stack).unwrap(), culprit, "{program:?}: {crash:?}");
            }
            assert_eq!(function(&block.allocated_at).unwrap(), if input == "j" { "main" } else { "make" });
            let freed_by = match input {
                "e" | "f" | "g" | "m" | "p" => Some("unmake"),
                "k" => Some(culprit),
                _ => None,
            };
            assert_eq!(function(&block.freed_at).as_deref(), freed_by, "{program:?}, {input}");
            assert!(input != "a" || (block.offset, block.size) == (13, 13));
        }
    }
}

#[test]
fn a_correct_program_is_left_in_peace() {
    for program in every_linking() {
        for end in GuardedEnd::BOTH {
            let run = native(&program).guarded(end).unwrap().run(b"z", AMPLE_TIME, true).unwrap();
            assert_eq!(run.outcome, Outcome::Exited(0), "{program:?}: {run:?}");
        }
    }
    assert!(heap_error(&native(&unusual(&[])), "w").is_none());
    assert!(heap_error(&native(&build("exceptions", &["exceptions.cpp"])), "abc").is_none());
}

#[test]
fn more_blocks_than_mappings_are_still_checked() {
    let guarded = native(&unusual(&[])).guarded(GuardedEnd::Upper).unwrap();
    let run = guarded.run(b"x", AMPLE_TIME, false).unwrap();
    assert_eq!(run.cause().unwrap().to_string(), "heap overflow (write)");
    assert_eq!(run.crash.block.unwrap().offset, 13);
}

#[test]
fn what_cannot_be_checked_is_said_once() {
    let refusal = |program: PathBuf| native(&program).guarded(GuardedEnd::Upper).unwrap_err();
    assert_eq!(refusal(build("bugs", &["bugs.c", "-fsanitize=address"])), Unguardable::Sanitizer);
    let own = build("own", &["bugs.c", "-rdynamic", "-Wl,--defsym=malloc=main"]);
    assert_eq!(refusal(own), Unguardable::OwnAllocator("own".into()));

    let campaign = Campaign::new(&["a"]);
    let output = campaign.run(&["-E", "500", "-t", "5000"], &unusual(&["-static-pie", "-DSTATIC"]), &[]);
    assert_eq!(text(&output.stderr).matches("no heap checking: the target is static").count(), 1);
    assert_eq!(campaign.count("heap_checks"), 0);
}

#[test]
fn several_workers_check_each_entry_and_save_each_error_once() {
    let campaign = Campaign::new(&["a", "e", "0"]);
    campaign.finish(&["-j", "2", "-E", "1", "-t", "5000"], &sample("heap"), &["@@"]);
    // On a busy machine a session's time may not do for all.
    for _ in (0..10).take_while(|_| campaign.count("heap_backlog") > 0) {
        campaign.finish(&["-j", "2", "-E", "1", "-t", "5000"], &sample("heap"), &["@@"]);
    }
    let saved = campaign.finds("memory-errors");
    assert_eq!([b"a", b"e"].map(|seed| saved.iter().filter(|input| *input == seed).count()), [1, 1]);
}

#[test]
fn a_campaign_finds_the_errors_that_do_not_crash_and_triage_names_them() {
    let (campaign, unchecked) = (Campaign::new(&["0 and more"]), Campaign::new(&["0 and more"]));
    let options = ["-E", "30000", "-t", "5000"];
    campaign.finish(&options, &sample("heap"), &["@@"]);
    unchecked.finish(&[&options[..], &["--no-heap-check"]].concat(), &sample("heap"), &["@@"]);
    assert_eq!(campaign.finds("queue"), unchecked.finds("queue"));
    assert!(unchecked.finds("memory-errors").is_empty());
    // Each session has its own allowance.
    for _ in 0..2 {
        campaign.finish(&["-E", "1", "-t", "5000"], &sample("heap"), &["@@"]);
    }
    assert_eq!(campaign.count("heap_backlog"), 0);
    let saved: BTreeSet<u8> = campaign.finds("memory-errors").iter().map(|input| input[0]).collect();
    assert_eq!(saved, BTreeSet::from(*b"abcdefijklmnopq"));

    let bugs = bugs_in(&campaign.out());
    assert_eq!(bugs.len(), ERRORS.len(), "{bugs:#?}");
    for bug in &bugs {
        let minimised = std::fs::read_to_string(bug["minimised"].as_str().unwrap()).unwrap();
        let &(input, kind, _) = ERRORS.iter().find(|(input, ..)| *input == minimised).unwrap();
        assert_eq!(bug["kind"], kind);
        let replay = ptfuzz().arg("replay").arg(bug["minimised"].as_str().unwrap()).output().unwrap();
        assert_eq!(replay.status.code(), Some(2));
        assert!(text(&replay.stderr).contains(kind) && text(&replay.stderr).contains("allocated at:"));
        // Valgrind, as a second opinion.
        if ["a", "e"].contains(&input) {
            let shell = Command::new("sh").args(["-c", bug["command"].as_str().unwrap()]).output().unwrap();
            assert_eq!(shell.status.code(), Some(99), "{}; run scripts/test", text(&shell.stderr));
        }
    }

    let small = campaign.out().join("small");
    std::fs::write(&small, "e with a tail").unwrap();
    let tmin = ptfuzz().args(["tmin", "-i"]).arg(&small).arg("-o").arg(&small).arg(sample("heap")).output();
    assert!(text(&tmin.unwrap().stderr).contains("keeping the bug: use after free"));
    assert_eq!(std::fs::read(&small).unwrap(), b"e");
}
