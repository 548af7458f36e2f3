//! Traces from real hardware. They are third-party data, kept beside the checkout.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use pt_decoder::packet::{Packet, Parser};
use pt_decoder::{Decoder, Edge, reference};

use crate::case::{self, Case};

pub const CASES: [&str; 4] = ["unzip", "mruby", "qemu", "icelake_kernel"];

pub fn folder(name: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/pt-traces").join(name);
    if !path.exists() {
        // Written directly, because the test harness hides `eprintln!`.
        let _ = writeln!(std::io::stderr(), "SKIPPED: no recorded traces at {}", path.display());
    }
    path.exists().then_some(path)
}

fn lines(edges: &[Edge]) -> String {
    edges.iter().map(|edge| format!("{edge}\n")).collect()
}

fn for_each_case(check: impl Fn(&str, &Case, &str, u64)) {
    for name in CASES {
        let Some(folder) = folder(name) else { return };
        let expected = String::from_utf8(case::read(&folder.join("expected.edges"))).unwrap();
        let overflows = case::read_json(&folder.join("case.json"))["totals"]["overflows"].as_u64().unwrap();
        check(name, &Case::load(&folder), &expected, overflows);
    }
}

#[test]
fn edges_are_the_expected_ones_cold_and_warm() {
    for_each_case(|name, case, expected, overflows| {
        let mut image = case.image();
        for mut decoder in [Decoder::new(&case.filter), Decoder::with_return_compression(&case.filter)] {
            for _ in 0..3 {
                let summary = decoder.decode(&case.traces[0], &mut image);
                assert_eq!((summary.first_error, summary.overflows), (None, overflows), "{name}");
                assert!(lines(&decoder.sorted_edges()) == expected, "{name}");
            }
        }
    });
}

#[test]
fn pieces_of_any_size_give_the_same_edges() {
    for_each_case(|name, case, expected, _| {
        let mut image = case.image();
        let mut decoder = Decoder::new(&case.filter);
        for size in [1, 7, 4096] {
            decoder.begin();
            case.traces[0].chunks(size).for_each(|piece| decoder.feed(piece, &mut image));
            assert_eq!(decoder.finish().first_error, None, "{name} in pieces of {size}");
            assert!(lines(&decoder.sorted_edges()) == expected, "{name} in pieces of {size}");
        }
    });
}

#[test]
fn the_reference_gives_the_expected_edges() {
    for_each_case(|name, case, expected, overflows| {
        let decoded = reference::decode(&case.traces[0], &case.filter, &mut case.image());
        assert_eq!((decoded.first_error, decoded.overflows), (None, overflows), "{name}");
        assert!(lines(&decoded.edges) == expected, "{name}");
    });
}

/// The name that libipt gives to the packet's type.
fn type_name(packet: Packet) -> String {
    match packet {
        Packet::ShortTnt(_) => "tnt_8".into(),
        Packet::Tip(_) => "tip".into(),
        Packet::TipPge(_) => "tip_pge".into(),
        Packet::TipPgd(_) => "tip_pgd".into(),
        Packet::Fup(_) => "fup".into(),
        Packet::ModeExec { .. } => "mode_exec".into(),
        Packet::ModeTsx { .. } => "mode_tsx".into(),
        other => format!("{other:?}").to_lowercase(),
    }
}

#[test]
fn packet_counts_are_the_expected_ones() {
    let Some(folder) = folder("packets-only") else { return };
    for (name, expected) in case::read_json(&folder.join("expected.json")).as_object().unwrap() {
        let trace = case::read(&folder.join(name));
        let mut counts = BTreeMap::<String, u64>::new();
        let (mut bits, mut taken, mut ip_sum, mut last_ip) = (0, 0, 0u64, 0);
        let mut parser = Parser::default();
        let mut rest = &trace[..];
        while let Some((packet, len)) = parser.parse(rest).unwrap() {
            rest = &rest[len..];
            *counts.entry(type_name(packet)).or_default() += 1;
            match packet {
                Packet::Psb => last_ip = 0,
                Packet::ShortTnt(results) => (bits, taken) = (bits + results.len(), taken + results.taken()),
                Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
                    if let Some(address) = ip.expand(last_ip) {
                        (last_ip, ip_sum) = (address, ip_sum.wrapping_add(address));
                    }
                }
                _ => {}
            }
        }
        let found = serde_json::json!({
            "bytes": trace.len() - rest.len(),
            "packets": counts,
            "tnt_bits": bits,
            "tnt_taken": taken,
            "ip_sum": format!("{ip_sum:#x}"),
        });
        assert_eq!(&found, expected, "{name}");
    }
}
