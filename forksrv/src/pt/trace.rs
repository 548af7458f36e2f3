//! What a capture gives back for one run.

/// The packets of one run.
#[derive(Clone, Copy, Debug)]
pub struct Trace<'a> {
    /// Borrowed from the ring, or from a reused buffer when they wrapped around its end.
    pub bytes: &'a [u8],
    /// Why `bytes` is not the whole run. Such a trace must never count as new coverage.
    ///
    /// Packets dropped inside the CPU do not show here: only the decoder sees their OVF packet.
    pub loss: Option<Loss>,
}

impl Trace<'_> {
    /// What there is when no run has begun.
    pub(super) const NONE: Self = Self { bytes: &[], loss: Some(Loss::Empty) };
}

/// Why part of a run is missing from its trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Loss {
    /// Tracing stopped early, perhaps inside a packet.
    #[error("the trace filled the ring")]
    Truncated,
    /// The kernel's records do not vouch for every byte.
    #[error("the kernel's records of the trace are incomplete")]
    RecordsLost,
    /// Older CPUs cannot trace while VMX is on.
    #[error("this CPU cannot trace while virtual machines run on the host; stop them")]
    Virtualization,
    /// The event did not cover all of the target's running time.
    #[error("the target ran outside the core that is traced")]
    OffCpu,
    /// Even a run that reaches no covered code yields a PSB, so this is never just zero coverage.
    #[error("the trace is empty")]
    Empty,
}

impl Loss {
    /// Whether the run is worth repeating after [`Capture::grow`](super::Capture::grow).
    pub fn needs_room(self) -> bool {
        matches!(self, Self::Truncated | Self::RecordsLost)
    }
}

/// Why a run's trace does not give its coverage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    /// Bytes are missing.
    #[error(transparent)]
    Capture(Loss),
    /// The trace has an OVF packet, or ends inside a packet.
    #[error("the CPU dropped packets")]
    Overflow,
    /// The packets do not fit the code.
    #[error(transparent)]
    Decoding(pt_decoder::Error),
    /// The address filters had to change.
    #[error("the run had code that the address filters were not planned for")]
    NewCode,
}
