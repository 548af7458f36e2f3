//! Makes new inputs from old ones. Nothing here knows the target.

mod havoc;
mod length;
mod splice;
mod tokens;

pub use havoc::Havoc;
pub use length::{LengthLimit, Lengths};
pub use splice::splice;
pub use tokens::{TokenSource, Tokens};
