//! The `ptfuzz` command.

fn main() {}
