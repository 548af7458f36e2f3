//! The target's code: its bytes, and the module that each address belongs to.

mod copies;

use std::ops::Range;
use std::path::{Path, PathBuf};

use collafl_tables::{Cache, Edge, Location, ModuleId, SlotMap, is_runtime_library};
use hashbrown::HashMap;
use nix::unistd::Pid;
use ptfuzz_abi::layout::{CODE_CACHE, PAGE};
use ptfuzz_abi::memory::Memory;

use super::maps::{Mapping, executable_mappings, is_named};
use crate::printable::printable_path;
use crate::{Error, ProcessMemory, Root};

/// Where a region's bytes come from.
enum Bytes {
    /// From the server, a page at a time as they are needed.
    AtSnapshot(Vec<Option<Box<[u8; PAGE]>>>),
    /// Copied when a run mapped this part of this file, since the next run starts without it.
    Late { file: u64, offset: u64, copy: Vec<u8> },
    /// From the running process, each time.
    Volatile,
}

struct Region {
    range: Range<u64>,
    /// For covered code, its module and that module's load address.
    module: Option<(ModuleId, u64)>,
    bytes: Bytes,
    /// Whether a run has unloaded code from here.
    removable: bool,
}

/// The code of a program other than the one in use.
#[derive(Default)]
pub struct Regions(Vec<Region>);

pub struct TargetCode {
    pub slots: SlotMap,
    /// File names given with `--cover`.
    chosen: Vec<String>,
    /// The ranges that a PT filter lets through; the translator stands in for that filter under emulation.
    pub filter: Option<Vec<Range<u64>>>,
    /// By rising address.
    regions: Vec<Region>,
    /// Code of the snapshot that this run has put a file in the place of.
    displaced: Vec<Range<u64>>,
    server: Pid,
    root: Root,
    code_cache: u64,
    /// The process that is waiting for an answer, and whether its mappings have been read since it asked.
    asking: Option<(Pid, bool)>,
    /// Volatile pages by address, as the last process to end had them.
    kept: HashMap<u64, Box<[u8; PAGE]>>,
}

fn is_covered(path: &Path, chosen: &[String]) -> bool {
    let wanted = if chosen.is_empty() {
        !is_runtime_library(path)
    } else {
        chosen.iter().any(|name| is_named(path, name))
    };
    // A file that the target has made itself exists only in the sandbox.
    wanted && path.is_file()
}

impl TargetCode {
    /// Opens the tables of the modules that `server` has loaded. [`Self::attach`] comes next.
    pub fn new(server: Pid, root: &Root, chosen: &[String], cache: &Cache) -> Result<Self, Error> {
        let mut loaded: Vec<PathBuf> = executable_mappings(server)
            .into_iter()
            .filter_map(|mapping| Some(root.on_host(&mapping.file?.0)))
            .collect();
        // The order decides the slots, so it must not depend on addresses.
        let executable =
            std::fs::read_link(format!("/proc/{server}/exe")).ok().map(|path| root.on_host(&path));
        loaded.sort_by_cached_key(|path| (Some(path) != executable.as_ref(), path.clone()));
        loaded.dedup();
        loaded.retain(|path| path.is_file());
        for name in chosen.iter().filter(|name| !loaded.iter().any(|path| is_named(path, name))) {
            let names: Vec<_> =
                loaded.iter().filter_map(|path| Some(printable_path(path.file_name()?))).collect();
            tracing::warn!(
                "--cover {name} counts only if the target loads it later; it starts with {}",
                names.join(", ")
            );
        }
        let covered: Vec<&Path> =
            loaded.iter().map(PathBuf::as_path).filter(|path| is_covered(path, chosen)).collect();
        let slots = SlotMap::open_in(cache.clone(), &covered)?;
        Ok(Self {
            slots,
            chosen: chosen.to_vec(),
            filter: None,
            regions: Vec::new(),
            displaced: Vec::new(),
            server,
            root: root.clone(),
            code_cache: 0,
            asking: None,
            kept: HashMap::new(),
        })
    }

    /// Starts afresh with a target at its snapshot point.
    pub fn attach(&mut self, server: Pid, code_cache: u64) {
        (self.server, self.code_cache, self.asking) = (server, code_cache, None);
        self.regions.clear();
        self.kept.clear();
        self.displaced.clear();
        self.add_snapshot();
    }

    /// Adds the snapshot's code where none is known.
    fn add_snapshot(&mut self) {
        for mapping in executable_mappings(self.server) {
            if self.index_of(mapping.range.start).is_some() {
                continue;
            }
            let pages = (mapping.range.end - mapping.range.start) as usize / PAGE;
            let bytes =
                if mapping.changeable { Bytes::Volatile } else { Bytes::AtSnapshot(vec![None; pages]) };
            self.add(mapping, bytes);
        }
    }

    pub fn exchange_regions(&mut self, other: &mut Regions) {
        std::mem::swap(&mut self.regions, &mut other.0);
    }

    /// Names the process that waits for an answer, or none between runs.
    pub fn set_asking(&mut self, pid: Option<Pid>) {
        self.asking = pid.map(|pid| (pid, false));
    }

    /// Adds as much of `mapping` as lies in the first gap between known regions.
    fn add(&mut self, Mapping { mut range, file, .. }: Mapping, bytes: Bytes) {
        let mut at = self.regions.partition_point(|region| region.range.end <= range.start);
        while let Some(known) = self.regions.get(at).filter(|known| known.range.start <= range.start) {
            range.start = known.range.end;
            at += 1;
        }
        range.end = self.regions.get(at).map_or(range.end, |next| range.end.min(next.range.start));
        if range.is_empty()
            || range.start.wrapping_sub(self.code_cache) < CODE_CACHE.len as u64 && self.code_cache != 0
        {
            return;
        }
        // A file that is no ELF file has no edges.
        let file = file
            .map(|(path, base)| (self.root.on_host(&path), base))
            .filter(|(path, _)| is_covered(path, &self.chosen));
        let module = file.and_then(|(path, base)| Some((self.slots.add_module(&path).ok()?, base)));
        self.regions.insert(at, Region { range, module, bytes, removable: false });
    }

    /// Learns that a run has mapped code, and returns the range of any known code that this replaces.
    pub fn note_mapped(&mut self, range: Range<u64>, file: u64, offset: u64) -> Option<Range<u64>> {
        let first = self.regions.partition_point(|region| region.range.end <= range.start);
        let after = first + self.regions[first..].partition_point(|region| region.range.start < range.end);
        let unchanged = |region: &Region| match region.bytes {
            Bytes::Late { file: known, offset: start, .. } => {
                // A loader may map a whole file and then parts of it again.
                known == file
                    && start.wrapping_sub(region.range.start) == offset.wrapping_sub(range.start)
                    && region.range.start <= range.start
                    && range.end <= region.range.end
            }
            Bytes::Volatile => file == 0,
            Bytes::AtSnapshot(_) => false,
        };
        if first < after && self.regions[first..after].iter().all(unchanged) {
            return None;
        }
        let of_snapshot =
            self.regions[first..after].iter().filter(|region| matches!(region.bytes, Bytes::AtSnapshot(_)));
        self.displaced.extend(of_snapshot.filter(|_| file != 0).map(|region| region.range.clone()));
        let replaced = self
            .regions
            .drain(first..after)
            .map(|region| region.range)
            .reduce(|all, next| all.start..next.end);
        if let Some((pid, _)) = self.asking.filter(|_| file != 0) {
            let mapping =
                executable_mappings(pid).into_iter().find(|mapping| mapping.range.contains(&range.start));
            if let Some(mapping) =
                mapping.filter(|mapping| !mapping.changeable && range.end <= mapping.range.end)
            {
                let mut copy = Vec::new();
                let mut page = [0; PAGE];
                // The mapping may reach past the end of the file.
                for address in range.clone().step_by(PAGE) {
                    let Ok(()) = ProcessMemory(pid).read(address, &mut page) else { break };
                    copy.extend(page);
                }
                self.add(Mapping { range, ..mapping }, Bytes::Late { file, offset, copy });
            }
        }
        replaced
    }

    /// Learns that a run unloads the code in `range`, and tells whether that is news.
    pub fn note_unloading(&mut self, range: Range<u64>) -> bool {
        let mut is_news = false;
        for region in self.regions.iter_mut().filter(|region| range.contains(&region.range.start)) {
            is_news |= !std::mem::replace(&mut region.removable, true);
        }
        is_news
    }

    pub fn has_displaced(&self) -> bool {
        !self.displaced.is_empty()
    }

    /// After a run, takes back the snapshot's code, and returns the range of what stood in its place.
    pub fn undo_displacement(&mut self) -> Option<Range<u64>> {
        let displaced = std::mem::take(&mut self.displaced);
        let mut all = displaced.first()?.clone();
        self.regions.retain(|Region { range, .. }| {
            let overlaps = displaced.iter().any(|old| old.start < range.end && range.start < old.end);
            if overlaps {
                all = all.start.min(range.start)..all.end.max(range.end);
            }
            !overlaps
        });
        self.add_snapshot();
        Some(all)
    }

    fn index_of(&self, address: u64) -> Option<usize> {
        let at = self.regions.partition_point(|region| region.range.end <= address);
        self.regions.get(at).filter(|region| region.range.start <= address).map(|_| at)
    }

    /// As [`Self::index_of`], but looks for code that nothing has announced.
    fn find(&mut self, address: u64) -> Option<usize> {
        self.index_of(address).or_else(|| {
            let (pid, _) = self.asking.filter(|&(_, looked)| !looked)?;
            let mapping =
                executable_mappings(pid).into_iter().find(|mapping| mapping.range.contains(&address));
            self.asking = Some((pid, mapping.is_none()));
            let mut mapping = mapping?;
            let below =
                self.regions.iter().map(|region| region.range.end).filter(|&end| end <= address).max();
            mapping.range.start = mapping.range.start.max(below.unwrap_or(0));
            self.add(mapping, Bytes::Volatile);
            self.index_of(address)
        })
    }

    /// The edge's identity, if both its ends are covered.
    pub fn identify(&self, from: u64, to: u64) -> Option<Edge> {
        Some(Edge { from: self.locate(from)?, to: self.locate(to)? })
    }

    /// The module and offset of an address in covered code.
    pub fn locate(&self, address: u64) -> Option<Location> {
        let (module, base) = self.regions[self.index_of(address)?].module?;
        Some(Location { module, offset: address - base })
    }

    pub fn covered_ranges(&self) -> Vec<Range<u64>> {
        self.regions
            .iter()
            .filter(|region| region.module.is_some())
            .map(|region| region.range.clone())
            .collect()
    }

    pub fn uncovered_ranges(&self) -> Vec<Range<u64>> {
        self.regions
            .iter()
            .filter(|region| region.module.is_none())
            .map(|region| region.range.clone())
            .collect()
    }

    /// Copies code from `address` up to the end of its page at most.
    fn read_in_page(&mut self, address: u64, into: &mut [u8]) -> Option<usize> {
        let index = self.find(address)?;
        let region = &mut self.regions[index];
        let (offset, in_page) = ((address - region.range.start) as usize, address as usize % PAGE);
        let len = into.len().min(PAGE - in_page);
        let into = &mut into[..len];
        match &mut region.bytes {
            Bytes::AtSnapshot(pages) => {
                let page = &mut pages[offset / PAGE];
                if page.is_none() {
                    let mut bytes = Box::new([0; PAGE]);
                    ProcessMemory(self.server).read(address - in_page as u64, &mut *bytes).ok()?;
                    *page = Some(bytes);
                }
                into.copy_from_slice(&page.as_ref()?[in_page..][..len]);
            }
            Bytes::Late { copy, .. } => into.copy_from_slice(copy.get(offset..offset + len)?),
            Bytes::Volatile => match self.asking {
                Some((pid, _)) => ProcessMemory(pid).read(address, into).ok()?,
                None => into.copy_from_slice(&self.kept.get(&(address - in_page as u64))?[in_page..][..len]),
            },
        }
        Some(len)
    }
}

impl pt_decoder::Code for TargetCode {
    fn read(&mut self, address: u64, into: &mut [u8]) -> usize {
        let mut done = 0;
        while done < into.len()
            && let Some(len) = self.read_in_page(address.wrapping_add(done as u64), &mut into[done..])
        {
            done += len;
        }
        done
    }
}

impl soft_tracer::Code for TargetCode {
    fn region(&mut self, address: u64) -> Option<soft_tracer::Region> {
        let index = self.find(address)?;
        let region = &self.regions[index];
        let covered = match &self.filter {
            Some(filter) => filter.is_empty() || filter.iter().any(|range| range.contains(&address)),
            None => region.module.is_some(),
        };
        let volatile = matches!(region.bytes, Bytes::Volatile);
        Some(soft_tracer::Region {
            start: region.range.start,
            covered,
            volatile,
            removable: region.removable,
        })
    }

    fn read(&mut self, address: u64, into: &mut [u8]) -> usize {
        pt_decoder::Code::read(self, address, into)
    }
}
