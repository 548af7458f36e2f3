//! A target that is a function, with a simulated clock, and a bench to fuzz it on.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use forksrv::pt::Flaw;
use forksrv::{FaultPlace, Hit, NativeRun, Outcome, Reset, TraceStats, Tracer};
use tempfile::TempDir;

use super::{Campaign, Settings, Source, TimeLimit};
use crate::mutate::Lengths;
use crate::output::{OutputFolder, Stats};
use crate::runner::{Facts, Runner};

pub const RUN_TIME: Duration = Duration::from_micros(10);
const NATIVE_START: Duration = Duration::from_millis(3);

/// What a fake target can see and do during one run.
#[derive(Default)]
pub struct World {
    pub is_native: bool,
    /// How many runs there have been, for a target that wants to be unstable.
    pub runs: u64,
    pub time: Duration,
    pub signal: Option<i32>,
    pub fault_offset: u64,
    /// Whether the run's trace is not whole, which leaves it without hits.
    pub overflows: bool,
    hits: Vec<Hit>,
}

impl World {
    pub fn hit(&mut self, slot: u32, count: u8) {
        self.hits.push(Hit { slot, count });
    }

    /// A conditional branch, with a slot for each direction far beyond the first 64 Ki.
    pub fn branch(&mut self, id: u32, taken: bool) -> bool {
        self.hit(70_000 + 2 * id + u32::from(taken), 1);
        taken
    }

    /// Compares byte by byte.
    pub fn prefix(&mut self, input: &[u8], wanted: &[u8]) -> bool {
        (0..wanted.len()).all(|at| self.branch(100 + at as u32, input.get(at) == Some(&wanted[at])))
    }
}

pub struct Fake {
    target: fn(&[u8], &mut World),
    world: World,
    pub is_blind: bool,
    /// Makes the clock erratic and the hits come in another order.
    pub is_noisy: bool,
    pub clock: Duration,
    pub native_time: Duration,
}

impl Fake {
    fn call(&mut self, input: &[u8], limit: Duration, world: &mut World) -> Outcome {
        world.time = RUN_TIME;
        (self.target)(input, world);
        self.clock += world.time.min(limit);
        match world.signal {
            _ if world.time > limit => Outcome::TimedOut,
            Some(signal) => Outcome::from_signal(signal),
            None => Outcome::Exited(0),
        }
    }
}

impl Runner for Fake {
    fn run(&mut self, input: &[u8], limit: Duration) -> Result<Outcome> {
        let mut world = std::mem::take(&mut self.world);
        world.hits.clear();
        (world.runs, world.signal) = (world.runs + 1, None);
        let outcome = self.call(input, limit, &mut world);
        if self.is_blind || world.overflows {
            world.hits.clear();
        }
        if self.is_noisy {
            self.clock += RUN_TIME * (world.runs % 7) as u32;
            world.hits.reverse();
        }
        self.world = world;
        Ok(outcome)
    }

    fn hits(&self) -> &[Hit] {
        &self.world.hits
    }

    fn branches(&self) -> u64 {
        self.hits().iter().map(|hit| u64::from(hit.count)).sum()
    }

    fn trace_stats(&self) -> TraceStats {
        TraceStats { flaw: self.world.overflows.then_some(Flaw::Overflow), ..TraceStats::default() }
    }

    fn run_natively(&mut self, input: &[u8], limit: Duration) -> Result<NativeRun> {
        let (started, mut world) = (self.clock, World { is_native: true, ..World::default() });
        let outcome = self.call(input, limit, &mut world);
        self.clock += NATIVE_START;
        self.native_time += self.clock - started;
        let fault = Some(FaultPlace(format!("fake+{:#x}", world.fault_offset)));
        Ok(NativeRun {
            outcome,
            stdout: Vec::new(),
            stderr: b"last words\x1b[2J\n".to_vec(),
            replies: Vec::new(),
            fault,
            crash: Default::default(),
            needs_guard: None,
        })
    }

    fn confirm(&mut self, input: &[u8], limit: Duration) -> Result<NativeRun> {
        self.run_natively(input, limit)
    }

    fn clock(&self) -> u64 {
        self.clock.as_nanos() as u64
    }

    fn facts(&self) -> Facts {
        let tracer = if self.is_blind { Tracer::None } else { Tracer::Soft };
        Facts {
            tracer,
            reset: Reset::Snapshot,
            observer_dropped: None,
            known_edges: 1000,
            peak_memory: 0,
            restored: 100.0,
            obstacle: None,
        }
    }
}

/// A fake target, its seeds and its output folder.
pub struct Bench {
    pub fake: Fake,
    /// For the next session.
    pub sources: Vec<Box<dyn Source>>,
    root: TempDir,
    seeds: Vec<PathBuf>,
}

impl Bench {
    pub fn new(seeds: &[&[u8]], target: fn(&[u8], &mut World)) -> Self {
        let (clock, native_time) = Default::default();
        let fake =
            Fake { target, world: World::default(), is_blind: false, is_noisy: false, clock, native_time };
        let mut bench =
            Self { fake, sources: Vec::new(), root: tempfile::tempdir().unwrap(), seeds: Vec::new() };
        seeds.iter().for_each(|seed| bench.add_seed(seed));
        bench
    }

    pub fn add_seed(&mut self, seed: &[u8]) {
        let path = self.root.path().join(format!("seed{}", self.seeds.len()));
        fs::write(&path, seed).unwrap();
        self.seeds.push(path);
    }

    /// One session of at most `runs` runs.
    pub fn fuzz(&mut self, runs: u64, adjust: impl FnOnce(&mut Settings)) -> Result<Stats> {
        let mut settings = Settings {
            seeds: self.seeds.clone(),
            time_limit: TimeLimit::Auto,
            lengths: Lengths { min: 1, max: 1 << 20 },
            form: Default::default(),
            random_seed: 1,
            repeatable: false,
            max_time: None,
            max_runs: Some(runs),
            until_crash: false,
            max_dry_spell: None,
            hang_limit: None,
            explore_crashes: false,
            cpu: None,
            search: Default::default(),
            interrupted: Default::default(),
        };
        adjust(&mut settings);
        let mut folder = OutputFolder::open(&self.root.path().join("out"), "default", vec!["fake".into()])?;
        folder.begin(Default::default())?;
        let legacy = folder.legacy()?;
        Campaign::new(settings, &mut self.fake, &mut folder, legacy, Default::default())
            .with_sources(std::mem::take(&mut self.sources))
            .run()
    }

    /// The numbered files in one of the output's folders, by id.
    pub fn files(&self, shelf: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.root.path().join("out/default").join(shelf)).unwrap();
        let mut files: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
        files.retain(|file| !file.ends_with("README.txt"));
        files.sort();
        files
    }

    pub fn inputs(&self, shelf: &str) -> Vec<Vec<u8>> {
        self.files(shelf).iter().map(|file| fs::read(file).unwrap()).collect()
    }
}
