//! One file for each command, with its clap `Args` and its `run`.

pub mod decode;
pub mod fuzz;
pub mod showmap;
pub mod tables;
