//! From an ELF file to a bitmap slot of its own for every edge.

use std::path::Path;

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

/// Why a module has no tables.
#[derive(Debug, thiserror::Error)]
pub enum Error {}

/// The slots of one program: its modules' tables and the edges first seen at run time.
pub struct SlotMap;

impl SlotMap {
    /// Opens the map of the program whose covered modules at start are `modules`, the executable first.
    /// `modules[i]` gets `ModuleId(i)`.
    pub fn open(_modules: &[&Path]) -> Result<Self, Error> {
        unimplemented!()
    }

    /// Adds a module that was loaded later. The same content gives the same id.
    pub fn add_module(&mut self, _path: &Path) -> Result<ModuleId, Error> {
        unimplemented!()
    }

    /// The edge's slot; an unknown edge takes a free one.
    pub fn slot(&mut self, _edge: Edge) -> u32 {
        unimplemented!()
    }

    /// The edge behind a slot that [`Self::slot`] has returned.
    pub fn edge(&self, _slot: u32) -> Option<Edge> {
        unimplemented!()
    }

    /// The module's file name.
    pub fn module_name(&self, _module: ModuleId) -> &str {
        unimplemented!()
    }

    /// The bitmap's size in slots: 64 Ki, doubled until the edges fit. It can grow with any new edge.
    pub fn size(&self) -> usize {
        unimplemented!()
    }

    /// How many slots belong to an edge.
    pub fn edge_count(&self) -> usize {
        unimplemented!()
    }
}
