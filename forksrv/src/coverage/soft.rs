//! The translator as the executor drives it.

use std::io;
use std::time::{Duration, Instant};

use ptfuzz_abi::layout::{CODE_CACHE, COUNTERS, LOOKUP, SEEN};
use soft_tracer::{ProbeKind, Recording, Translator};

use super::Attachment;
use super::bitmap::Bitmap;
use super::code::TargetCode;
use super::counters::Counters;
use super::seen::Seen;

/// Unless runs are slow, at most one in so many tells the translator which paths are hot.
const SAMPLE_EVERY: usize = 16;
/// A layout waits for this many runs to go by or, if they are slow, for this long.
const RUNS_BEFORE_LAYOUT: usize = 512;
const TIME_BEFORE_LAYOUT: Duration = Duration::from_millis(200);
/// Layouts may take one part in so many of the time.
const LAYOUT_SHARE: u32 = 50;

pub fn translator(target: &Attachment, recording: Recording) -> io::Result<Translator> {
    Ok(Translator::new(
        target.shared.map(CODE_CACHE, target.image)?,
        target.code_cache,
        target.shared.map(LOOKUP, target.image)?,
        recording,
    ))
}

/// Coverage from the counters in translated code.
pub struct Counting {
    counters: Counters,
    pub seen: Seen,
    /// How often the last run took a covered edge.
    pub branches: u64,
    runs_since_layout: usize,
    last_layout: Instant,
    layout_pause: Duration,
}

impl Counting {
    pub fn new(target: &Attachment) -> io::Result<Self> {
        let counters = Counters(target.shared.map(COUNTERS, target.image)?);
        Ok(Self {
            counters,
            seen: Seen::new(target.shared.map(SEEN, target.image)?),
            branches: 0,
            runs_since_layout: 0,
            last_layout: Instant::now(),
            layout_pause: Duration::ZERO,
        })
    }

    /// A wild write may have reached counters that were not in use yet.
    pub fn clear_new_counters(&mut self, translator: &Translator, bitmap: &Bitmap) {
        self.counters.first(translator.probes().len())[bitmap.slots.len()..].fill(0);
    }

    /// Identifies new probes, while their code is still the one that is mapped.
    pub fn number_probes(translator: &Translator, code: &TargetCode, bitmap: &mut Bitmap) {
        for probe in &translator.probes()[bitmap.slots.len()..] {
            bitmap.number(code.identify(probe.from, probe.to).filter(|_| probe.kind != ProbeKind::Syscall));
        }
    }

    /// Takes the counters of the last of `runs`.
    pub fn finish(
        &mut self,
        translator: &mut Translator,
        code: &mut TargetCode,
        bitmap: &mut Bitmap,
        runs: usize,
    ) {
        self.runs_since_layout += runs;
        let is_overdue =
            self.runs_since_layout < SAMPLE_EVERY && self.last_layout.elapsed() > TIME_BEFORE_LAYOUT;
        let sampled = self.runs_since_layout % SAMPLE_EVERY < runs || is_overdue;
        if sampled {
            translator.sample(self.counters.first(bitmap.slots.len()));
        }
        bitmap.assign_slots(&mut code.slots);
        self.branches = self.counters.harvest(&bitmap.slots, &mut bitmap.hits);
        bitmap.merge_aliases();
        // While any two counters share an edge, the agent can judge no run by itself.
        if let dead @ [_, ..] = &translator.take_dead_probes()[..] {
            bitmap.retire(dead);
            self.seen.withdraw();
        }

        let pays = sampled
            && translator.is_untidy()
            && (self.runs_since_layout >= RUNS_BEFORE_LAYOUT
                || self.last_layout.elapsed() > TIME_BEFORE_LAYOUT)
            && self.last_layout.elapsed() > self.layout_pause;
        if pays || translator.is_crowded() {
            self.last_layout = Instant::now();
            translator.lay_out(code);
            bitmap.forget_numbers();
            Self::number_probes(translator, code, bitmap);
            bitmap.assign_slots(&mut code.slots);
            self.layout_pause = self.last_layout.elapsed() * LAYOUT_SHARE;
            self.runs_since_layout = 0;
            self.seen.withdraw();
        }
        self.seen.publish(bitmap);
    }
}
