//! The jobs that a campaign's runs are booked to.

use std::ops::{Add, Index, IndexMut};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// One way to make inputs, or to spend runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Runs seeds, repeats each find, and opens each turn.
    Calibrate,
    /// Runs what other fuzzers have found.
    Import,
    Trim,
    /// Solves comparisons.
    Compare,
    Flip,
    Arith,
    Interest,
    Tokens,
    Custom,
    Havoc,
    Splice,
    /// Inserts, drops and moves the messages of a conversation.
    Messages,
}

impl Stage {
    /// In the order of their declaration.
    pub const ALL: &[Self] = &[
        Self::Calibrate,
        Self::Import,
        Self::Trim,
        Self::Compare,
        Self::Flip,
        Self::Arith,
        Self::Interest,
        Self::Tokens,
        Self::Custom,
        Self::Havoc,
        Self::Splice,
        Self::Messages,
    ];

    /// As in file names and `fuzzer_stats`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Calibrate => "calibrate",
            Self::Import => "import",
            Self::Trim => "trim",
            Self::Compare => "compare",
            Self::Flip => "flip",
            Self::Arith => "arith",
            Self::Interest => "interest",
            Self::Tokens => "tokens",
            Self::Custom => "custom",
            Self::Havoc => "havoc",
            Self::Splice => "splice",
            Self::Messages => "messages",
        }
    }
}

/// What a stage has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub runs: u64,
    /// Inputs that joined the queue.
    pub finds: u64,
    pub time: Duration,
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { runs: self.runs + other.runs, finds: self.finds + other.finds, time: self.time + other.time }
    }
}

/// One `T` for each stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ByStage<T>([T; Stage::ALL.len()]);

impl<T> ByStage<T> {
    pub fn from_fn(value: impl Fn(Stage) -> T) -> Self {
        Self(std::array::from_fn(|index| value(Stage::ALL[index])))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Stage, &T)> {
        Stage::ALL.iter().copied().zip(&self.0)
    }
}

impl<T> Index<Stage> for ByStage<T> {
    type Output = T;

    fn index(&self, stage: Stage) -> &T {
        &self.0[stage as usize]
    }
}

impl<T> IndexMut<Stage> for ByStage<T> {
    fn index_mut(&mut self, stage: Stage) -> &mut T {
        &mut self.0[stage as usize]
    }
}
