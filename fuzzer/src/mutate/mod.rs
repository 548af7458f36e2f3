//! Makes new inputs from old ones. Nothing here runs the target.

mod bandit;
mod custom;
mod dictionary;
mod field;
mod havoc;
mod length;
mod script;
mod splice;
mod sweep;
mod tactics;
mod text;
mod tokens;

pub use custom::CustomMutators;
pub use dictionary::read_dictionary;
pub use havoc::Havoc;
pub use length::{LengthLimit, Lengths};
pub use script::Script;
pub use splice::splice;
pub use sweep::Sweep;
pub use tactics::{Playbook, Recipe};
pub use tokens::{TokenSource, Tokens};
