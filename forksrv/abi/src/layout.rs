//! Where ptfuzz's memory lies in the target.
//!
//! Everything but the code cache and its data is at a fixed distance from [`BASE`], where the target's GS points.

/// Far enough below any position-independent executable that no stray 32-bit index reaches it,
/// and inside the range that the sanitizers leave to applications.
pub const BASE: u64 = 0x5540_0000_0000;

/// Bytes in a page.
pub const PAGE: usize = 4096;

/// The descriptor of the memory file. The agent hides it from the target.
pub const CONTROL_FD: i32 = 1023;

/// How many programs of a run can be traced. Each has an *image*: its own [`COUNTERS`], [`SEEN`], [`LOOKUP`] and
/// [`CODE_CACHE`]. The other shared areas are those of the main image for all.
pub const IMAGES: u32 = 16;
/// The image of the program that holds the snapshot.
pub const MAIN_IMAGE: u32 = 0;
/// The image of a program that is not traced.
pub const NO_IMAGE: u32 = IMAGES;

/// A stretch of memory above [`BASE`].
#[derive(Clone, Copy, Debug)]
pub struct Area {
    /// Distance from [`BASE`].
    pub offset: u32,
    /// Size in bytes.
    pub len: usize,
}

impl Area {
    /// Its address in the target.
    pub const fn address(self) -> u64 {
        BASE + self.offset as u64
    }

    /// The address of an area that moves with the code cache, so that translated code reaches it from RIP.
    /// Processors forward a store to such an operand at once, and one through GS only after several cycles.
    pub const fn near(self, code_cache: u64) -> u64 {
        code_cache - (CODE_CACHE.offset - self.offset) as u64
    }

    /// The offset of the first byte after it.
    pub const fn end(self) -> u32 {
        self.offset + self.len as u32
    }

    /// Where it lies in the memory file, for a program that has that image.
    pub const fn position(self, image: u32) -> u64 {
        self.offset as u64 + image as u64 * CODE_CACHE.end() as u64
    }

    const fn then(self, len: usize) -> Self {
        // The unmapped gap turns an overrun into a fault.
        Self { offset: self.end() + (1 << 16), len }
    }
}

/// Private: the [`Context`](crate::context::Context).
pub const CONTEXT: Area = Area { offset: 0, len: PAGE };
/// Private: the ids of the probes that fired, for emulated PT. The fault after its end flushes it.
pub const PROBE_LOG: Area = CONTEXT.then(1 << 18);
/// Private: the stack of the agent and of its signal handler.
pub const STACK: Area = PROBE_LOG.then(1 << 18);
/// Private: the agent's code and data.
pub const IMAGE: Area = STACK.then(16 << 20);
/// Shared: the [`Mailbox`](crate::mailbox::Mailbox).
pub const MAILBOX: Area = IMAGE.then(4 * PAGE);
/// Shared: bytes that go with an event, such as a path or a flushed probe log.
pub const PAYLOAD: Area = MAILBOX.then(PROBE_LOG.len);
/// Shared, read-only: for each counter, the hit-count buckets that are no news.
pub const SEEN: Area = PAYLOAD.then(4 << 20);
/// Shared, read-only: the tables behind returns and indirect branches.
pub const LOOKUP: Area = SEEN.then(1 << 20);
/// Shared, read-only: the inputs of the current batch, one after another.
pub const INPUT: Area = LOOKUP.then(64 << 20);
/// Private: the snapshot's copy of each page that runs write to.
pub const PRISTINE: Area = INPUT.then(256 << 20);

/// Private: the [`Scratch`](crate::context::Scratch). It and the next two lie [near](Area::near) the libraries.
pub const SCRATCH: Area = PRISTINE.then(PAGE);
/// Shared: a 32-bit counter for each probe.
pub const COUNTERS: Area = SCRATCH.then(4 * SEEN.len);
/// Shared, read-only: translated code.
pub const CODE_CACHE: Area = COUNTERS.then(128 << 20);

/// Where the agent parks the snapshot's mappings while a run has unmapped them.
pub const ATTIC: core::ops::Range<u64> = 0x5500_0000_0000..BASE - (1 << 30);
