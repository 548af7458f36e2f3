//! The one door to `perf_event_open` and its ioctls.

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;

use nix::unistd::Pid;
use perf_event_open::config::{Cpu, Inherit, OnExecve, Opts, Proc};
use perf_event_open::count::Counter;
use perf_event_open::event::dp::DynamicPmu;
use perf_event_open::event::sw::Software;

use super::CaptureError;
use super::error::Action;
use super::ring::{Layout, REGION_SIZE, Ring};

/// `pt`, `noretcomp` and `branch`, which every PT CPU accepts. Without return compression each
/// stretch of trace decodes by itself, whichever task it came from. Timing packets stay off.
const PT_CONFIG: u64 = 1 | 1 << 11 | 1 << 13;

/// Untraced time that is put down to the kernel's bookkeeping, so that it cannot fail every run.
const UNTRACED_SLACK_NS: u64 = 10_000;

/// What an event records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// PT packets. The kernel numbers the PMU at boot.
    Pt { pmu_type: u32 },
    /// Forks and exits. Any kernel has this, and it takes the same calls apart from filters and AUX.
    Software,
}

/// An event on one CPU. It opens disabled.
pub struct Event {
    counter: Counter,
    source: Source,
}

impl Event {
    /// An event on the calling thread that is never enabled.
    pub fn idle(source: Source, cpu: usize) -> Result<Self, CaptureError> {
        Self::open(source, Proc::CURRENT, cpu, Opts::default())
    }

    /// An event on `pid` and the tasks that it goes on to create.
    pub fn following(source: Source, pid: Pid, cpu: usize) -> Result<Self, CaptureError> {
        let mut opts = Opts {
            inherit: Some(Inherit::NewChild),
            // After exec, other code may lie at the addresses that the decoder knows.
            on_execve: Some(OnExecve::Remove),
            ..Opts::default()
        };
        opts.stat_format.time_enabled = true;
        opts.stat_format.time_running = true;
        opts.extra_record.task = source == Source::Software;
        Self::open(source, Proc(pid.as_raw() as u32), cpu, opts)
    }

    fn open(source: Source, task: Proc, cpu: usize, mut opts: Opts) -> Result<Self, CaptureError> {
        opts.exclude.kernel = true;
        opts.exclude.hv = true;
        opts.wake_up.on_aux_bytes = REGION_SIZE as u32;
        let target = (task, Cpu(cpu as u32));
        let counter = match source {
            Source::Pt { pmu_type: ty } => Counter::new(
                DynamicPmu { ty, config: PT_CONFIG, config1: 0, config2: 0, config3: 0 },
                target,
                opts,
            ),
            Source::Software => Counter::new(Software::Dummy, target, opts),
        };
        Ok(Self { counter: counter.map_err(|cause| Action::Open.failed(cause))?, source })
    }

    /// The mappings keep the event open for as long as they last.
    pub fn map(&self, layout: Layout) -> io::Result<Ring> {
        match self.source {
            Source::Pt { .. } => Ring::map(self.counter.file(), layout),
            Source::Software => Ring::map_without_aux(self.counter.file(), layout),
        }
    }

    /// Sends this event's output to the rings that are mapped on `holder`.
    pub fn redirect_to(&self, holder: &Self) -> io::Result<()> {
        let (from, to) = (self.counter.file().as_raw_fd(), holder.counter.file().as_raw_fd());
        // SAFETY: both descriptors are open perf events, and this ioctl takes no pointer.
        let result = unsafe { perf_event_open_sys::ioctls::SET_OUTPUT(from, to) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    pub fn set_filter(&self, text: &CStr) -> Result<(), CaptureError> {
        // The crate names `PERF_EVENT_IOC_SET_FILTER` after its other use.
        self.counter.with_ftrace_filter(text).map_err(|cause| Action::Filter.failed(cause))
    }

    pub fn enable(&self) -> Result<(), CaptureError> {
        self.counter.enable().map_err(|cause| Action::Switch.failed(cause))
    }

    /// Returns once all that this event and its inherited copies wrote is published.
    pub fn disable(&self) -> Result<(), CaptureError> {
        self.counter.disable().map_err(|cause| Action::Switch.failed(cause))
    }

    /// Whether the tasks ran without the event, as they do on any other CPU.
    pub fn missed_time(&self) -> Result<bool, CaptureError> {
        let stat = self.counter.stat().map_err(|cause| Action::Switch.failed(cause))?;
        Ok(stat.time_enabled > stat.time_running.map(|running| running + UNTRACED_SLACK_NS))
    }
}
