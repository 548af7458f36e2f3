//! One file for each command, with its clap `Args` and its `run`.

pub mod cmin;
pub mod cov;
pub mod decode;
pub mod doctor;
pub mod fuzz;
pub mod import;
pub mod manual;
pub mod replay;
mod reporting;
pub mod showmap;
pub mod status;
pub mod tables;
pub mod tmin;
mod tool;
pub mod triage;
mod worker;
