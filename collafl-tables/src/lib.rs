//! From an ELF file to a bitmap slot of its own for every edge.
//!
//! `elf` reads a module, `recover` finds its blocks and edges, `solver` gives those edges slots, and `table` holds
//! the result in the form that `cache` keeps on disk. [`SlotMap`] lays a program's tables end to end and gives the
//! slots after them to edges first seen at run time.
//!
//! The crate also owns what others need to know of an ELF file without running it: whether it is sound
//! ([`checked_headers`]), its libraries ([`needed_libraries`]), its unwind rules ([`FrameTable`]) and its blocks
//! ([`FlowGraph`]). See `docs/tables.md`.

mod cache;
mod elf;
mod error;
mod flow_graph;
mod layout;
mod libraries;
mod load;
mod mapped;
mod recover;
mod slot_map;
mod solver;
mod summary;
mod survey;
mod table;

pub use cache::Cache;
pub use elf::{FrameTable, checked_headers};
pub use error::{Error, Flaw};
pub use flow_graph::{Block, FlowGraph, ModuleFile};
pub use libraries::{is_runtime_library, needed_libraries};
pub use mapped::map_file;
pub use recover::Flow;
pub use slot_map::SlotMap;
pub use summary::{Counts, Summary};
pub use survey::Survey;

/// A module's number within one [`SlotMap`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModuleId(pub u32);

/// A place in code. Unlike an address it survives ASLR, so it may be saved and compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    /// The file that holds the code.
    pub module: ModuleId,
    /// Distance from the start of the module's lowest mapped page.
    pub offset: u64,
}

/// A branch instruction and the instruction executed after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Edge {
    /// The branch.
    pub from: Location,
    /// Its destination.
    pub to: Location,
}
