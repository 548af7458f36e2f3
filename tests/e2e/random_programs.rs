//! The translator against the processor: seeded random assembly that keeps flags and registers live across every
//! kind of branch, compared with native runs for its results and with single-stepping for its edges.

use std::fmt::Write;
use std::fs;

use forksrv::Tracer;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::coverage::{differences, last_run};
use crate::support::mode::Mode;
use crate::support::run::{Run, Subject};
use crate::support::sample::build;
use crate::support::{folder, reference};

const FUNCTIONS: usize = 24;
const BLOCKS: usize = 10;

/// Each register by its 64-, 32- and 8-bit name.
#[rustfmt::skip]
pub const REGISTERS: [[&str; 3]; 15] = [
    ["rax", "eax", "al"], ["rcx", "ecx", "cl"], ["rdx", "edx", "dl"], ["rbx", "ebx", "bl"], ["rbp", "ebp", "bpl"],
    ["rsi", "esi", "sil"], ["rdi", "edi", "dil"], ["r8", "r8d", "r8b"], ["r9", "r9d", "r9b"],
    ["r10", "r10d", "r10b"], ["r11", "r11d", "r11b"], ["r12", "r12d", "r12b"], ["r13", "r13d", "r13b"],
    ["r14", "r14d", "r14b"], ["r15", "r15d", "r15b"],
];
const CONDITIONS: [&str; 16] =
    ["o", "no", "b", "ae", "e", "ne", "be", "a", "s", "ns", "p", "np", "l", "ge", "le", "g"];

/// An instruction that does not branch, and leaves no flag undefined that a later one could read.
pub fn instruction(rng: &mut SmallRng) -> String {
    let ([a64, a32, a8], [b64, b32, b8]) = (*REGISTERS.choose(rng).unwrap(), *REGISTERS.choose(rng).unwrap());
    let operation = ["add", "adc", "sub", "sbb", "cmp", "and", "or", "xor", "mov"].choose(rng).unwrap();
    let condition = CONDITIONS.choose(rng).unwrap();
    let cell = format!("[rip + state + {}]", 8 * rng.random_range(0..32));
    match rng.random_range(0..16) {
        0 => format!("{operation} {a64}, {b64}"),
        1 => format!("{operation} {a32}, {b32}"),
        2 => format!("{operation} {a8}, {b8}"),
        3 => format!("{operation} {a64}, {cell}"),
        4 => format!("{operation} {cell}, {a32}"),
        5 => format!("{operation} dword ptr {cell}, {}", rng.random::<i32>()),
        6 => format!("mov {a64}, {cell}"),
        7 => format!("mov {a32}, {}", rng.random_range(0..3)),
        8 => format!("{} {a64}", ["inc", "dec", "neg", "not"].choose(rng).unwrap()),
        9 => format!("set{condition} {a8}"),
        10 => format!("cmov{condition} {a32}, {b32}"),
        // By zero, which changes no flag, or by one, which defines them all.
        11 => format!("set{condition} cl; {} {a64}, cl", ["shl", "sar", "rcl"].choose(rng).unwrap()),
        12 => format!("xchg {cell}, ah"),
        13 => format!("cmpxchg {cell}, {a64}"),
        14 => format!("mov [rsp - 128], {a64}; jmp 1f; 1: xchg [rsp - 128], {b64}"),
        _ => format!("lea {a64}, [{b64} + {}]", rng.random::<i32>()),
    }
}

/// Goes to one of two labels, by an indirect `jmp` or `call`.
fn indirect(rng: &mut SmallRng, branch: &str, [first, second]: [String; 2]) -> String {
    let ([register, ..], condition) = (REGISTERS.choose(rng).unwrap(), CONDITIONS.choose(rng).unwrap());
    // The register is put back, since an address would differ from run to run.
    let choose =
        format!("lea {register}, [rip + {first}]; j{condition} 1f; lea {register}, [rip + {second}]; 1:");
    format!(
        "push {register}; {choose} mov [rip + chosen], {register}; pop {register}; {branch} [rip + chosen]"
    )
}

/// Branches go forward and calls to later functions, so it ends. The input fills the 256 bytes at `state`.
pub fn program(rng: &mut SmallRng, instruction: fn(&mut SmallRng) -> String) -> String {
    let mut text = String::from(".intel_syntax noprefix\n.globl _start\n_start:\n");
    text += "mov rdi, [rsp + 16]; xor esi, esi; mov eax, 2; syscall\n";
    text += "mov edi, eax; lea rsi, [rip + state]; mov edx, 256; xor eax, eax; syscall\n";
    for (index, [register, ..]) in REGISTERS.iter().enumerate() {
        writeln!(text, "mov {register}, [rip + state + {}]", 8 * index).unwrap();
    }
    for function in 0..FUNCTIONS {
        writeln!(text, "call f{function}_0").unwrap();
    }
    for (index, [register, ..]) in REGISTERS.iter().enumerate() {
        writeln!(text, "mov [rip + state + {}], {register}", 256 + 8 * index).unwrap();
    }
    text += "mov edi, 1; lea rsi, [rip + state]; mov edx, 376; mov eax, 1; syscall\n";
    text += "xor edi, edi; mov eax, 231; syscall\n";

    for function in 0..FUNCTIONS {
        for block in 0..BLOCKS {
            writeln!(text, "f{function}_{block}:").unwrap();
            (0..rng.random_range(0..5)).for_each(|_| writeln!(text, "{}", instruction(rng)).unwrap());
            let later = [(); 2].map(|()| format!("f{function}_{}", rng.random_range(block + 1..=BLOCKS)));
            let callees = [(); 2].map(|()| format!("f{}_0", rng.random_range(function + 1..=FUNCTIONS)));
            let ending = match rng.random_range(0..12) {
                0 => format!("jmp {}", later[0]),
                1 => indirect(rng, "jmp", later),
                2 => format!("call {}", callees[0]),
                3 => indirect(rng, "call", callees),
                4 => format!("{} 1f; jmp {}; 1:", ["jrcxz", "loop", "loopne"].choose(rng).unwrap(), later[0]),
                5 => format!("j{} 1f; ret; 1:", CONDITIONS.choose(rng).unwrap()),
                _ => format!("j{} {}", CONDITIONS.choose(rng).unwrap(), later[0]),
            };
            writeln!(text, "{ending}").unwrap();
        }
        writeln!(text, "f{function}_{BLOCKS}: ret").unwrap();
    }
    text + &format!("f{FUNCTIONS}_0: ret\n.bss\nchosen: .skip 8\nstate: .skip 376\n")
}

#[test]
fn random_programs_give_native_results_and_exact_edges() {
    for seed in 0..6 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let folder = folder();
        let source = folder.path().join("random.s");
        fs::write(&source, program(&mut rng, instruction)).unwrap();
        // The code cache lies within reach of the first's data, and out of reach of the second's.
        let linkage = ["-static-pie", "-static"][seed as usize % 2];
        let subject =
            Subject::new(build("random", &[source.to_str().unwrap(), "-nostdlib", linkage]), &["@@"]);
        let inputs: Vec<[u8; 256]> = (0..30).map(|_| rng.random()).collect();
        let native: Vec<Run> = inputs.iter().map(|input| subject.native(input)).collect();
        let edges = reference::edges(&subject, &inputs[0]);

        for mode in Mode::all().filter(|mode| mode.has_coverage() && mode.reset == forksrv::Reset::Snapshot) {
            let mut executor = subject.start(mode);
            // Enough runs for the translator to lay the code out again by its heat.
            for round in 0..if mode.tracer == Tracer::Soft { 40 } else { 1 } {
                for (index, (input, native)) in inputs.iter().zip(&native).enumerate() {
                    let context = format!("seed {seed}, {mode}, round {round}, input {index}");
                    assert_eq!(Run::of(&mut executor, input).difference_from(native), None, "{context}");
                    if index == 0 {
                        assert_eq!(differences(&last_run(&executor), &edges), "", "{context}");
                    }
                }
            }
        }
    }
}
