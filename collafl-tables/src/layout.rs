//! Which slots belong to which module or run-time edge. Slots are handed out in order, with no holes.

use std::path::PathBuf;
use std::sync::OnceLock;

use hashbrown::HashMap;

use crate::cache::Record;
use crate::load::Loaded;
use crate::table::{ContentHash, Table};
use crate::{Cache, Edge, Location, ModuleId};

/// The size of a bitmap for so many edges: 64 Ki slots, doubled until they fit.
pub fn map_size(edges: usize) -> usize {
    edges.next_power_of_two().max(64 << 10)
}

/// A module and its range of slots.
pub struct Module {
    pub name: String,
    content: ContentHash,
    pub first_slot: u32,
    slots: u32,
    /// Unset while only another process has loaded the module.
    table: OnceLock<Option<Table>>,
    /// Likewise.
    pub path: Option<PathBuf>,
}

impl Module {
    pub fn table(&self, cache: &Cache) -> Option<&Table> {
        let from_cache = || cache.table(self.content).filter(|table| table.edge_count() == self.slots);
        self.table.get_or_init(from_cache).as_ref()
    }

    pub fn set_loaded(&mut self, loaded: Loaded) {
        self.table = OnceLock::from(Some(loaded.table));
        self.path = Some(loaded.path);
    }
}

/// The result of applying a sequence of records.
#[derive(Default)]
pub struct Layout {
    pub modules: Vec<Module>,
    /// The run-time part of the Fhash table.
    run_time_slots: HashMap<Edge, u32>,
    /// The same, by ascending slot.
    run_time_edges: Vec<(u32, Edge)>,
    used: u32,
}

impl Layout {
    pub fn used_slots(&self) -> usize {
        self.used as usize
    }

    /// Gives the record the next slots. Returns the edge's slot, or the module's number.
    pub fn apply(&mut self, record: Record) -> u32 {
        let first_slot = self.used;
        match record {
            Record::Edge(edge) => {
                self.run_time_slots.insert(edge, first_slot);
                self.run_time_edges.push((first_slot, edge));
                self.used += 1;
                first_slot
            }
            Record::Module { content, slots, name } => {
                self.modules.push(Module {
                    name,
                    content,
                    first_slot,
                    slots,
                    table: OnceLock::new(),
                    path: None,
                });
                self.used += slots;
                self.modules.len() as u32 - 1
            }
        }
    }

    /// What [`Self::apply`] returned for the same edge or module, if it has seen it.
    pub fn find(&self, record: &Record) -> Option<u32> {
        match record {
            Record::Edge(edge) => self.run_time_slots.get(edge).copied(),
            Record::Module { content, slots, .. } => {
                let is_same = |module: &Module| module.content == *content && module.slots == *slots;
                self.modules.iter().position(is_same).map(|index| index as u32)
            }
        }
    }

    pub fn static_slot(&self, edge: Edge, cache: &Cache) -> Option<u32> {
        if edge.from.module != edge.to.module {
            return None;
        }
        let module = self.modules.get(edge.from.module.0 as usize)?;
        Some(module.first_slot + module.table(cache)?.slot(edge.from.offset, edge.to.offset)?)
    }

    pub fn edge(&self, slot: u32, cache: &Cache) -> Option<Edge> {
        if let Ok(index) = self.run_time_edges.binary_search_by_key(&slot, |&(slot, _)| slot) {
            return Some(self.run_time_edges[index].1);
        }
        let index = self.modules.partition_point(|module| module.first_slot + module.slots <= slot);
        let module = self.modules.get(index)?;
        let ends = module.table(cache)?.edge(slot.checked_sub(module.first_slot)?)?;
        let [from, to] =
            ends.map(|offset| Location { module: ModuleId(index as u32), offset: offset.into() });
        Some(Edge { from, to })
    }
}
