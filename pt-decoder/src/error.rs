//! What can go wrong in a trace, and the account of one decoded trace.

/// Why part of a trace could not be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ErrorKind {
    /// Decoding can only start at a PSB, and other bytes came first.
    #[error("the trace does not start with a PSB packet, so its beginning is missing or it is not Intel PT")]
    NoPsb,
    /// The bytes are no packet.
    #[error("these bytes are not an Intel PT packet; the trace is damaged")]
    BadPacket,
    /// The packet is valid, but cannot follow the ones before it.
    #[error("this packet cannot follow the ones before it; the trace is damaged")]
    UnexpectedPacket,
    /// The packet does not fit the branch at this address.
    #[error("the trace does not fit the code at {0:#x}; it is damaged, or the code is not the code that ran")]
    Mismatch(u64),
    /// Execution reached an address that [`Code`](crate::Code) could not read.
    #[error("the trace runs at {0:#x}, where no code was given")]
    NoCode(u64),
    /// A TNT bit stands for the return at this address, and the decoder keeps no call stack.
    #[error(
        "the return at {0:#x} is compressed; record with noretcomp, or decode with return compression on"
    )]
    CompressedReturn(u64),
    /// The trace runs 16-bit or 32-bit code.
    #[error("the trace runs 16-bit or 32-bit code at {0:#x}; only 64-bit code can be decoded")]
    Not64Bit(u64),
    /// One trace reaches more code than the memory bound allows.
    #[error("the trace reaches more code than the decoder's memory bound allows; narrow the address filter")]
    TooMuchCode,
}

/// An [`ErrorKind`] and its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("at trace offset {offset:#x}: {kind}")]
pub struct Error {
    /// Bytes from the start of the trace to the packet at which the error showed.
    pub offset: u64,
    /// What was wrong.
    pub kind: ErrorKind,
}

/// How the decoding of one trace went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use = "the edges of a trace with overflows or errors are incomplete"]
pub struct Summary {
    /// OVF packets: places where the CPU dropped part of the trace.
    pub overflows: u64,
    /// Errors. After each, decoding goes on at the next PSB.
    pub errors: u64,
    /// How many times decoding did go on after an error.
    pub resyncs: u64,
    /// The first of the errors.
    pub first_error: Option<Error>,
    /// The trace ends in the middle of a packet.
    pub cut_short: bool,
    /// Edge ids from earlier traces are void, so drop whatever is indexed by them.
    pub ids_reset: bool,
}

impl Summary {
    /// Whether the edges are all that ran, as far as the trace can tell.
    pub fn is_complete(&self) -> bool {
        self.overflows == 0 && self.errors == 0 && !self.cut_short
    }

    pub(crate) fn record(&mut self, offset: u64, kind: ErrorKind) {
        self.errors += 1;
        self.first_error.get_or_insert(Error { offset, kind });
    }
}
