//! Intel PT bytes and x86-64 code in, edge counts out.
//!
//! An edge is the address of a conditional branch, near indirect jump or call, or near return, and the
//! address that ran next, when both are traced. The crate does no I/O and needs no PT hardware.
//!
//! ```
//! use pt_decoder::{Decoder, Edge, Encoder, Image};
//!
//! let mut code = Image::default();
//! // 0x1000: dec ecx    0x1002: jnz 0x1000    0x1004: syscall
//! code.add(0x1000, vec![0xff, 0xc9, 0x75, 0xfc, 0x0f, 0x05]);
//!
//! // The trace that a CPU would write for three turns of that loop.
//! let mut encoder = Encoder::new();
//! encoder.begin();
//! encoder.enable(0x1000);
//! for taken in [true, true, false] {
//!     encoder.conditional(0x1002, taken);
//! }
//! encoder.disable(None);
//!
//! let mut decoder = Decoder::new(&[]);
//! let summary = decoder.decode(encoder.finish(), &mut code);
//! assert!(summary.is_complete());
//! assert_eq!(
//!     decoder.sorted_edges(),
//!     [Edge { from: 0x1002, to: 0x1000, count: 2 }, Edge { from: 0x1002, to: 0x1004, count: 1 }]
//! );
//! ```

mod code;
mod decoder;
mod encoder;
mod engine;
mod error;
mod flow;
mod graph;
mod hits;
mod instruction;
pub mod packet;
#[cfg(feature = "reference")]
pub mod reference;
mod scanner;
mod token;
mod transitions;
mod walk;

pub use code::{Code, Image};
pub use decoder::Decoder;
pub use encoder::Encoder;
pub use error::{Error, ErrorKind, Summary};
pub use graph::EdgeId;

/// The most memory, in bytes, that a [`Decoder`] uses, whatever the traces and the code.
pub const MEMORY_BOUND: usize = 512 << 20;

/// An edge and how often it was taken. It prints as `from to count`, the addresses in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edge {
    /// The address of the branch instruction.
    pub from: u64,
    /// The address that ran next.
    pub to: u64,
    /// How many times.
    pub count: u64,
}

impl std::fmt::Display for Edge {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:x} {:x} {}", self.from, self.to, self.count)
    }
}
