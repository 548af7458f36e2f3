//! Runs the saved inputs again, to learn their edges and who found each.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use collafl_tables::{Edge, ModuleId};
use forksrv::{Config, Executor, MAX_INPUT_LEN, Outcome};
use tracing::warn;

use crate::inputs::{self, Form};
use crate::output::{SavedCampaign, Shelf, millis_of};
use crate::progress::Progress;

/// Inputs are read ahead until there are so many, or so many bytes.
const READ_AHEAD: (usize, usize) = (1024, 1 << 20);
/// A slow run under this limit would pass for a short one, and the machine may be busy with the campaign.
const LEAST_TIME_LIMIT: Duration = Duration::from_secs(2);
/// A hang soon only repeats itself.
const TIME_FOR_A_HANG: Duration = Duration::from_millis(100);

/// A saved input.
pub struct Input {
    pub path: PathBuf,
    pub form: Form,
    pub shelf: Shelf,
    /// The campaign's age when it was found.
    pub millis: u64,
    pub time_limit: Duration,
}

/// The first input with an edge, and the earliest time at which any had it.
#[derive(Clone, Copy)]
pub struct Discovery {
    pub input: usize,
    pub millis: u64,
}

pub struct Replay {
    /// The queues first, each shelf by time.
    pub inputs: Vec<Input>,
    pub edges: Vec<(Edge, Discovery)>,
    /// The covered modules with their paths on the host, the executable first.
    pub modules: Vec<(ModuleId, PathBuf)>,
    /// Queue entries that could not be read, or did not exit.
    pub incomplete: usize,
}

impl Input {
    pub fn read(&self) -> Option<Vec<u8>> {
        inputs::read(&self.path, MAX_INPUT_LEN, self.form).inspect_err(|error| warn!("{error:#}")).ok()
    }
}

/// What the campaigns have saved. Crashes and hangs count, or the way to a known bug would look untaken.
pub fn list(campaigns: &[SavedCampaign], form: Form) -> Result<Vec<Input>> {
    let mut inputs = Vec::new();
    for shelf in Shelf::ALL.into_iter().filter(|&shelf| shelf != Shelf::Killed) {
        let first = inputs.len();
        for campaign in campaigns {
            let usual = (2 * campaign.time_limit()).max(LEAST_TIME_LIMIT);
            let (mut millis, time_limit) = (0, if shelf == Shelf::Hangs { TIME_FOR_A_HANG } else { usual });
            inputs.extend(campaign.files(shelf)?.into_iter().map(|path| {
                // An import has no time of its own, and a seed added later claims to be from the start.
                millis = millis.max(millis_of(&path).unwrap_or(0));
                Input { path, form, shelf, millis, time_limit }
            }));
        }
        inputs[first..].sort_by_key(|input| input.millis);
    }
    Ok(inputs)
}

pub fn run(config: &Config, inputs: Vec<Input>) -> Result<Replay> {
    let mut executor = Executor::start(config)?;
    let progress = Progress::new("replaying", inputs.len());
    let (mut found, mut incomplete) = (HashMap::<u32, Discovery>::new(), 0);
    let mut waiting = inputs.iter().enumerate().peekable();
    while let Some(&(_, &Input { time_limit, .. })) = waiting.peek() {
        let (mut indices, mut contents, mut bytes) = (Vec::new(), Vec::new(), 0);
        while indices.len() < READ_AHEAD.0
            && bytes < READ_AHEAD.1
            && let Some((index, input)) = waiting.next_if(|(_, input)| input.time_limit == time_limit)
        {
            progress.advance(1);
            let Some(content) = input.read() else {
                incomplete += usize::from(input.shelf == Shelf::Queue);
                continue;
            };
            bytes += content.len();
            indices.push(index);
            contents.push(content);
        }
        let mut done = 0;
        while done < contents.len() {
            let (count, outcome) = executor.run_batch(&contents[done..], time_limit)?;
            done += count;
            let input = indices[done - 1];
            let Input { shelf, millis, .. } = inputs[input];
            let is_whole = matches!(outcome, Outcome::Exited(_)) && executor.trace_is_whole();
            incomplete += usize::from(shelf == Shelf::Queue && !is_whole);
            for hit in executor.hits() {
                let known = found.entry(hit.slot).or_insert(Discovery { input, millis });
                known.millis = known.millis.min(millis);
            }
        }
    }
    let slots = executor.slots();
    let mut edges = Vec::from_iter(found.into_iter().filter_map(|(slot, by)| Some((slots.edge(slot)?, by))));
    edges.sort_unstable_by_key(|&(edge, _)| edge);
    let modules = slots.loaded_modules().map(|(id, path)| (id, path.to_owned())).collect();
    Ok(Replay { inputs, edges, modules, incomplete })
}
