//! Runs one input in a sandboxed target and returns its outcome and coverage.

mod config;
mod error;
mod executor;
mod outcome;
pub mod pt;

pub use config::{Config, MAX_INPUT_LEN, Output, Reset, Target, Tracer};
pub use error::Error;
pub use executor::Executor;
pub use outcome::{Hit, Outcome};
