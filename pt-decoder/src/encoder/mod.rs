//! Writes the packets that a CPU would, given the branches that ran.

mod quirks;
mod writer;

use quirks::{Disturbance, Quirks};
use writer::{IpForm, Writer};

use crate::packet::{SHORT_TNT_RESULTS, Tnt, extended, opcode};

/// Turns control flow into an Intel PT trace without return compression.
///
/// Call [`begin`](Self::begin), then [`enable`](Self::enable), then a method for each branch that needs a
/// packet; direct jumps and calls need none unless they leave traced code. `from` is always the address of
/// the branch instruction.
pub struct Encoder {
    out: Writer,
    results: Tnt,
    tnt_capacity: u32,
    /// Targets whose TIPs wait for the TNT packet that is being filled.
    deferred: Vec<u64>,
    enabled: bool,
    /// While not 0, an overflow is in progress. It ends at the event that counts this down to 0.
    events_to_lose: u32,
    quirks: Option<Quirks>,
}

impl Default for Encoder {
    fn default() -> Self {
        Self::new()
    }
}

impl Encoder {
    /// An encoder that writes the shortest trace, quickly.
    pub fn new() -> Self {
        Self {
            out: Writer::default(),
            results: Tnt::EMPTY,
            tnt_capacity: SHORT_TNT_RESULTS,
            deferred: Vec::new(),
            enabled: false,
            events_to_lose: 0,
            quirks: None,
        }
    }

    /// An encoder that varies all that hardware may: padding, timing packets, PSB placement, deferred TIPs,
    /// TNT length, IP compression and interrupts. The edges stay the same, unless `overflows` lets it lose some.
    pub fn awkward(seed: u64, overflows: bool) -> Self {
        Self { quirks: Some(Quirks::new(seed, overflows)), ..Self::new() }
    }

    /// Drops the last trace and starts a new one, with tracing off.
    pub fn begin(&mut self) {
        self.out.bytes.clear();
        self.deferred.clear();
        self.results = Tnt::EMPTY;
        self.enabled = false;
        self.events_to_lose = 0;
        if let Some(quirks) = &mut self.quirks {
            quirks.new_habits();
            self.tnt_capacity = quirks.tnt_capacity;
        }
        self.psb(None);
    }

    /// Whether tracing is on.
    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    /// Execution enters traced code at `ip`. Tracing must be off.
    pub fn enable(&mut self, ip: u64) {
        debug_assert!(!self.enabled);
        let survives = self.survives(None);
        if survives && self.one_in(16) {
            // Erratum BDM70: a PSB+ that already says what the TIP.PGE is about to. libipt skips that FUP
            // altogether, so the IP is not compressed against it.
            self.psb(Some(ip));
            self.out.ip(opcode::TIP_PGE, ip, IpForm::Full);
        } else if survives {
            if self.one_in(4) {
                self.out.mode_64_bit();
            }
            self.ip_packet(opcode::TIP_PGE, ip);
        }
        self.enabled = true;
    }

    /// A conditional branch that stays in traced code.
    #[inline]
    pub fn conditional(&mut self, from: u64, taken: bool) {
        if self.survives(Some(from)) {
            self.results.0 = self.results.0 << 1 | u64::from(taken);
            if self.results.0 >> self.tnt_capacity != 0 {
                self.flush();
            }
        }
    }

    /// An indirect jump or call that stays in traced code. Not for returns: see [`Self::ret`].
    #[inline]
    pub fn indirect(&mut self, from: u64, to: u64) {
        if !self.survives(Some(from)) {
            return;
        }
        if !self.results.is_empty() && self.quirks.as_ref().is_some_and(|quirks| quirks.defers_tips) {
            self.deferred.push(to);
        } else {
            self.flush();
            self.ip_packet(opcode::TIP, to);
        }
    }

    /// A return or far transfer that stays in traced code. Its TIP is never deferred, which makes this
    /// right for indirect jumps and calls too, if the caller cannot tell them apart.
    #[inline]
    pub fn ret(&mut self, from: u64, to: u64) {
        if self.survives(Some(from)) {
            self.flush();
            self.ip_packet(opcode::TIP, to);
        }
    }

    /// A branch of any kind leaves traced code, for `to`; or, with `None`, a system call enters the kernel.
    pub fn disable(&mut self, to: Option<u64>) {
        debug_assert!(self.enabled);
        self.enabled = false;
        if self.events_to_lose == 0 {
            self.flush();
            match to {
                Some(to) => self.ip_packet(opcode::TIP_PGD, to),
                None => self.disable_without_ip(),
            }
        }
    }

    /// An interrupt, fault or signal stops execution before the instruction at `at`, and turns tracing off.
    pub fn interrupt(&mut self, at: u64) {
        if self.events_to_lose == 0 {
            self.flush();
            self.ip_packet(opcode::FUP, at);
        }
        self.disable(None);
    }

    /// Writes what is still held back, and returns the whole trace.
    pub fn finish(&mut self) -> &[u8] {
        self.flush();
        &self.out.bytes
    }

    /// Lets the quirks act just before an event at `at`, which is `None` while tracing is off.
    /// Returns whether the event gets into the trace.
    #[inline]
    fn survives(&mut self, at: Option<u64>) -> bool {
        debug_assert_eq!(self.enabled, at.is_some());
        self.quirks.is_none() || self.disturb(at)
    }

    fn disturb(&mut self, at: Option<u64>) -> bool {
        if self.events_to_lose > 0 {
            self.events_to_lose -= 1;
            if let (0, Some(at)) = (self.events_to_lose, at) {
                self.ip_packet(opcode::FUP, at);
            }
            return self.events_to_lose == 0;
        }
        let Some(disturbance) = self.quirks.as_mut().and_then(Quirks::disturbance) else { return true };
        self.flush();
        match (disturbance, at) {
            (Disturbance::Psb, _) => self.psb(at),
            (Disturbance::Interrupt, Some(at)) => {
                self.ip_packet(opcode::FUP, at);
                self.disable_without_ip();
                self.ip_packet(opcode::TIP_PGE, at);
            }
            (Disturbance::Overflow(events), _) => {
                self.out.extended(extended::OVF, 0, 0);
                self.out.last_ip = 0;
                self.events_to_lose = events;
            }
            (Disturbance::PartialTnt | Disturbance::Interrupt, _) => {}
        }
        self.events_to_lose == 0
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.quirks.as_mut().is_some_and(|quirks| quirks.one_in(odds))
    }

    #[inline]
    fn filler(&mut self) {
        if let Some(quirks) = &mut self.quirks {
            quirks.filler(&mut self.out);
        }
    }

    fn psb(&mut self, running_at: Option<u64>) {
        self.out.psb();
        if let Some(quirks) = &mut self.quirks {
            quirks.psb_status(&mut self.out);
        }
        self.out.mode_64_bit();
        if let Some(ip) = running_at {
            self.ip_packet(opcode::FUP, ip);
        }
        self.out.extended(extended::PSB_END, 0, 0);
    }

    #[inline]
    fn flush(&mut self) {
        if self.results.is_empty() {
            return;
        }
        self.filler();
        let long = self.results.len() > SHORT_TNT_RESULTS || self.one_in(32);
        self.out.tnt(self.results, long);
        self.results = Tnt::EMPTY;
        // No filler here: libipt cannot take an event between a TNT and its deferred TIPs.
        for to in self.deferred.drain(..) {
            self.out.ip(opcode::TIP, to, IpForm::Low16);
        }
    }

    #[inline]
    fn ip_packet(&mut self, opcode: u8, ip: u64) {
        self.filler();
        let shortest = self.quirks.as_mut().map_or(IpForm::Low16, Quirks::shortest_ip_form);
        self.out.ip(opcode, ip, shortest);
    }

    fn disable_without_ip(&mut self) {
        self.filler();
        self.out.raw(&[opcode::TIP_PGD]);
    }
}
