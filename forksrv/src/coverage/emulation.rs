//! Emulated PT: the packets that a processor would have written for the branches that the translator logged.

use pt_decoder::Encoder;
use soft_tracer::{Probe, ProbeKind};

use crate::pt::{Producer, Setup};

/// One first attempt in so many may overflow, as hardware now and then does.
const OVERFLOW_EVERY: u64 = 64;

pub struct Emulation {
    encoder: Encoder,
    runs: u64,
    setup: Setup,
}

impl Emulation {
    pub fn new(setup: Setup) -> Self {
        Self { encoder: Encoder::new(), runs: 0, setup }
    }

    pub fn begin(&mut self, attempt: u32) {
        self.runs += 1;
        if !self.setup.plain_emulation {
            self.encoder =
                Encoder::awkward(self.runs, attempt == 0 && self.runs.is_multiple_of(OVERFLOW_EVERY));
        }
        self.encoder.begin();
    }

    /// Encodes a stretch of one process's probe log. It ends as if the process had been switched out.
    pub fn encode(&mut self, log: &[u8], probes: &[Probe]) {
        let encoder = &mut self.encoder;
        let mut position = 0;
        for probe in log.as_chunks().0.iter().filter_map(|&id| probes.get(u32::from_ne_bytes(id) as usize)) {
            let Probe { from, to, kind, from_covered, to_covered } = *probe;
            if !from_covered {
                // With tracing still on, a signal or another thread has cut in.
                if encoder.is_enabled() {
                    encoder.interrupt(position);
                }
                encoder.enable(to);
            } else {
                if !encoder.is_enabled() {
                    encoder.enable(from);
                }
                match kind {
                    ProbeKind::Syscall => encoder.disable(None),
                    _ if !to_covered => encoder.disable(Some(to)),
                    ProbeKind::Taken | ProbeKind::NotTaken => {
                        encoder.conditional(from, kind == ProbeKind::Taken)
                    }
                    ProbeKind::Indirect => encoder.indirect(from, to),
                    ProbeKind::Return => encoder.ret(from, to),
                }
            }
            position = to;
        }
        if encoder.is_enabled() {
            encoder.interrupt(position);
        }
    }

    pub fn finish(&mut self, producer: &mut Producer) {
        #[cfg(test)]
        if let Some(damage) = self.setup.damage {
            let mut trace = self.encoder.finish().to_vec();
            damage(&self.setup, &mut trace);
            return producer.write(&trace);
        }
        producer.write(self.encoder.finish());
    }
}
