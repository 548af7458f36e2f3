//! Coverage from a PT ring, whether hardware or emulation fills it.

use std::ops::Range;

use nix::unistd::Pid;
use pt_decoder::Decoder;

use super::Verdict;
use super::bitmap::{Bitmap, NO_SLOT, fold};
use super::code::TargetCode;
use super::emulation::Emulation;
use crate::pt::Capture;
use crate::{Error, Hit};

pub struct Decoding {
    capture: Capture,
    decoder: Decoder,
    pub emulation: Option<Emulation>,
    /// The covered code that the filters were planned for.
    planned: Vec<Range<u64>>,
    /// The ranges that they let through; none means all.
    filter: Vec<Range<u64>>,
    /// Whether code has been mapped since.
    stale: bool,
}

impl Decoding {
    pub fn new(capture: Capture, emulation: Option<Emulation>) -> Self {
        Self {
            capture,
            decoder: Decoder::new(&[]),
            emulation,
            planned: Vec::new(),
            filter: Vec::new(),
            stale: false,
        }
    }

    /// Sets the filters for the covered code, and starts decoding afresh.
    pub fn plan(&mut self, code: &mut TargetCode, bitmap: &mut Bitmap) {
        self.planned = code.covered_ranges();
        self.filter = self.capture.cover(&self.planned);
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

    /// Whether covered code has been loaded where the filters do not reach.
    pub fn has_outgrown_filters(&mut self, code: &TargetCode) -> bool {
        let reaches = |range: &Range<u64>| {
            self.filter.iter().any(|pass| pass.start <= range.start && range.end <= pass.end)
        };
        std::mem::take(&mut self.stale)
            && !self.filter.is_empty()
            && !code.covered_ranges().iter().all(reaches)
    }

    pub fn begin(&mut self, worker: Pid, attempt: u32) -> Result<(), Error> {
        self.emulation.iter_mut().for_each(|emulation| emulation.begin(attempt));
        Ok(self.capture.begin(worker)?)
    }

    /// Decodes the run's trace. One that is not whole gives no hits, since a gap would pass for new coverage.
    pub fn finish(
        &mut self,
        code: &mut TargetCode,
        bitmap: &mut Bitmap,
        may_repeat: bool,
    ) -> Result<Verdict, Error> {
        if let (Some(emulation), Some(producer)) = (&mut self.emulation, self.capture.producer()) {
            producer.write(emulation.finish());
        }
        let trace = self.capture.finish()?;
        if let Some(loss) = trace.loss {
            tracing::debug!("trace lost: {loss:?}");
            let worth_repeating = may_repeat && (!loss.needs_room() || self.capture.grow());
            return Ok(if worth_repeating { Verdict::Repeat } else { Verdict::Final });
        }
        let summary = self.decoder.decode(trace.bytes, code);
        if summary.ids_reset {
            bitmap.forget_numbers();
        }
        if !summary.is_complete() {
            tracing::debug!("trace not whole: {summary:?}");
            return Ok(if may_repeat { Verdict::Repeat } else { Verdict::Final });
        }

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
        Ok(Verdict::Final)
    }
}
