//! Tells when every thread of a process tree waits.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use aya::maps::{Array, HashMap, Map, MapData, RingBuf};
use aya::programs::tp_btf::BtfTracePointLink;
use aya::{Ebpf, EbpfLoader};

use crate::{Unavailable, hooks, load_hooks};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/idleness.o"));

/// The observer's hooks on the scheduler. Its descriptor becomes readable when the last busy thread blocks.
///
/// Every context switch on the host passes them, so they are attached only while a tree is followed.
pub struct Idleness {
    programs: Ebpf,
    links: Vec<BtfTracePointLink>,
    tree: u32,
    threads: HashMap<MapData, i32, [u32; 2]>,
    tally: Array<MapData, [u32; 2]>,
    bell: RingBuf<MapData>,
}

impl Idleness {
    /// Loads the kernel side, and attaches nothing.
    pub fn load() -> Result<Self, Unavailable> {
        Unavailable::check()?;
        let loaded = EbpfLoader::new().allow_unsupported_maps().load(OBJECT);
        let mut programs = loaded.map_err(Unavailable::from_error)?;
        load_hooks(&mut programs)?;
        let maps = ["threads", "current", "bell"].map(|name| programs.take_map(name));
        let [Some(Map::Unsupported(threads)), Some(tally), Some(bell)] = maps else {
            unreachable!("the kernel side defines these maps")
        };
        Ok(Self {
            programs,
            links: Vec::new(),
            tree: 0,
            threads: Map::HashMap(threads).try_into().map_err(Unavailable::from_error)?,
            tally: tally.try_into().map_err(Unavailable::from_error)?,
            bell: bell.try_into().map_err(Unavailable::from_error)?,
        })
    }

    /// Turns to the process behind `pidfd`, which is stopped and has one thread, and all that it starts.
    pub fn follow(&mut self, pidfd: BorrowedFd) -> io::Result<()> {
        self.let_go();
        self.tree = self.tree.wrapping_add(1);
        self.tally.set(0, &[self.tree, 1], 0).map_err(io::Error::other)?;
        self.threads.insert(&pidfd.as_raw_fd(), &[self.tree, 0], 0).map_err(io::Error::other)?;
        let links =
            hooks(&mut self.programs).map(|(_, hook)| hook.attach().and_then(|id| hook.take_link(id)));
        self.links = links.collect::<Result<_, _>>().map_err(io::Error::other)?;
        Ok(())
    }

    /// Takes the hooks off the scheduler.
    pub fn let_go(&mut self) {
        self.links.clear();
    }

    /// Whether a thread is sure to be busy. One that another core is just waking may not count yet.
    pub fn is_busy(&mut self) -> bool {
        while self.bell.next().is_some() {}
        self.tally.get(&0, 0).is_ok_and(|[_, busy]| busy != 0)
    }
}

impl AsFd for Idleness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
