//! The log of comparisons against the processor: seeded random assembly, single-stepped for its operands and run
//! natively for its results.

use std::collections::HashMap;
use std::fs;

use forksrv::{Comparer, Comparison, Config, Operands, Output};
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use nix::libc::{self, user_regs_struct};
use nix::sys::ptrace::{self, regset};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::random_programs::{self, REGISTERS};
use crate::support::folder;
use crate::support::reference::{self, Tracee};
use crate::support::run::{AMPLE_TIME, Run, Subject};
use crate::support::sample::{build, sample};

/// Every site logs at least this many executions.
const LEAST_ALLOWANCE: usize = 16;

/// A function that does nothing, and a page that has no neighbour above.
const APPENDIX: &str = ".balign 4096\n.skip 4096\nbrink:\n.text\nnothing: ret\n";

/// An instruction or a few that compare, or any other. No address stays in a register.
fn instruction(rng: &mut SmallRng) -> String {
    let ([a64, a32, a8], [_, b32, _]) = (*REGISTERS.choose(rng).unwrap(), *REGISTERS.choose(rng).unwrap());
    let [here, there] = [(); 2].map(|()| format!("[rip + state + {}]", rng.random_range(0..190)));
    let (size, small) = (["byte", "word", "dword", "qword"].choose(rng).unwrap(), rng.random::<i8>());
    let call = |second: &str| {
        format!(
            "push rdi; push rsi; lea rdi, {here}; {second}; call nothing; mov {there}, al; pop rsi; pop rdi"
        )
    };
    match rng.random_range(0..24) {
        0 => format!(
            "cmp {}, {}",
            ["ah", "ch", "cl"].choose(rng).unwrap(),
            ["ch", "bh", "al"].choose(rng).unwrap()
        ),
        1 => format!("cmp {size} ptr {here}, {small}"),
        2 => format!("cmp cx, {here}"),
        3 => format!("push {a64}; lea {a64}, {here}; cmp {size} ptr [{a64} + 3], {small}; pop {a64}"),
        4 => format!("push {a64}; cmp [rsp], {b32}; pop {a64}"),
        5 => format!("test {a8}, {small}; sete {a8}"),
        6 => format!("sub {a32}, 48; cmp {a32}, 9; setbe {a8}"),
        7 => format!("movdqu xmm1, {here}; movdqu xmm9, {there}; pcmpeqb xmm9, xmm1; pmovmskb {a32}, xmm9"),
        8 => format!(
            "push rdi; push rsi; lea rdi, {here}; lea rsi, {there}; mov ecx, 5; repe cmpsb; pop rsi; pop rdi"
        ),
        9 => call(&format!("lea rsi, {there}")),
        10 => call(&format!("lea rsi, [rip + brink - {}]", rng.random_range(0..70))),
        11 => call("mov rsi, 0x123456789000"),
        _ => random_programs::instruction(rng),
    }
}

/// What single-stepping shows before an instruction.
struct Seen {
    mnemonic: Mnemonic,
    integers: Option<[u64; 2]>,
    memory: Option<[Vec<u8>; 2]>,
}

fn register(state: &user_regs_struct, register: Register) -> u64 {
    let user_regs_struct {
        rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, ..
    } = *state;
    let all = [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
    let whole = if register.is_gpr() { all[register.full_register().number()] } else { 0 };
    if (Register::AH..=Register::BH).contains(&register) { whole >> 8 } else { whole }
}

fn look(tracee: &Tracee) -> Seen {
    let state = ptrace::getregs(tracee.pid).unwrap();
    let instruction: Instruction =
        Decoder::with_ip(64, &tracee.read(state.rip, 15), state.rip, DecoderOptions::NONE).decode();
    let integer = |operand| match instruction.op_kind(operand) {
        OpKind::Register => register(&state, instruction.op_register(operand)),
        OpKind::Memory => {
            let address = instruction.virtual_address(operand, 0, |name, _, _| Some(register(&state, name)));
            u64::from_le_bytes(tracee.read(address.unwrap(), 8).try_into().unwrap())
        }
        _ => instruction.immediate(operand),
    };
    let vector = |operand| {
        let state: libc::user_fpregs_struct = ptrace::getregset::<regset::NT_PRFPREG>(tracee.pid).unwrap();
        let lanes = &state.xmm_space[4 * instruction.op_register(operand).number()..][..4];
        lanes.iter().flat_map(|lane| lane.to_le_bytes()).collect()
    };
    let mnemonic = instruction.mnemonic();
    let (integers, memory) = match mnemonic {
        Mnemonic::Cmp | Mnemonic::Sub | Mnemonic::Xor => (Some([integer(0), integer(1)]), None),
        Mnemonic::Add => (Some([integer(0), integer(1).wrapping_neg()]), None),
        Mnemonic::Test if instruction.op1_kind() == OpKind::Register => (Some([integer(0), 0]), None),
        Mnemonic::Test => (Some([integer(0), integer(1)]), None),
        Mnemonic::Pcmpeqb => (None, Some([vector(0), vector(1)])),
        Mnemonic::Cmpsb => (None, Some([state.rsi, state.rdi].map(|at| tracee.read(at, 64)))),
        Mnemonic::Call => (None, Some([state.rdi, state.rsi].map(|at| tracee.read(at, 64)))),
        _ => (None, None),
    };
    Seen { mnemonic, integers, memory }
}

#[track_caller]
fn assert_agrees(comparison: &Comparison, seen: &Seen) {
    let cut = |values: [u64; 2], width: u8| values.map(|value| u128::from(value) % (1 << (8 * width)));
    match &comparison.operands {
        &Operands::Integers { left, right, width, .. } => {
            assert_eq!([left, right].map(u128::from), cut(seen.integers.unwrap(), width), "{comparison:x?}");
        }
        &Operands::Range { value, first, last, width, .. } => {
            let [index, span] = cut([value.wrapping_sub(first), last.wrapping_sub(first)], width);
            let [left, bound] = cut(seen.integers.unwrap(), width);
            assert!(index == left && (span == bound || span + 1 == bound), "{comparison:x?}");
        }
        Operands::Memory { left, right, length } => {
            let len = if seen.mnemonic == Mnemonic::Pcmpeqb { *length as usize } else { 64 };
            let logged = [left, right].map(|bytes| bytes[..bytes.len().min(len)].to_vec());
            assert_eq!(Some(logged), seen.memory, "{comparison:x?}");
        }
    }
}

fn start(subject: &Subject) -> Comparer {
    let config = Config { target: subject.target.clone(), output: Output::Capture, ..Config::default() };
    Comparer::start(&config).unwrap()
}

#[test]
fn random_programs_give_native_results_and_exact_operands() {
    let mut kinds = HashMap::<Mnemonic, usize>::new();
    for seed in 0..6 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let folder = folder();
        let source = folder.path().join("random.s");
        fs::write(&source, random_programs::program(&mut rng, instruction) + APPENDIX).unwrap();
        let linkage = ["-static-pie", "-static"][seed as usize % 2];
        let subject =
            Subject::new(build("random", &[source.to_str().unwrap(), "-nostdlib", linkage]), &["@@"]);
        let mut comparer = start(&subject);
        for round in 0..12 {
            let input: [u8; 256] = rng.random();
            let (outcome, log) = comparer.run(&input, AMPLE_TIME).unwrap();
            let run = Run { outcome, stdout: comparer.output().0.to_vec(), stderr: Vec::new() };
            assert_eq!(run.difference_from(&subject.native(&input)), None, "seed {seed}, round {round}");
            if round % 11 != 0 {
                continue;
            }

            let mut expected = HashMap::<u64, Vec<Seen>>::new();
            let mut last = 0;
            reference::step_through(&subject, &input, |tracee, (_, offset)| {
                let seen = look(tracee);
                // A call counts if it has two pointers, and a repeated instruction once.
                let is_readable = seen.memory.as_ref().is_none_or(|both| !both.contains(&Vec::new()));
                if std::mem::replace(&mut last, offset) != offset && is_readable {
                    expected.entry(offset).or_default().push(seen);
                }
            });
            let mut logged = HashMap::<u64, usize>::new();
            for comparison in &log {
                assert_eq!(comparer.slots().module_name(comparison.location.module), "random");
                let count = logged.entry(comparison.location.offset).or_default();
                let seen = &expected[&comparison.location.offset][*count];
                assert_agrees(comparison, seen);
                *count += 1;
                *kinds.entry(seen.mnemonic).or_default() += 1;
            }
            for (offset, seen) in &expected {
                if matches!(
                    seen[0].mnemonic,
                    Mnemonic::Cmp | Mnemonic::Cmpsb | Mnemonic::Pcmpeqb | Mnemonic::Call
                ) {
                    let count = logged.get(offset).copied().unwrap_or(0);
                    assert!(count >= seen.len().min(LEAST_ALLOWANCE), "seed {seed}: {count} at {offset:#x}");
                }
            }
        }
    }
    use Mnemonic::{Call, Cmp, Cmpsb, Pcmpeqb, Sub, Test, Xor};
    assert!(
        [Cmp, Sub, Xor, Test, Call, Cmpsb, Pcmpeqb].iter().all(|kind| kinds.contains_key(kind)),
        "{kinds:?}"
    );
}

#[test]
fn a_switch_is_logged_with_its_value_and_its_cases() {
    let mut comparer = start(&Subject::new(sample("guards"), &["@@", "jump_table"]));
    let (_, log) = comparer.run(b"....\x01\x02\x03\x04", AMPLE_TIME).unwrap();
    let switch =
        Operands::Range { value: 0x04030201, first: 0x51c0ff00, last: 0x51c0ff23, width: 4, is_switch: true };
    assert!(log.iter().any(|comparison| comparison.operands == switch), "{log:#x?}");
}

#[test]
fn a_long_loop_leaves_room_for_what_comes_after_it() {
    let mut comparer = start(&Subject::new(sample("guards"), &["@@", "checksum"]));
    let (_, log) = comparer.run(&[b'x'; 250], AMPLE_TIME).unwrap();
    let has_stored_value = |comparison: &Comparison| matches!(comparison.operands, Operands::Integers { left, right, .. } if [left, right].contains(&0x78787878));
    assert!(log.len() < 200 && log.iter().any(has_stored_value), "{log:#x?}");
}
