//! What a campaign has reached, and what keeps it from the rest: the work behind `ptfuzz cov`.
//!
//! `replay` gets the corpus's edges, `graph` joins the modules' code, and `executed` works out the blocks from the
//! two. `barriers` ranks the untaken branches, which `listing` and `operands` explain. The others write files.

pub mod barriers;
pub mod drcov;
mod executed;
mod functions;
pub mod graph;
pub mod lcov;
mod listing;
pub mod operands;
pub mod page;
pub mod replay;

pub use functions::Reach;
