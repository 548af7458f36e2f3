//! Intel PT capture: whether this machine can trace, and the packets of one run.
//!
//! [`Support::probe`] answers the first and [`Capture`] the second. A capture's ring is filled by
//! the CPU or by a [`Producer`] that stands in for it; the code that reads it is the same.
//!
//! ```
//! use forksrv::pt::Capture;
//!
//! let mut capture = Capture::emulated(1 << 16)?;
//! capture.begin(nix::unistd::getpid())?;
//! capture.producer().expect("an emulated capture has one").write(b"packets");
//! let trace = capture.finish()?;
//! assert_eq!((trace.bytes, trace.loss), (&b"packets"[..], None));
//! # Ok::<(), forksrv::pt::CaptureError>(())
//! ```

mod capture;
mod cost;
mod emulated;
mod error;
mod event;
mod filters;
mod hardware;
mod host;
mod mapping;
mod missing;
mod ring;
mod setup;
mod support;
mod trace;
mod traced_code;

pub use capture::Capture;
pub use cost::perf_cost_per_run;
pub use emulated::Producer;
pub use error::CaptureError;
pub use host::CoreKind;
pub use missing::{Missing, Unavailable};
pub use ring::{DEFAULT_RING_SIZE, MIN_RING_SIZE};
pub use setup::Setup;
pub use support::Support;
pub use trace::{Flaw, Loss, Trace};
pub use traced_code::TracedCode;
