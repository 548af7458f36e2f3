//! The decoder against recorded traces, random programs, written-out packets and damage.

mod case;
mod emulated;
mod program;
mod recorded;
