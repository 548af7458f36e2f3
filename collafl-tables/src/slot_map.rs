//! The slots of one program, kept in step with other processes through the cache.

use std::io;
use std::path::Path;

use crate::cache::{Log, Record};
use crate::layout::{Layout, map_size};
use crate::load::{Loaded, load, load_all};
use crate::table::ContentHash;
use crate::{Cache, Edge, Error, ModuleId, Summary, Survey};

/// The slots of one program: its modules' tables and the edges first seen at run time.
///
/// All maps opened on the same modules and cache agree, in any process and at any time. A forked child must open its
/// own, because it would share its parent's file lock.
pub struct SlotMap {
    cache: Cache,
    layout: Layout,
    start_modules: usize,
    /// `None` once the cache has failed.
    log: Option<Log>,
}

impl SlotMap {
    /// Opens the map of the program whose covered modules at start are `modules`, the executable first.
    /// `modules[i]` gets `ModuleId(i)`.
    pub fn open(modules: &[&Path]) -> Result<Self, Error> {
        Self::open_in(Cache::of_user(), modules)
    }

    /// Like [`Self::open`], with another cache than the user's.
    pub fn open_in(cache: Cache, modules: &[&Path]) -> Result<Self, Error> {
        let mut layout = Layout::default();
        let mut program = Vec::new();
        for module in load_all(modules, &cache)? {
            program.extend(module.content.0.to_le_bytes());
            program.extend(module.table.fingerprint().to_le_bytes());
            let index = layout.apply(record_of(&module));
            layout.modules[index as usize].set_loaded(module);
        }
        let log = cache.log(ContentHash::of(&program));
        let mut map = Self { cache, layout, start_modules: modules.len(), log };
        map.catch_up();
        Ok(map)
    }

    /// Adds a module that was loaded later. The same content gives the same id.
    pub fn add_module(&mut self, path: &Path) -> Result<ModuleId, Error> {
        let loaded = load(path, &self.cache)?;
        let index = self.find_or_add(record_of(&loaded));
        self.layout.modules[index as usize].set_loaded(loaded);
        Ok(ModuleId(index))
    }

    /// The edge's slot; an unknown edge takes a free one.
    pub fn slot(&mut self, edge: Edge) -> u32 {
        self.layout.static_slot(edge, &self.cache).unwrap_or_else(|| self.find_or_add(Record::Edge(edge)))
    }

    /// The edge behind a slot that [`Self::slot`] has returned.
    pub fn edge(&self, slot: u32) -> Option<Edge> {
        self.layout.edge(slot, &self.cache)
    }

    /// The static facts around the edge behind a slot.
    pub fn survey(&self, slot: u32) -> Option<Survey<'_>> {
        let edge = self.edge(slot)?;
        let [source, destination] =
            [edge.from, edge.to].map(|end| self.layout.modules.get(end.module.0 as usize));
        Survey::of(edge, source?.table(&self.cache)?, source?.first_slot, destination?.table(&self.cache)?)
    }

    /// Learns the slots that other processes have given out. [`Self::slot`] does so by itself when it has to.
    pub fn catch_up(&mut self) {
        self.with_current_log(|_, _| Ok(()));
    }

    /// The module's file name, which is hostile text. Empty for an id that this map has not given out.
    pub fn module_name(&self, module: ModuleId) -> &str {
        self.layout.modules.get(module.0 as usize).map_or("", |module| &module.name)
    }

    /// The modules that this process has loaded, by rising id.
    pub fn loaded_modules(&self) -> impl Iterator<Item = (ModuleId, &Path)> {
        let modules = self.layout.modules.iter().zip(0..);
        modules.filter_map(|(module, id)| Some((ModuleId(id), module.path.as_deref()?)))
    }

    /// The bitmap's size in slots: 64 Ki, doubled until the edges fit. It can grow with any new edge or module.
    pub fn size(&self) -> usize {
        map_size(self.edge_count())
    }

    /// How many slots belong to an edge. They are the slots below this number.
    pub fn edge_count(&self) -> usize {
        self.layout.used_slots()
    }

    /// Figures about the tables of the modules that the map was opened with.
    pub fn summary(&self) -> Summary {
        let modules = self.layout.modules[..self.start_modules].iter();
        let tables: Vec<_> = modules.filter_map(|module| module.table(&self.cache)).collect();
        Summary::of(&tables)
    }

    fn find_or_add(&mut self, record: Record) -> u32 {
        if let Some(known) = self.layout.find(&record) {
            return known;
        }
        self.with_current_log(|log, layout| match layout.find(&record) {
            Some(_) => Ok(()),
            None => log.append(&record),
        });
        self.layout.find(&record).unwrap_or_else(|| self.layout.apply(record))
    }

    /// Runs `update` under the log's lock, with every record applied. After a failure the map goes its own way.
    fn with_current_log(&mut self, update: impl FnOnce(&mut Log, &Layout) -> io::Result<()>) {
        let Some(log) = &mut self.log else { return };
        let layout = &mut self.layout;
        let result = log.locked(|log| {
            log.catch_up(|record| _ = layout.apply(record))?;
            update(log, layout)
        });
        if let Err(error) = result {
            self.cache.warn_unshared(&error);
            self.log = None;
        }
    }
}

fn record_of(module: &Loaded) -> Record {
    Record::Module { content: module.content, slots: module.table.edge_count(), name: module.name.clone() }
}
