//! Capture through the kernel: a fresh event for each run, writing to rings that outlive it.
//!
//! Only an event's first start is sure to emit a PSB, so events are not reused. Mapping rings costs
//! far more than opening an event, so they stay on a holder, an event that never runs.

use std::ffi::CString;
use std::io;
use std::ops::Range;

use nix::unistd::Pid;
use tracing::warn;

use super::error::Action;
use super::event::{Event, Source};
use super::filters::filter_text;
use super::ring::{Layout, MIN_RING_SIZE, Ring};
use super::{CaptureError, Loss, Trace};

pub struct Hardware {
    source: Source,
    cpu: usize,
    ring_size: usize,
    filter: Option<CString>,
    /// The event of the run in progress.
    run: Option<Event>,
    /// On the holder, or without one on the last run's event.
    ring: Option<Ring>,
    holder: Option<Event>,
}

impl Hardware {
    pub fn new(source: Source, cpu: usize, ring_size: usize) -> Result<Self, CaptureError> {
        let holder = Some(Event::idle(source, cpu)?);
        let mut hardware = Self { source, cpu, ring_size, filter: None, run: None, ring: None, holder };
        hardware.resize(ring_size)?;
        Ok(hardware)
    }

    pub fn ring_size(&self) -> usize {
        self.ring_size
    }

    pub fn has_holder(&self) -> bool {
        self.holder.is_some()
    }

    pub fn drop_holder(&mut self) {
        (self.run, self.ring, self.holder) = (None, None, None);
    }

    /// Maps the largest ring of at most `size` that the kernel grants.
    ///
    /// The holder stays the same. A forked child may have a copy of its descriptor, and while that
    /// is open the kernel would refuse this thread a second PT event.
    pub fn resize(&mut self, size: usize) -> Result<(), CaptureError> {
        // The old ring counts against the same budget.
        (self.run, self.ring) = (None, None);
        let ring = self.on_own_event(|event| largest_granted(size, |layout| event.map(layout)))?;
        self.ring_size = ring.size();
        self.ring = self.has_holder().then_some(ring);
        Ok(())
    }

    /// Tries the filters at once, so that a refusal is known before any trace is decoded. After
    /// an error there are none.
    pub fn set_filters(&mut self, ranges: &[Range<u64>]) -> Result<(), CaptureError> {
        self.filter = None;
        if !ranges.is_empty() {
            let text = filter_text(ranges);
            self.on_own_event(|event| event.set_filter(&text))?;
            self.filter = Some(text);
        }
        Ok(())
    }

    pub fn begin(&mut self, pid: Pid) -> Result<(), CaptureError> {
        // A task can have one PT event on a CPU, so the last one must be gone first.
        self.run = None;
        match (&self.holder, &self.ring) {
            (None, _) => self.ring = None,
            (Some(_), None) => self.resize(self.ring_size)?,
            (Some(_), Some(_)) => {}
        }
        let event = match Event::following(self.source, pid, self.cpu) {
            // The task was killed while it waited. Its run is about to fail, and has an empty trace.
            Err(error) if error.cause().raw_os_error() == Some(libc::ESRCH) => return Ok(()),
            opened => opened?,
        };
        if let Some(Err(cause)) = self.holder.as_ref().map(|holder| event.redirect_to(holder)) {
            warn!(
                "the kernel will not share a PT ring between runs ({cause}); mapping one for each is slower"
            );
            self.drop_holder();
        }
        match &mut self.ring {
            Some(ring) => ring.clear(),
            None => {
                let ring = largest_granted(self.ring_size, |layout| event.map(layout))?;
                self.ring_size = self.ring.insert(ring).size();
            }
        }
        if let Some(filter) = &self.filter {
            event.set_filter(filter)?;
        }
        event.enable()?;
        self.run = Some(event);
        Ok(())
    }

    pub fn finish(&mut self) -> Result<Trace<'_>, CaptureError> {
        let (Some(event), Some(ring)) = (self.run.take(), &mut self.ring) else {
            return Ok(Trace::NONE);
        };
        event.disable()?;
        let mut trace = ring.read();
        if matches!(trace.loss, None | Some(Loss::Empty)) && event.missed_time()? {
            trace.loss = Some(Loss::OffCpu);
        }
        Ok(trace)
    }

    pub fn last_bytes(&mut self) -> &[u8] {
        self.ring.as_mut().map_or(&[], |ring| ring.read().bytes)
    }

    fn on_own_event<T>(
        &self,
        call: impl FnOnce(&Event) -> Result<T, CaptureError>,
    ) -> Result<T, CaptureError> {
        match &self.holder {
            Some(holder) => call(holder),
            None => call(&Event::idle(self.source, self.cpu)?),
        }
    }
}

/// Halves the ring until it fits the budget for locked memory, which gives `EPERM` when exceeded.
fn largest_granted<T>(mut aux_size: usize, map: impl Fn(Layout) -> io::Result<T>) -> Result<T, CaptureError> {
    let is_too_big = |cause: &io::Error| matches!(cause.raw_os_error(), Some(libc::EPERM | libc::ENOMEM));
    loop {
        match map(Layout { aux_size }) {
            Err(cause) if is_too_big(&cause) && aux_size > MIN_RING_SIZE => aux_size /= 2,
            result => return result.map_err(|cause| Action::Map.failed(cause)),
        }
    }
}

#[cfg(test)]
mod tests;
