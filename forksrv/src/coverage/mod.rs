//! From a run to its bitmap, by any tracer.

mod bitmap;
mod code;
mod comparisons;
mod counters;
mod decoding;
mod emulation;
mod helpers;
pub mod maps;
mod seen;
mod soft;

use std::sync::atomic::Ordering::Relaxed;

use collafl_tables::SlotMap;
use nix::unistd::Pid;
use ptfuzz_abi::mailbox::{Event, NOWHERE};
use soft_tracer::{Recording, Translator};

use self::bitmap::Bitmap;
pub(crate) use self::bitmap::fold;
use self::code::TargetCode;
use self::comparisons::ComparisonLog;
use self::decoding::Decoding;
pub use self::decoding::TraceStats;
use self::emulation::Emulation;
use self::helpers::Helper;
use self::soft::Counting;
use crate::executor::{Lost, Shared};
use crate::pt::{Capture, Setup, TracedCode};
use crate::{Comparison, Error, Hit, Root, Tracer};

/// A target at its snapshot point, or a program that a run has just executed.
pub struct Attachment<'a> {
    pub process: Pid,
    pub image: u32,
    pub shared: &'a Shared,
    /// Where it has mapped the code cache; zero if it runs original code.
    pub code_cache: u64,
}

/// What can be done about a run whose trace is not whole.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Repeatable,
    LastAttempt,
    /// Another attempt would cost the whole time limit again.
    TimedOut,
}

/// What to do after a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Take the hits as they are.
    Final,
    /// Run the input again, for a better trace.
    Repeat,
}

/// Each tracer is a choice of the optional parts.
pub struct Coverage {
    tracer: Tracer,
    /// What translated code does, if any runs.
    recording: Option<Recording>,
    code: TargetCode,
    bitmap: Bitmap,
    translator: Option<Translator>,
    counting: Option<Counting>,
    decoding: Option<Decoding>,
    comparing: Option<ComparisonLog>,
    comparisons: Vec<Comparison>,
    /// The images after the main one.
    helpers: Vec<Helper>,
    has_warned_of_helpers: bool,
}

impl Coverage {
    pub fn new(
        tracer: Tracer,
        setup: &Setup,
        cpu: usize,
        root: &Root,
        cover: &[String],
        cache: &collafl_tables::Cache,
        target: Attachment,
    ) -> Result<Self, Error> {
        let decoding = match tracer {
            Tracer::Pt => Some(Decoding::new(Capture::with_setup(setup, Some(cpu))?, None)),
            Tracer::PtEmulated => {
                Some(Decoding::new(Capture::with_setup(setup, None)?, Some(Emulation::new(*setup))))
            }
            Tracer::Soft | Tracer::None => None,
        };
        let code = TargetCode::new(target.process, root, cover, cache)?;
        let recording = match tracer {
            Tracer::Soft => Some(Recording::Count),
            Tracer::PtEmulated => Some(Recording::Log),
            Tracer::Pt | Tracer::None => None,
        };
        let mut coverage = Self {
            tracer,
            recording,
            code,
            bitmap: Bitmap::default(),
            translator: None,
            counting: None,
            decoding,
            comparing: None,
            comparisons: Vec::new(),
            helpers: Vec::new(),
            has_warned_of_helpers: false,
        };
        coverage.attach(target)?;
        Ok(coverage)
    }

    /// Starts over with a newly started target. Slots keep their meaning.
    pub fn attach(&mut self, target: Attachment) -> Result<(), Error> {
        self.code.attach(target.process, target.code_cache);
        self.bitmap.forget_numbers();
        self.helpers.clear();
        self.map_image(&target)?;
        if let Some(decoding) = &mut self.decoding {
            decoding.plan(&mut self.code, &mut self.bitmap);
        }
        Ok(())
    }

    /// Makes the parts that translated code needs, for the image in use.
    fn map_image(&mut self, target: &Attachment) -> Result<(), Error> {
        let translator = self.recording.map(|recording| soft::translator(target, recording));
        self.translator = translator.transpose().map_err(Error::setup("map the code cache"))?;
        let counting = (self.recording == Some(Recording::Count)).then(|| Counting::new(target));
        self.counting = counting.transpose().map_err(Error::setup("map the counters"))?;
        let comparing = (self.recording == Some(Recording::Comparisons)).then(|| ComparisonLog::new(target));
        self.comparing = comparing.transpose().map_err(Error::setup("map the log of comparisons"))?;
        Ok(())
    }

    /// Has the software tracer log comparisons in place of counting edges. Only before the first run.
    pub fn log_comparisons(&mut self, target: Attachment) -> Result<(), Error> {
        self.recording = Some(Recording::Comparisons);
        self.map_image(&target)
    }

    /// Those of the last run.
    pub fn take_comparisons(&mut self) -> Vec<Comparison> {
        std::mem::take(&mut self.comparisons)
    }

    /// `attempt` counts the earlier runs of this input that gave no whole trace.
    pub fn begin(&mut self, worker: Pid, attempt: u32) -> Result<(), Error> {
        self.bitmap.hits.clear();
        if let Some(range) = self.code.undo_displacement() {
            self.translator.iter_mut().for_each(|translator| translator.invalidate(&range));
            self.decoding.iter_mut().for_each(|decoding| decoding.note_mapped(Some(range.clone())));
        }
        self.decoding.as_mut().map_or(Ok(()), |decoding| decoding.begin(worker, attempt))
    }

    /// Answers an event about code.
    pub fn serve(&mut self, event: Event, sender: Pid, shared: &Shared) -> Result<[u64; 2], Lost> {
        let image = shared.mailbox().image.load(Relaxed);
        self.in_image(image, |coverage| coverage.serve_image(event, sender, shared)).unwrap_or(Ok([0; 2]))
    }

    fn serve_image(&mut self, event: Event, sender: Pid, shared: &Shared) -> Result<[u64; 2], Lost> {
        self.code.set_asking(Some(sender));
        match (event, &mut self.translator) {
            (Event::Link { exit, site, target }, Some(translator)) => {
                let resume =
                    translator.link(&mut self.code, exit, site, target).map_err(|error| match error {
                        soft_tracer::Error::CacheFull => Lost::Stuck,
                        soft_tracer::Error::UnknownBranch => Lost::Broken(error.to_string()),
                    })?;
                if let Some(counting) = &mut self.counting {
                    counting.clear_new_counters(translator, &self.bitmap);
                    Counting::number_probes(translator, &self.code, &mut self.bitmap);
                }
                self.comparing.iter_mut().for_each(|log| log.add_sites(translator, &self.code));
                return Ok([resume, 0]);
            }
            (Event::Locate { address }, Some(translator)) => {
                let origin = translator.origin(address);
                return Ok(origin.map_or([NOWHERE, 0], |origin| [origin.address, origin.spilled.into()]));
            }
            (Event::ProbesFired { count }, Some(translator)) => {
                if let Some(Decoding { emulation: Some(emulation), .. }) = &mut self.decoding {
                    emulation.encode(shared.payload(count.saturating_mul(4)), translator.probes());
                }
            }
            (Event::Ending, _) => {
                self.decoding.iter_mut().for_each(|decoding| decoding.keep_generated_code(&mut self.code));
            }
            (Event::CodeMapped { start, len, file, offset }, translator) if self.tracer != Tracer::None => {
                let replaced = self.code.note_mapped(start..start.saturating_add(len), file, offset);
                if let (Some(translator), Some(range)) = (translator, &replaced) {
                    translator.invalidate(range);
                }
                self.decoding.iter_mut().for_each(|decoding| decoding.note_mapped(replaced.clone()));
                return Ok([(replaced.is_some() || self.code.has_displaced()).into(), 0]);
            }
            (Event::Unloading { start, len }, Some(translator))
                if self.code.note_unloading(start..start.saturating_add(len)) =>
            {
                translator.abandon_translations();
            }
            _ => {}
        }
        Ok([0; 2])
    }

    /// Makes the hits of the run that has just ended, the last of `runs`.
    pub fn finish(&mut self, ending: Ending, runs: usize) -> Result<Verdict, Error> {
        self.code.set_asking(None);
        self.read_counters(runs);
        self.add_helpers_hits();
        let Self { code, bitmap, translator, decoding, .. } = self;
        let Some(decoding) = decoding else { return Ok(Verdict::Final) };
        let outgrown = decoding.has_outgrown_filters(code);
        let verdict = decoding.finish(code, bitmap, ending, outgrown)?;
        if let Some(translator) = translator.as_mut().filter(|translator| outgrown || translator.is_crowded())
        {
            translator.invalidate(&(0..u64::MAX));
            translator.lay_out(code);
        }
        Ok(verdict)
    }

    fn read_counters(&mut self, runs: usize) {
        if let (Some(counting), Some(translator)) = (&mut self.counting, &mut self.translator) {
            counting.finish(translator, &mut self.code, &mut self.bitmap, runs);
        }
        if let (Some(log), Some(translator)) = (&mut self.comparing, &mut self.translator) {
            log.harvest(&mut self.comparisons);
            if translator.is_crowded() {
                translator.lay_out(&mut self.code);
                log.add_sites(translator, &self.code);
            }
        }
    }

    /// How many counters the agent must look at to judge a run.
    pub fn counters_in_use(&self) -> usize {
        self.counting.as_ref().map_or(0, |_| self.bitmap.slots.len())
    }

    /// Makes the last run's buckets no reason to end a batch.
    pub fn mark_seen(&mut self) {
        self.counting.iter_mut().for_each(|counting| counting.seen.mark(&self.bitmap));
    }

    pub fn hits(&self) -> &[Hit] {
        &self.bitmap.hits
    }

    pub fn branches(&self) -> u64 {
        let folded = || self.hits().iter().map(|hit| u64::from(hit.count)).sum();
        self.counting.as_ref().map_or_else(folded, |counting| counting.branches)
    }

    /// Whether each process must post [`Event::Ending`].
    pub fn wants_endings(&self) -> bool {
        self.decoding.as_ref().is_some_and(|decoding| decoding.keeps_generated_code)
    }

    pub fn trace_stats(&self) -> TraceStats {
        self.decoding.as_ref().map_or_default(|decoding| decoding.stats)
    }

    pub fn last_trace(&mut self) -> Option<&[u8]> {
        self.decoding.as_mut().map(Decoding::last_trace)
    }

    pub fn traced_code(&mut self) -> Option<TracedCode> {
        self.decoding.as_ref().map(|decoding| decoding.traced_code(&mut self.code))
    }

    #[cfg(test)]
    pub fn code(&mut self) -> &mut impl pt_decoder::Code {
        &mut self.code
    }

    pub fn slots(&self) -> &SlotMap {
        &self.code.slots
    }

    pub fn catch_up_on_slots(&mut self) {
        self.code.slots.catch_up();
    }
}
