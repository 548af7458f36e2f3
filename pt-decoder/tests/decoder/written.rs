//! Traces written out byte by byte, for what neither the recordings nor the encoder hold.

use pt_decoder::packet::PSB;
use pt_decoder::{Decoder, Error, ErrorKind, Image, Summary, reference};

/// ```text
/// 1000 nop    1001 jz 1000    1003 jmp rax    1005 ret    1006 syscall
/// 1008 jmp 1008    100a ud2    100c jz 100e    100e jz 1010
/// ```
const CODE: [u8; 16] =
    [0x90, 0x74, 0xfd, 0xff, 0xe0, 0xc3, 0x0f, 0x05, 0xeb, 0xfe, 0x0f, 0x0b, 0x74, 0x00, 0x74, 0x00];

/// Bytes from words: a packet's name with an address after a colon, TNT results, or hexadecimal.
fn assemble(script: &str) -> Vec<u8> {
    let packet = |word: &str| -> Vec<u8> {
        let (name, address) = word.split_once(':').unwrap_or((word, ""));
        let with_ip = |opcode: u8| match u16::from_str_radix(address, 16) {
            Ok(address) => [&[0x20 | opcode][..], &address.to_le_bytes()].concat(),
            Err(_) => vec![opcode],
        };
        match name {
            "psb" => PSB.to_vec(),
            "psbend" => vec![0x02, 0x23],
            "ovf" => vec![0x02, 0xf3],
            "tip" => with_ip(0x0d),
            "pge" => with_ip(0x11),
            "pgd" => with_ip(0x01),
            "fup" => with_ip(0x1d),
            _ if name.starts_with(['T', 'N']) => {
                vec![name.chars().fold(1, |bits, result| bits << 1 | u8::from(result == 'T')) << 1]
            }
            _ => (0..name.len())
                .step_by(2)
                .map(|at| u8::from_str_radix(&name[at..at + 2], 16).unwrap())
                .collect(),
        }
    };
    script.split_whitespace().flat_map(packet).collect()
}

fn image() -> Image {
    let mut image = Image::default();
    image.add(0x1000, CODE.to_vec());
    image
}

fn edges(decoder: &Decoder) -> String {
    decoder.sorted_edges().iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

/// Decodes cold, warm and a byte at a time, which must all agree.
#[track_caller]
fn decode(script: &str) -> (String, Summary) {
    let trace = assemble(script);
    let mut decoder = Decoder::new(&[0x1000..0x1010, 0x2000..0x3000]);
    let summary = decoder.decode(&trace, &mut image());
    let cold = (edges(&decoder), summary);
    let summary = decoder.decode(&trace, &mut image());
    assert_eq!((edges(&decoder), summary), cold, "warm: {script}");
    decoder.begin();
    trace.chunks(1).for_each(|byte| decoder.feed(byte, &mut image()));
    let summary = decoder.finish();
    assert_eq!((edges(&decoder), summary), cold, "in pieces: {script}");
    cold
}

/// `script` follows an empty PSB+, and must decode without errors.
#[track_caller]
fn check(script: &str, expected: &str) {
    let (edges, summary) = decode(&format!("psb psbend {script}"));
    assert_eq!((&*edges, summary.first_error), (expected, None), "{script}");
    assert_eq!(summary.overflows as usize, script.matches("ovf").count(), "{script}");
}

#[test]
fn packets_without_control_flow_are_skipped() {
    let packets = [
        ("TSC", "1906060606060606"),
        ("MTC", "5906"),
        ("TMA", "02730606000600"),
        ("CYC", "0b 0f0706"),
        ("CBR", "02030606"),
        ("PIP", "0243060606060606"),
        ("VMCS", "02c80606060606"),
        ("MNT", "02c3880606060606060606"),
        ("PTW", "021206060606 02320606060606060606"),
        ("PTW and FUP", "029206060606 fup:1000 02b20606060606060606 fup:1000"),
        ("MWAIT, PWRE, EXSTOP, PWRX", "02c20606060606060606 02220606 0262 02a20606060606"),
        ("EXSTOP and FUP", "02e2 fup:1000"),
        ("EVD, CFE", "0253060606060606060606 02130106 02138206 fup:1000"),
        ("a block of 4-byte items", "026381 0406060606 0c06060606 0233"),
        ("a block of 8-byte items and FUP", "026301 040606060606060606 02b3 fup:1000"),
        ("TRIG", "d90006 d98006 fup:1000"),
        ("MODE.Exec and FUP", "9905 fup:1000"),
        ("TSX begin and commit", "9921 fup:1000 9920 fup:1001"),
    ];
    for (name, bytes) in packets {
        let (edges, summary) = decode(&format!("psb psbend pge:1000 T {bytes} N pgd"));
        assert_eq!((&*edges, summary), ("1001 1000 1, 1001 1003 1", Summary::default()), "{name}");
    }
}

#[test]
fn the_reference_skips_event_tracing_and_gives_up_on_endless_loops() {
    let decode =
        |script| reference::decode(&assemble(&format!("psb 9901 psbend {script}")), &[], &mut image());
    let interrupted = decode("pge:1000 T 02130106 fup:1000 pgd");
    assert_eq!((interrupted.edges.len(), interrupted.first_error), (1, None));
    assert_eq!(decode("pge:1008 T").errors, 1);
}

#[test]
fn deferred_tips_are_matched_in_order() {
    check("pge:1000 NNT tip:1000 5906 tip:1001 pgd", "1001 1000 1, 1001 1003 2, 1003 1000 1, 1003 1001 1");
}

#[test]
fn far_transfers_and_asynchronous_events_make_no_edge() {
    check("pge:1006 tip:1000 T", "1001 1000 1");
    check("pge:1000 fup:1001 tip:1005 tip:1000", "1005 1000 1");
    check("pge:1000 9921 fup:1000 T 9922 fup:1001 tip:1005 tip:1006 pgd", "1001 1000 1, 1005 1006 1");
    check("pge:1008 fup:1008 pgd pge:100a fup:100a pgd pge:1000 T", "1001 1000 1");
}

#[test]
fn leaving_traced_code_makes_no_edge() {
    check("pge:1000 pgd pge:1003 pgd:5000 pge:100e pgd:1010", "");
    check("pge:1008 fup:1008 pgd pge:1003 tip:0 fup:0 pgd", "");
    check("pge:1003 tip:2000 fup:2000 pgd", "");
    check("pge:1000 T 0283 pge:1000 T", "1001 1000 2");
}

#[test]
fn a_branch_to_the_next_instruction_has_one_edge() {
    check("pge:100c T pgd pge:100c N pgd", "100c 100e 2");
}

#[test]
fn no_edge_spans_an_overflow() {
    check("pge:1000 NT ovf fup:1005 tip:1000", "1001 1003 1, 1005 1000 1");
    check("pge:1003 psb ovf pge:1000 T", "1001 1000 1");
    check("pge:1000 fup:1000 ovf fup:1000 T", "1001 1000 1");
}

#[test]
fn errata_are_survived() {
    let scripts = [
        ("BDM70", "psb 9901 fup:1000 psbend pge:1000 T"),
        ("SKD007", "pge:1003 0f ovf fup:1000 T"),
        ("SKD010", "pge:1003 ovf TN tip:1000 T"),
        ("SKD022", "pge:1000 T fup:1000 pgd"),
        ("APL11", "pge:1003 ovf pgd pge:1000 T"),
        ("APL12", "ovf fup:5000 pge:1000 T"),
    ];
    for (_erratum, script) in scripts {
        check(script, "1001 1000 1");
    }
}

#[test]
fn a_wrong_target_before_an_abort_is_an_error_and_decoding_goes_on() {
    // Erratum BDM64.
    let (edges, summary) = decode("psb psbend pge:1003 tip:1005 9922 fup:1000 tip:1001 T");
    assert!(edges.contains("1001 1000 1"));
    assert_eq!((summary.errors, summary.resyncs), (1, 1));
}

#[test]
fn errors_give_their_offset_and_decoding_resumes_at_the_next_psb() {
    let cases = [
        ("pge:1000", "05", ErrorKind::BadPacket),
        ("pge:1000", "ad", ErrorKind::BadPacket),
        ("pge:1000", "99e0", ErrorKind::BadPacket),
        ("pge:1000", "02a3000000000000", ErrorKind::BadPacket),
        ("", "T", ErrorKind::UnexpectedPacket),
        ("", "psbend", ErrorKind::UnexpectedPacket),
        ("pge:1000", "pge:1000", ErrorKind::UnexpectedPacket),
        ("pge:1003", "tip", ErrorKind::UnexpectedPacket),
        ("pge:1000", "tip:1000", ErrorKind::Mismatch(0x1001)),
        ("pge:1003 T", "pgd", ErrorKind::Mismatch(0x1003)),
        ("pge:100a", "T", ErrorKind::Mismatch(0x100a)),
        ("pge:2000", "T", ErrorKind::NoCode(0x2000)),
        ("pge:1005", "T", ErrorKind::CompressedReturn(0x1005)),
        ("psb fup:1000 9902", "psbend", ErrorKind::Not64Bit(0x1001)),
        ("9902", "pge:1000", ErrorKind::Not64Bit(0x1000)),
    ];
    for (before, bad, kind) in cases {
        let offset = assemble(&format!("psb psbend {before}")).len() as u64;
        let (edges, summary) = decode(&format!("psb psbend {before} {bad} N psb 9901 fup:1000 psbend T"));
        let expected =
            Summary { errors: 1, resyncs: 1, first_error: Some(Error { offset, kind }), ..summary };
        assert_eq!((&*edges, summary), ("1001 1000 1", expected), "{before} {bad}");
    }
}

#[test]
fn a_psb_is_found_inside_a_packet_at_fault() {
    for before in ["2d", "T 2d"] {
        let (edges, summary) = decode(&format!("psb psbend {before} psb fup:1000 psbend T"));
        assert_eq!((&*edges, summary.errors), ("1001 1000 1", 1), "{before}");
    }
}

#[test]
fn a_missing_start_or_end_is_reported() {
    for script in ["", "000000", "pge:1000 T", "T 0282 psb psbend"] {
        assert_eq!(
            decode(script).1.first_error,
            Some(Error { offset: 0, kind: ErrorKind::NoPsb }),
            "{script}"
        );
    }
    assert!(decode("0000 psb psbend").1.is_complete());
    let (edges, summary) = decode("psb psbend pge:1000 N 2d00");
    assert_eq!((&*edges, summary), ("1001 1003 1", Summary { cut_short: true, ..Summary::default() }));
}

#[test]
fn rewritten_code_is_read_again_after_invalidation() {
    let trace = assemble("psb psbend pge:1000 T");
    let (mut decoder, mut image) = (Decoder::new(&[]), Image::default());
    assert_eq!(decoder.decode(&trace, &mut image).errors, 1);

    for (bytes, expected) in [(CODE.to_vec(), "1001 1000 1"), (vec![0x74, 0x03], "1000 1005 1")] {
        image.add(0x1000, bytes);
        decoder.invalidate(0x1000..0x1002);
        assert!(decoder.decode(&trace, &mut image).ids_reset);
        assert_eq!(edges(&decoder), expected);
    }

    decoder.invalidate(0x8000..0x9000);
    assert_eq!(decoder.decode(&trace, &mut Image::default()), Summary::default());
    assert_eq!(decoder.hits().collect::<Vec<_>>(), [(0, 1)]);
}
