//! `ptfuzz decode`, run as a user would.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use pt_decoder::Encoder;
use tempfile::TempDir;

/// `call 0x1007; syscall; 0x1007: dec ecx; jnz 0x1007; ret`, at 0x1000.
const CODE: [u8; 12] = [0xe8, 2, 0, 0, 0, 0x0f, 0x05, 0xff, 0xc9, 0x75, 0xfc, 0xc3];
const EDGES: &str = "1009 1007 20\n1009 100b 1\n100b 1005 1\n";

struct Output {
    success: bool,
    stdout: String,
    stderr: String,
}

fn decode(folder: &Path, args: &[&str]) -> Output {
    let output =
        Command::new(env!("CARGO_BIN_EXE_ptfuzz")).current_dir(folder).arg("decode").args(args).output();
    let output = output.unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!stderr.contains("panicked"), "{stderr}");
    Output { success: output.status.success(), stdout, stderr }
}

fn trace(compress_return: bool) -> Vec<u8> {
    let mut encoder = Encoder::new();
    encoder.begin();
    encoder.enable(0x1000);
    (0..21).for_each(|turn| encoder.conditional(0x1009, turn < 20));
    if compress_return {
        encoder.conditional(0x100b, true);
    } else {
        encoder.ret(0x100b, 0x1005);
    }
    encoder.disable(None);
    encoder.finish().to_vec()
}

/// A folder with `code.bin` and `trace`.
fn folder_with(trace: &[u8]) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("code.bin"), CODE).unwrap();
    fs::write(folder.path().join("trace"), trace).unwrap();
    folder
}

fn record(kind: u32, words: &[u64], tail: &[u8]) -> Vec<u8> {
    let user_space = 2;
    let header = u64::from(kind) | user_space << 32 | ((8 + 8 * words.len() + tail.len()) as u64) << 48;
    [header].iter().chain(words).flat_map(|word| word.to_le_bytes()).chain(tail.iter().copied()).collect()
}

/// A perf.data file in which each of `files` is mapped at 0x1000, and `cpus` CPUs ran `trace`.
fn perf_data(files: &[&str], cpus: u64, trace: &[u8]) -> Vec<u8> {
    let mut data = record(70, &[1], &[]);
    for file in files {
        data.extend(record(10, &[0, 0x1000, 0x1000, 0, 0, 0, 0, 5], format!("{file:\0<32}").as_bytes()));
    }
    // Chunks of 11 bytes cut packets in two and need padding.
    for (index, chunk) in trace.chunks(11).enumerate() {
        for cpu in 0..cpus {
            data.extend(record(71, &[16, 11 * index as u64, 0, cpu, cpu], &[]));
            data.extend(chunk.iter().chain(&[0; 16]).take(16));
        }
    }
    let header = [104, 0, 0, 0, 104, data.len() as u64, 0, 0, 0, 0, 0, 0].map(u64::to_le_bytes);
    [b"PERFILE2", header.as_flattened(), &data].concat()
}

#[test]
fn recorded_traces_give_their_expected_edges() {
    for name in ["unzip", "mruby", "qemu", "icelake_kernel"] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/pt-traces").join(name);
        let Ok(case) = fs::read(folder.join("case.json")) else {
            let _ = writeln!(std::io::stderr(), "SKIPPED: no recorded trace at {}", folder.display());
            continue;
        };
        let case: serde_json::Value = serde_json::from_slice(&case).unwrap();
        let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
        let mut args = vec!["trace.pt".to_owned()];
        for segment in case["segments"].as_array().unwrap() {
            args.push(format!("--code={}@{}", text(&segment["file"]), text(&segment["vaddr"])));
        }
        for range in case["ip_filter"].as_array().unwrap() {
            args.push(format!("--range={}-{}", text(&range[0]), text(&range[1])));
        }
        let expected = fs::read_to_string(folder.join("expected.edges")).unwrap();
        for extra in [None, Some("--reference"), Some("--repeat=3")] {
            let output = decode(&folder, &args.iter().map(String::as_str).chain(extra).collect::<Vec<_>>());
            assert!(output.success && output.stdout == expected, "{name} {extra:?}: {}", output.stderr);
            assert_eq!(output.stderr.contains("overflows: 1"), case["totals"]["overflows"] == 1);
        }
    }
}

#[test]
fn return_compression_needs_no_option() {
    for compressed in [false, true] {
        let output = decode(folder_with(&trace(compressed)).path(), &["trace", "--code", "code.bin@0x1000"]);
        assert_eq!((output.success, &*output.stdout, &*output.stderr), (true, EDGES, ""));
    }
}

#[test]
fn perf_data_names_its_own_code_and_its_cpus_add_up() {
    let folder = folder_with(&perf_data(&["code.bin", "code.bin"], 2, &trace(true)));
    for args in [&["trace"][..], &["trace", "--reference"]] {
        let output = decode(folder.path(), args);
        assert!(output.success, "{}", output.stderr);
        assert_eq!(output.stdout, "1009 1007 40\n1009 100b 2\n100b 1005 2\n");
    }
}

#[test]
fn code_that_perf_data_cannot_supply_is_named_and_can_be_given() {
    for (files, advice) in [
        (
            &["gone\x1b[2J"][..],
            "gone\\u{1b}[2J, which cannot be read here, so pass a copy with --code FILE@0x1000",
        ),
        (&["code.bin", "other.bin"], "both code.bin and other code"),
    ] {
        let folder = folder_with(&perf_data(files, 1, &trace(false)));
        let output = decode(folder.path(), &["trace"]);
        assert!(!output.success && output.stdout.is_empty());
        assert!(output.stderr.contains(advice), "{}", output.stderr);
        assert_eq!(decode(folder.path(), &["trace", "--code", "code.bin@0x1000"]).stdout, EDGES);
    }
}

#[test]
fn damage_fails_with_its_offset_after_the_good_edges() {
    let good = trace(false);
    let folder = folder_with(&[&good[..20], &[0x05], &good].concat());
    let output = decode(folder.path(), &["trace", "--code", "code.bin@0x1000"]);
    assert_eq!((output.success, &*output.stdout), (false, EDGES));
    assert!(output.stderr.contains("at trace offset 0x14"), "{}", output.stderr);
}

#[test]
fn bad_input_names_its_cause() {
    let whole = perf_data(&[], 1, &trace(false));
    let cases: [(&[u8], &[&str], &str); 12] = [
        (b"", &["missing"], "No such file"),
        (b"", &["."], "not a regular file"),
        (b"", &["trace"], "it is empty"),
        (b"plain text", &["trace"], "not Intel PT"),
        (b"plain text", &["trace", "--reference"], "libipt"),
        (&trace(false), &["trace"], "add it with --code"),
        (&trace(false), &["trace", "--code", "code.bin"], "code.bin@0x400000"),
        (&trace(false), &["trace", "--code", "missing@0x1000"], "the code in missing"),
        (&trace(false), &["trace", "--range", "0x2-0x1"], "above the start"),
        (b"PERFILE2\x10\0\0\0\0\0\0\0", &["trace"], "to a pipe"),
        (&whole[..150], &["trace"], "copied in full"),
        (&perf_data(&[], 0, &[]), &["trace"], "no Intel PT data"),
    ];
    for (contents, args, cause) in cases {
        let output = decode(folder_with(contents).path(), args);
        assert!(!output.success && output.stderr.contains(cause), "{cause}: {}", output.stderr);
    }
}

#[test]
fn a_trace_that_libipt_has_no_memory_for_is_refused() {
    let folder = folder_with(&trace(false));
    fs::File::options().write(true).open(folder.path().join("trace")).unwrap().set_len(16 << 30).unwrap();
    let mut capped = Command::new("prlimit");
    capped.args(["--as=2000000000", env!("CARGO_BIN_EXE_ptfuzz"), "decode", "--reference", "trace"]);
    let output = capped.current_dir(&folder).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("leave out --reference"), "{output:?}");
}
