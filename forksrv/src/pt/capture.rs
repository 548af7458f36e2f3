//! One run's packets, from hardware or from its stand-in.

use std::fmt;
use std::ops::Range;

use nix::unistd::Pid;
use tracing::warn;

use super::error::Action;
use super::event::Source;
use super::filters::plan_filters;
use super::hardware::Hardware;
use super::mapping::PAGE;
use super::ring::{DEFAULT_RING_SIZE, Layout, MAX_RING_SIZE, MIN_RING_SIZE, Ring};
use super::{CaptureError, Missing, Producer, Setup, Support, Trace};

/// As many as most CPUs have.
const EMULATED_FILTERS: usize = 2;
/// Small, so that ordinary campaigns wrap it often and long runs make it grow.
const EMULATED_RING: usize = 1 << 20;

/// Traces one run at a time. Give each its own core, and use it on the thread that made it.
pub struct Capture {
    backend: Backend,
    filter_slots: usize,
    /// Lowered when growth fails, so that later long runs do not pay for trying again.
    max_ring_size: usize,
}

enum Backend {
    Hardware(Box<Hardware>),
    Emulated(Producer, Ring),
}

impl Backend {
    fn emulated(aux_size: usize) -> Result<Self, CaptureError> {
        let (producer, ring) =
            Producer::with_ring(Layout { aux_size }).map_err(|cause| Action::Map.failed(cause))?;
        Ok(Self::Emulated(producer, ring))
    }
}

impl Capture {
    /// Traces whatever its [`producer`](Self::producer) is given. `ring_size` is rounded up to a
    /// power of two between 4 KiB and 256 MiB.
    pub fn emulated(ring_size: usize) -> Result<Self, CaptureError> {
        let backend = Backend::emulated(ring_size_for(ring_size, PAGE))?;
        Ok(Self::new(backend, EMULATED_FILTERS))
    }

    /// Traces as `setup` says: with hardware on `cpu`, or without one by emulation.
    pub(crate) fn with_setup(setup: &Setup, cpu: Option<usize>) -> Result<Self, crate::Error> {
        let mut capture = match cpu {
            Some(cpu) => {
                let support = Support::probe()?;
                let ring_size =
                    setup.fixed_ring.map_or(support.ring_size, |size| ring_size_for(size, MIN_RING_SIZE));
                let hardware = Hardware::new(Source::Pt { pmu_type: support.pmu_type }, cpu, ring_size)?;
                if hardware.ring_size() < setup.fixed_ring.unwrap_or(DEFAULT_RING_SIZE) {
                    warn_of_small_ring(hardware.ring_size());
                }
                Self::new(Backend::Hardware(Box::new(hardware)), support.address_filters)
            }
            None => Self::emulated(setup.fixed_ring.unwrap_or(EMULATED_RING))?,
        };
        if setup.no_filters {
            capture.filter_slots = 0;
        }
        if let (true, Backend::Hardware(hardware)) = (setup.no_holder, &mut capture.backend) {
            hardware.drop_holder();
        }
        if setup.fixed_ring.is_some() {
            capture.max_ring_size = capture.ring_size();
        }
        Ok(capture)
    }

    fn new(backend: Backend, filter_slots: usize) -> Self {
        Self { backend, filter_slots, max_ring_size: MAX_RING_SIZE }
    }

    /// The writing end of an emulated capture.
    pub fn producer(&mut self) -> Option<&mut Producer> {
        match &mut self.backend {
            Backend::Hardware(_) => None,
            Backend::Emulated(producer, _) => Some(producer),
        }
    }

    /// Narrows later runs to `covered` as far as the CPU can, keeping `unwanted` out first. Returns the
    /// ranges that are then traced, for the decoder. No ranges means all user code.
    ///
    /// A producer takes finished packets, so whoever makes them has to honour the ranges.
    #[must_use]
    pub fn cover(&mut self, covered: &[Range<u64>], unwanted: &[Range<u64>]) -> Vec<Range<u64>> {
        let ranges = plan_filters(covered, unwanted, self.filter_slots);
        if let Backend::Hardware(hardware) = &mut self.backend
            && let Err(error) = hardware.set_filters(&ranges)
        {
            warn!(
                "the kernel refuses PT address filters ({}); tracing all user code is slower",
                error.cause()
            );
            self.filter_slots = 0;
            return Vec::new();
        }
        ranges
    }

    /// Starts tracing the waiting task `pid` and the tasks that it goes on to create, each until it
    /// calls `exec`. A run that was never finished is discarded.
    pub fn begin(&mut self, pid: Pid) -> Result<(), CaptureError> {
        match &mut self.backend {
            Backend::Hardware(hardware) => hardware.begin(pid),
            Backend::Emulated(producer, ring) => {
                producer.disable();
                ring.clear();
                producer.enable();
                Ok(())
            }
        }
    }

    /// Stops tracing and returns the run's packets. The target may be running, waiting or gone.
    pub fn finish(&mut self) -> Result<Trace<'_>, CaptureError> {
        match &mut self.backend {
            Backend::Hardware(hardware) => hardware.finish(),
            Backend::Emulated(producer, ring) => {
                producer.disable();
                Ok(ring.read())
            }
        }
    }

    /// The packets that [`finish`](Self::finish) returned, until the next run begins or the ring grows.
    pub fn last_bytes(&mut self) -> &[u8] {
        match &mut self.backend {
            Backend::Hardware(hardware) => hardware.last_bytes(),
            Backend::Emulated(_, ring) => ring.read().bytes,
        }
    }

    /// Doubles the ring between runs, and returns whether it did.
    pub fn grow(&mut self) -> bool {
        let size = self.ring_size();
        if size >= self.max_ring_size {
            return false;
        }
        let resized = match &mut self.backend {
            Backend::Hardware(hardware) => hardware.resize(2 * size),
            Backend::Emulated(..) => Backend::emulated(2 * size).map(|backend| self.backend = backend),
        };
        if self.ring_size() > size {
            return true;
        }
        self.max_ring_size = size;
        match resized {
            Ok(()) => warn_of_small_ring(self.ring_size()),
            Err(error) => warn!("{error}"),
        }
        false
    }

    /// The ring's size in bytes.
    pub fn ring_size(&self) -> usize {
        match &self.backend {
            Backend::Hardware(hardware) => hardware.ring_size(),
            Backend::Emulated(_, ring) => ring.size(),
        }
    }
}

/// A few words for the start-up message.
impl fmt::Display for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match &self.backend {
            Backend::Hardware(hardware) if hardware.has_holder() => "ring",
            Backend::Hardware(_) => "ring mapped for each run",
            Backend::Emulated(..) => "emulated ring",
        };
        write!(f, "{} KiB {kind}, {} address filters", self.ring_size() >> 10, self.filter_slots)
    }
}

fn ring_size_for(wanted: usize, least: usize) -> usize {
    wanted.clamp(least, MAX_RING_SIZE).next_power_of_two()
}

fn warn_of_small_ring(size: usize) {
    warn!(
        "locked memory holds the PT ring to {} KiB, and longer traces are cut; {}",
        size >> 10,
        Missing::LockedMemory.fix()
    );
}

#[cfg(test)]
mod tests;
