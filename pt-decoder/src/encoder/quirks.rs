//! The seeded choices that make a trace as awkward as hardware's.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::writer::{IpForm, Writer};
use crate::packet::{LONG_TNT_RESULTS, SHORT_TNT_RESULTS, extended, opcode};

/// Something that can happen between two instructions.
#[derive(Clone, Copy)]
pub enum Disturbance {
    PartialTnt,
    Psb,
    Interrupt,
    /// The CPU drops this many events.
    Overflow(u32),
}

pub struct Quirks {
    rng: SmallRng,
    overflows: bool,
    // A CPU keeps to its habits, so these are drawn once for each trace.
    pub defers_tips: bool,
    pub tnt_capacity: u32,
    has_timing: bool,
    /// The mean number of events between disturbances.
    calm: u32,
    clock: u64,
}

impl Quirks {
    pub fn new(seed: u64, overflows: bool) -> Self {
        let rng = SmallRng::seed_from_u64(seed);
        Self { rng, overflows, defers_tips: false, tnt_capacity: 0, has_timing: false, calm: 1, clock: 0 }
    }

    pub fn new_habits(&mut self) {
        self.defers_tips = self.one_in(2);
        self.tnt_capacity = if self.one_in(3) { LONG_TNT_RESULTS } else { SHORT_TNT_RESULTS };
        self.has_timing = self.one_in(2);
        self.calm = 4 << self.rng.random_range(0..6);
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        self.rng.random_ratio(1, odds)
    }

    pub fn disturbance(&mut self) -> Option<Disturbance> {
        if !self.one_in(self.calm) {
            return None;
        }
        Some(match self.rng.random_range(0..16) {
            0 if self.overflows => Disturbance::Overflow(self.rng.random_range(1..20)),
            0..4 => Disturbance::Psb,
            4..9 => Disturbance::Interrupt,
            _ => Disturbance::PartialTnt,
        })
    }

    pub fn shortest_ip_form(&mut self) -> IpForm {
        if self.one_in(4) { IpForm::ALL[self.rng.random_range(0..IpForm::ALL.len())] } else { IpForm::Low16 }
    }

    /// Sometimes writes packets that may come between any two others.
    pub fn filler(&mut self, out: &mut Writer) {
        match self.rng.random_range(0..24) {
            0..4 => out.raw(&[opcode::PAD; 20][..self.rng.random_range(1..20)]),
            4 => out.extended(extended::CBR, 0x22, 2),
            5 if self.has_timing => self.timestamp(out),
            6 | 7 if self.has_timing => out.raw(&[opcode::MTC, self.rng.random()]),
            8 if self.has_timing => out.raw(&[self.rng.random::<u8>() << 3 | 3]),
            9 if self.has_timing => {
                out.raw(&[self.rng.random::<u8>() << 3 | 7, self.rng.random::<u8>() << 2])
            }
            _ => {}
        }
    }

    /// Writes the optional status packets of a PSB+.
    pub fn psb_status(&mut self, out: &mut Writer) {
        if self.has_timing {
            self.timestamp(out);
        }
        if self.one_in(2) {
            let outside_any_transaction = 0x20;
            out.raw(&[opcode::MODE, outside_any_transaction]);
        }
        if self.one_in(2) {
            out.extended(extended::PIP, 0x1_2300, 6);
            out.extended(extended::VMCS, 0x456, 5);
        }
    }

    fn timestamp(&mut self, out: &mut Writer) {
        self.clock += self.rng.random_range(1..100_000);
        out.raw(&[opcode::TSC]);
        out.payload(self.clock, 7);
        out.extended(extended::TMA, self.clock & 0xffff, 5);
    }
}
