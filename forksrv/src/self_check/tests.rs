//! The self-check under emulated PT, sound and damaged.

use std::assert_matches;

use super::*;
use crate::Reset;

fn check(pt: Setup, reset: Option<Reset>) -> Checked {
    SelfCheck::new(&Config { pt, reset, ..Config::default() }).unwrap().pt(Tracer::PtEmulated)
}

fn check_damaged(damage: fn(&Setup, &mut Vec<u8>)) -> Checked {
    check(Setup { plain_emulation: true, damage: Some(damage), ..Setup::default() }, None)
}

#[track_caller]
fn assert_fails(damage: fn(&Setup, &mut Vec<u8>), cause: &str) -> Checked {
    let checked = check_damaged(damage);
    assert!(checked.working.is_none() && checked.failures.len() == 4, "{}", checked.summary());
    assert!(checked.summary().contains(cause), "{}", checked.summary());
    checked
}

#[test]
fn sound_pt_passes_under_each_reset_with_and_without_filters() {
    for reset in [Reset::Snapshot, Reset::Fork] {
        for no_filters in [false, true] {
            let checked = check(Setup { no_filters, ..Setup::default() }, Some(reset));
            assert_eq!(checked.summary(), "Intel PT passed its self-check");
            assert_eq!(checked.working.unwrap().no_filters, no_filters);
        }
    }
}

#[test]
fn silence_fails() {
    assert_fails(|_, trace| trace.clear(), "the trace is empty");
}

#[test]
fn a_trace_without_its_psb_fails_and_is_saved() {
    let checked = assert_fails(|_, trace| drop(trace.drain(..16)), "does not start with a PSB");
    let folder = tempfile::tempdir().unwrap();
    checked.failures[0].save(folder.path()).unwrap();
    let read = |name| fs::read(folder.path().join(name)).unwrap();
    assert!(read("code-0x400000.bin").starts_with(routine::bytes()));
    assert!(read("trace.pt").starts_with(&[0x99]), "MODE.Exec follows the PSB");
}

/// PT has no checksum, so only the known counts can show this.
#[test]
fn a_valid_trace_that_ends_early_fails() {
    // The PSB+ and nothing else.
    assert_fails(|_, trace| trace.truncate(20), "the PT decoder counts 0");
}

#[test]
fn a_ring_that_loses_bytes_silently_fails() {
    assert_fails(|_, trace| trace.truncate(trial::RING_SIZE / 2), "was not reported as cut");
}

#[test]
fn faulty_filters_and_holder_are_given_up_alone() {
    let checked = check_damaged(|setup, trace| trace.retain(|_| setup.no_filters));
    assert_matches!(checked.working, Some(Setup { no_filters: true, no_holder: false, .. }));
    assert!(checked.summary().contains("only without address filters"));

    let checked = check_damaged(|setup, trace| trace.retain(|_| setup.no_holder));
    assert_matches!(checked.working, Some(Setup { no_filters: false, no_holder: true, .. }));
}

#[test]
fn after_a_failure_auto_takes_soft_and_pt_is_refused() {
    let failed = || check_damaged(|_, trace| trace.clear());
    let (tracer, why, _) = crate::executor::choice::settle(None, failed()).unwrap();
    assert_eq!((tracer, why.lines().count()), (Tracer::Soft, 1));
    assert!(why.contains("failed its self-check: the trace is empty"), "{why}");

    let refusal = crate::executor::choice::settle(Some(Tracer::Pt), failed()).unwrap_err().to_string();
    assert!(refusal.contains("the trace is empty") && refusal.contains("doctor --save"), "{refusal}");
}
