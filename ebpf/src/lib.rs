//! Watches process trees from inside the kernel: their forks, execs, faults and exits, and when they are idle.
//!
//! Nothing is pinned, so the kernel unloads the observer when its process ends, however that happens.
//! No hook is on the path of system calls. See `docs/observer.md`.

mod event;
mod idleness;
mod unavailable;

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use aya::maps::{HashMap, Map, MapData, RingBuf};
use aya::programs::BtfTracePoint;
use aya::{Btf, Ebpf, EbpfLoader};
use memmap2::{MmapOptions, MmapRaw};

pub use self::event::{Event, Kind};
pub use self::idleness::Idleness;
pub use self::unavailable::Unavailable;

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/observer.o"));

const FAULT_HOOK: &str = "signal_deliver";

/// Whether the observer can run here. It really loads it, and unloads it again.
pub fn probe() -> Result<(), Unavailable> {
    Observer::load(&Faults::default()).map(drop)
}

/// Each program, with the name of its tracepoint.
fn hooks(ebpf: &mut Ebpf) -> impl Iterator<Item = (&str, &mut BtfTracePoint)> {
    ebpf.programs_mut().map(|(name, program)| (name, program.try_into().expect("all are of this type")))
}

fn load_hooks(ebpf: &mut Ebpf) -> Result<(), Unavailable> {
    let kernel_types = Btf::from_sys_fs().map_err(Unavailable::from_error)?;
    hooks(ebpf).try_for_each(|(name, hook)| hook.load(name, &kernel_types)).map_err(Unavailable::from_error)
}

/// Which deliveries of a signal are reported.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// The signals, with signal 1 as bit 0.
    pub signals: u64,
    /// A signal whose handler lies at one of these addresses is left out.
    pub ignored_handlers: Range<u64>,
}

/// The loaded observer. It reports nothing until it is told whom to [`follow`](Self::follow).
pub struct Observer {
    programs: Ebpf,
    reports_faults: bool,
    trees: HashMap<MapData, i32, u32>,
    events: RingBuf<MapData>,
    dropped: MmapRaw,
}

impl Observer {
    /// Loads the kernel side, and attaches all of it but what [`Self::report_faults`] does.
    pub fn load(faults: &Faults) -> Result<Self, Unavailable> {
        Unavailable::check()?;
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_err(Unavailable::from_error)?.ino();
        let Range { start, end } = faults.ignored_handlers;
        let mut ebpf = EbpfLoader::new()
            // aya can create task storage, but has no type for it.
            .allow_unsupported_maps()
            .override_global("fault_signals", &faults.signals, true)
            .override_global("ignored_handlers_start", &start, true)
            .override_global("ignored_handlers_len", &end.saturating_sub(start), true)
            .override_global("pid_namespace", &namespace, true)
            .load(OBJECT)
            .map_err(Unavailable::from_error)?;

        load_hooks(&mut ebpf)?;
        for (_, hook) in hooks(&mut ebpf).filter(|(name, _)| *name != FAULT_HOOK) {
            hook.attach().map_err(Unavailable::from_error)?;
        }

        let maps = ["trees", "events", "dropped"].map(|name| ebpf.take_map(name));
        let [Some(Map::Unsupported(trees)), Some(events), Some(Map::Array(dropped))] = maps else {
            unreachable!("the kernel side defines these maps")
        };
        Ok(Self {
            // From user space, task storage is written like a hash map whose keys are pidfds.
            trees: Map::HashMap(trees).try_into().map_err(Unavailable::from_error)?,
            events: events.try_into().map_err(Unavailable::from_error)?,
            dropped: MmapOptions::new()
                .len(size_of::<u64>())
                .map_raw_read_only(&dropped.fd().as_fd())
                .map_err(Unavailable::from_error)?,
            programs: ebpf,
            reports_faults: false,
        })
    }

    /// Reports faults from now on. That costs each signal on the host about 0.15 µs, so it waits until needed.
    pub fn report_faults(&mut self) -> std::io::Result<()> {
        if !std::mem::replace(&mut self.reports_faults, true) {
            let program = self.programs.program_mut(FAULT_HOOK).expect("the kernel side defines it");
            <&mut BtfTracePoint>::try_from(program)
                .and_then(BtfTracePoint::attach)
                .map_err(std::io::Error::other)?;
        }
        Ok(())
    }

    /// Follows the process behind `pidfd`, which has one thread, and all that it starts from now on.
    pub fn follow(&mut self, pidfd: BorrowedFd, tree: u32) -> std::io::Result<()> {
        self.trees.insert(&pidfd.as_raw_fd(), &tree, 0).map_err(std::io::Error::other)
    }

    /// The oldest event that has not been taken. It makes no system call.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.next().map(|record| Event::decode(&record))
    }

    /// How many events have been lost so far, to a full ring or a lack of memory. It makes no system call.
    pub fn dropped(&self) -> u64 {
        // SAFETY: the mapping is aligned and holds one counter, which the kernel changes atomically. A relaxed
        // load of this size works on read-only memory.
        unsafe { &*self.dropped.as_ptr().cast::<AtomicU64>() }.load(Relaxed)
    }
}
