//! Coverage from a PT ring, whether hardware or emulation fills it.

use std::ops::Range;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use pt_decoder::Decoder;

use super::bitmap::{Bitmap, NO_SLOT, fold};
use super::code::TargetCode;
use super::emulation::Emulation;
use super::{Ending, Verdict};
use crate::pt::{Capture, Flaw, Loss, TracedCode};
use crate::{Error, Hit};

/// What has become of a target's PT traces.
#[derive(Clone, Copy, Debug, Default)]
pub struct TraceStats {
    /// Runs that were made again because their trace was not whole.
    pub repeated: u64,
    /// Inputs that ended before the time limit and never gave a whole trace.
    pub lost: u64,
    /// What was wrong with the last input's trace.
    pub flaw: Option<Flaw>,
    /// The time from the ring to the hits, for the last input.
    pub decoding_time: Duration,
    /// The ring's size in bytes.
    pub ring_size: usize,
}

pub struct Decoding {
    capture: Capture,
    decoder: Decoder,
    pub emulation: Option<Emulation>,
    /// The ranges that the filters let through; none means all.
    filter: Vec<Range<u64>>,
    /// Whether there was any covered code to plan them for.
    has_plan: bool,
    /// Whether code has been mapped since.
    stale: bool,
    /// Whether they should now keep out of empty address space.
    needs_plan: bool,
    /// Set once a trace has not fitted the known code. From then on each run leaves its generated code behind.
    pub keeps_generated_code: bool,
    pub stats: TraceStats,
}

impl Decoding {
    pub fn new(capture: Capture, emulation: Option<Emulation>) -> Self {
        Self {
            capture,
            decoder: Decoder::new(&[]),
            emulation,
            filter: Vec::new(),
            has_plan: false,
            stale: false,
            needs_plan: false,
            keeps_generated_code: false,
            stats: TraceStats::default(),
        }
    }

    /// Sets the filters for the covered code, and starts decoding afresh.
    pub fn plan(&mut self, code: &mut TargetCode, bitmap: &mut Bitmap) {
        let covered = code.covered_ranges();
        self.has_plan = !covered.is_empty();
        // Empty address space costs nothing to trace and libc a lot, unless runs generate code in that space.
        let unwanted = if self.keeps_generated_code { Vec::new() } else { code.uncovered_ranges() };
        self.filter = self.capture.cover(&covered, &unwanted);
        self.decoder = Decoder::new(&self.filter);
        bitmap.forget_numbers();
        if self.emulation.is_some() {
            code.filter = Some(self.filter.clone());
        }
    }

    pub fn note_mapped(&mut self, replaced: Option<Range<u64>>) {
        replaced.into_iter().for_each(|range| self.decoder.invalidate(range));
        self.stale = true;
    }

    /// Copies the traced code that will be gone when the asking process has ended.
    pub fn keep_generated_code(&mut self, code: &mut TargetCode) {
        code.keep_volatile(&self.filter, |changed| self.decoder.invalidate(changed));
    }

    /// Whether code has appeared that the filters were not planned for.
    pub fn has_outgrown_filters(&mut self, code: &TargetCode) -> bool {
        let reaches = |range: &Range<u64>| {
            self.has_plan && self.filter.is_empty()
                || self.filter.iter().any(|pass| pass.start <= range.start && range.end <= pass.end)
        };
        let has_new_code = std::mem::take(&mut self.stale) && !code.covered_ranges().iter().all(reaches);
        std::mem::take(&mut self.needs_plan) || has_new_code
    }

    pub fn begin(&mut self, worker: Pid, attempt: u32) -> Result<(), Error> {
        self.emulation.iter_mut().for_each(|emulation| emulation.begin(attempt));
        Ok(self.capture.begin(worker)?)
    }

    /// Decodes the run's trace, or has the run made again. With `outgrown`, plans new filters instead.
    pub fn finish(
        &mut self,
        code: &mut TargetCode,
        bitmap: &mut Bitmap,
        ending: Ending,
        outgrown: bool,
    ) -> Result<Verdict, Error> {
        if let (Some(emulation), Some(producer)) = (&mut self.emulation, self.capture.producer()) {
            emulation.finish(producer);
        }
        let started = Instant::now();
        let flaw = if outgrown {
            self.capture.finish()?;
            self.plan(code, bitmap);
            Some(Flaw::NewCode)
        } else {
            self.decode(code, bitmap, ending)?
        };
        (self.stats.flaw, self.stats.decoding_time) = (flaw, started.elapsed());
        let verdict = flaw.map_or(Verdict::Final, |flaw| self.recover(flaw, ending));
        self.stats.ring_size = self.capture.ring_size();
        Ok(verdict)
    }

    /// A trace that is not whole gives no hits, since a gap would pass for new coverage. The exception is a run
    /// that timed out, which is only a beginning anyway: a hang fills any ring, and must still be told from others.
    fn decode(
        &mut self,
        code: &mut TargetCode,
        bitmap: &mut Bitmap,
        ending: Ending,
    ) -> Result<Option<Flaw>, Error> {
        let takes_part = ending == Ending::TimedOut;
        let trace = self.capture.finish()?;
        let cut = trace.loss.map(Flaw::Capture);
        if trace.loss.is_some_and(|loss| !takes_part || loss != Loss::Truncated) {
            return Ok(cut);
        }
        let summary = self.decoder.decode(trace.bytes, code);
        if summary.ids_reset {
            bitmap.forget_numbers();
        }
        if let Some(error) = summary.first_error {
            return Ok(Some(Flaw::Decoding(error)));
        }
        let flaw = cut.or((!summary.is_complete()).then_some(Flaw::Overflow));
        if flaw.is_none() || takes_part {
            self.make_hits(code, bitmap);
        }
        Ok(flaw)
    }

    fn make_hits(&mut self, code: &mut TargetCode, bitmap: &mut Bitmap) {
        let known = self.decoder.hits().map(|(id, _)| id as usize + 1).max().unwrap_or(0);
        for id in bitmap.slots.len()..known {
            let (from, to) = self.decoder.edge(id as _);
            bitmap.number(code.identify(from, to));
        }
        bitmap.assign_slots(&mut code.slots);
        let hits = self
            .decoder
            .hits()
            .map(|(id, count)| Hit { slot: bitmap.slots[id as usize], count: fold(count) });
        bitmap.hits.extend(hits.filter(|hit| hit.slot != NO_SLOT));
        bitmap.merge_aliases();
    }

    /// Improves the odds of the next attempt, and says whether there is one.
    fn recover(&mut self, flaw: Flaw, ending: Ending) -> Verdict {
        tracing::debug!("trace not whole: {flaw}");
        if let Flaw::Decoding(_) = flaw {
            // The decoder also remembers where there was no code, and some may be there now.
            self.decoder.invalidate(0..u64::MAX);
            if !std::mem::replace(&mut self.keeps_generated_code, true) && !self.filter.is_empty() {
                self.needs_plan = true;
            }
        }
        let needs_room = matches!(flaw, Flaw::Capture(loss) if loss.needs_room());
        if ending == Ending::Repeatable && (!needs_room || self.capture.grow()) {
            self.stats.repeated += 1;
            return Verdict::Repeat;
        }
        if ending != Ending::TimedOut {
            self.stats.lost += 1;
            if self.stats.lost.is_power_of_two() && self.stats.lost.ilog2().is_multiple_of(10) {
                let lost = self.stats.lost;
                tracing::warn!("a run gave no coverage ({lost} so far): {flaw}; `--tracer soft` loses none");
            }
        }
        Verdict::Final
    }

    pub fn last_trace(&mut self) -> &[u8] {
        self.capture.last_bytes()
    }

    pub fn traced_code(&self, code: &mut TargetCode) -> TracedCode {
        TracedCode { filter: self.filter.clone(), segments: code.segments(&self.filter) }
    }
}
