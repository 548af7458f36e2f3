//! The solver against simulated programs that have no coverage to give.

use collafl_tables::ModuleId;
use forksrv::{Operands, Relation};

use super::*;

const LENGTHS: Lengths = Lengths { min: 1, max: 600 };

/// A program that logs its comparisons, and says whether an input passes them all.
struct Simulation<F> {
    program: F,
    runs: usize,
    passed: bool,
    tokens: Vec<Vec<u8>>,
}

impl<F: FnMut(&[u8], &mut Vec<Comparison>) -> bool> Simulation<F> {
    fn new(program: F) -> Self {
        Self { program, runs: 0, passed: false, tokens: Vec::new() }
    }

    fn run(&mut self, input: &[u8]) -> (bool, Vec<Comparison>) {
        assert!((LENGTHS.min..=LENGTHS.max).contains(&input.len()));
        let mut log = Vec::new();
        self.runs += 1;
        ((self.program)(input, &mut log), log)
    }
}

impl<F: FnMut(&[u8], &mut Vec<Comparison>) -> bool> Subject for Simulation<F> {
    fn has_time(&self) -> bool {
        true
    }

    fn log(&mut self, input: &[u8]) -> Result<Option<Vec<Comparison>>> {
        Ok(Some(self.run(input).1))
    }

    fn path(&mut self, input: &[u8]) -> Result<Option<u64>> {
        Ok(Some(self.run(input).1.len() as u64))
    }

    fn try_all(&mut self, candidates: &[Vec<u8>]) -> Result<Vec<usize>> {
        let finds: Vec<_> = (0..candidates.len()).filter(|&index| self.run(&candidates[index]).0).collect();
        self.passed |= !finds.is_empty();
        Ok(finds)
    }

    fn add_token(&mut self, token: &[u8]) {
        self.tokens.push(token.into());
    }
}

fn note(log: &mut Vec<Comparison>, offset: u64, operands: Operands) {
    let location = Location { module: ModuleId(0), offset };
    let nth = log.iter().filter(|earlier| earlier.location == location).count() as u32;
    log.push(Comparison { location, nth, operands });
}

fn equals(log: &mut Vec<Comparison>, site: u64, left: u64, right: u64, constant: bool) -> bool {
    note(log, site, Operands::Integers { left, right, width: 8, relation: Relation::Equal, constant });
    left == right
}

/// Reads zeros past the end, as a program does whose buffer was cleared.
fn field(input: &[u8], at: usize, size: usize, is_big_endian: bool) -> u64 {
    let byte = |index: usize| input.get(at + if is_big_endian { index } else { size - 1 - index });
    (0..size).fold(0, |value, index| value << 8 | u64::from(*byte(index).unwrap_or(&0)))
}

#[test]
fn a_random_field_is_solved_in_a_monotonous_or_short_input() {
    let mut dice = Dice::new(1);
    for case in 0..500 {
        let (at, size, is_big_endian) = (dice.below(50), dice.pick(&[2, 3, 4, 8]), dice.one_in(2));
        let bytes: Vec<u8> = (0..size).map(|_| dice.between(1, 255) as u8).collect();
        let magic = field(&bytes, 0, size, is_big_endian);
        let input = vec![dice.pick(b"\0a7\xff"); dice.pick(&[1, 80, 300])];
        let mut simulation = Simulation::new(|input: &[u8], log: &mut _| {
            equals(log, 0, field(input, at, size, is_big_endian), magic, true)
        });
        let mut solver = Solver::new(LENGTHS, case);
        (0..2).for_each(|_| solver.solve(&input, &mut simulation).unwrap());
        assert!(simulation.passed, "case {case}: {size} bytes at {at}");
        assert!(simulation.runs < 200, "case {case}: {} runs", simulation.runs);
    }
}

#[test]
fn a_number_in_text_is_replaced_in_its_own_base() {
    let mut dice = Dice::new(2);
    for case in 0..300 {
        let (old, new, radix) =
            (dice.between(300, 1 << 30), dice.between(1, 1 << 30), dice.pick(&[8, 10, 16]));
        let digits = match radix {
            8 => format!("{old:012o}"),
            10 => old.to_string(),
            _ => format!("{old:X}"),
        };
        let mut simulation = Simulation::new(|input: &[u8], log: &mut _| {
            let text = String::from_utf8_lossy(input);
            let number = text.split(['=', ';']).nth(1).and_then(|text| u64::from_str_radix(text, radix).ok());
            number.is_some_and(|number| equals(log, 0, number, new as u64, true))
        });
        Solver::new(LENGTHS, case).solve(format!("size={digits};rest").as_bytes(), &mut simulation).unwrap();
        assert!(simulation.passed, "{digits} to {new}");
    }
}

#[test]
fn a_chain_behind_a_checksum_is_followed_without_coverage() {
    let mut dice = Dice::new(3);
    for case in 0..100 {
        let keyword: Vec<u8> = (0..dice.between(2, 30)).map(|_| dice.byte()).collect();
        let sum =
            |bytes: &[u8]| bytes.iter().fold(7_u32, |sum, &byte| sum.wrapping_mul(31) ^ u32::from(byte));
        let body: Vec<u8> = (0..50).map(|_| dice.byte()).collect();
        let mut simulation = Simulation::new(|input: &[u8], log: &mut _| {
            let letter = |at: usize| field(input, 10 + at, 1, false);
            equals(log, 0, sum(input.get(4..).unwrap_or_default()).into(), field(input, 0, 4, true), false)
                && equals(log, 1, field(input, 4, 4, false), 0xfeed_beef, true)
                && (0..keyword.len()).all(|at| equals(log, 2, letter(at), keyword[at].into(), false))
        });
        let input = [&sum(&body).to_be_bytes()[..], &body].concat();
        Solver::new(LENGTHS, case).solve(&input, &mut simulation).unwrap();
        assert!(simulation.passed, "case {case}");
        assert!(simulation.tokens.contains(&0xfeed_beef_u32.to_le_bytes().into()));
    }
}

#[test]
fn a_comparison_that_leads_nowhere_costs_ever_less() {
    for constant in [true, false] {
        let mut dice = Dice::new(4);
        let mut simulation = Simulation::new(|input: &[u8], log: &mut _| {
            let wanted = if constant { 0x1234_5678 } else { field(input, 4, 4, false) };
            equals(log, 0, field(input, 0, 4, false), wanted, constant);
            false
        });
        let mut solver = Solver::new(LENGTHS, 1);
        let [early, _, late] = [50, 4900, 50].map(|inputs| {
            let before = simulation.runs;
            for _ in 0..inputs {
                solver.solve(&[(); 16].map(|()| dice.byte()), &mut simulation).unwrap();
            }
            // Each input is logged as it is and with a tail, and tried with that.
            simulation.runs - before - 3 * inputs
        });
        assert!(early > 0 && late <= early / 4, "{early} runs, then {late}");
    }
}

#[test]
fn a_log_of_nonsense_does_no_harm() {
    let (mut dice, mut solver) = (Dice::new(5), Solver::new(LENGTHS, 5));
    let mut simulation = Simulation::new(|input: &[u8], log: &mut _| {
        for site in 0..12 {
            let bytes = |dice: &mut Dice| {
                let start = dice.below(input.len());
                input[start..].iter().take(dice.between(1, 64)).copied().collect::<Vec<_>>().into()
            };
            let width = [1, 2, 4, 8][site % 4];
            let [left, right, last] = [(); 3].map(|()| {
                let value = field(input, dice.below(input.len()), dice.between(1, 4), false);
                integers::cut(dice.pick(&[value, value, 0, 1, 12, u64::MAX, input.len() as u64]), width)
            });
            let relation = dice.pick(&[Relation::Equal, Relation::Equal, Relation::Order, Relation::Mask]);
            let operands = match dice.below(4) {
                0 => Operands::Range { value: left, first: right, last, width, is_switch: dice.one_in(8) },
                1 => Operands::Memory { left: bytes(&mut dice), right: bytes(&mut dice), length: last },
                _ => Operands::Integers { left, right, width, relation, constant: site % 3 == 0 },
            };
            note(log, site as u64 % 8, operands);
        }
        dice.one_in(50)
    });
    for input in [&b"0"[..], b"a 12 0012 \0\0\0\0\x01\xff\xff", &[b'1'; 600]].repeat(10) {
        let before = simulation.runs;
        solver.solve(input, &mut simulation).unwrap();
        assert!(simulation.runs - before < 2 * MAX_CANDIDATES);
    }
}
