//! Departures from the usual way to capture.

/// How to capture. The default is the fastest way; the self-check gives up parts of it that fail.
#[derive(Clone, Copy, Debug, Default)]
pub struct Setup {
    /// Traces all user code, as a CPU without address filters does.
    pub no_filters: bool,
    /// Maps new rings for each run: slow, but the way that perf itself is used.
    pub no_holder: bool,
    /// A size in bytes that the ring starts with and keeps.
    pub fixed_ring: Option<usize>,
    /// Has emulated PT write the shortest packets, as a calm CPU does, and never overflow.
    pub plain_emulation: bool,
    /// Stands in for faulty hardware: it may change each emulated trace on its way to the ring.
    #[cfg(test)]
    pub damage: Option<fn(&Self, &mut Vec<u8>)>,
}
