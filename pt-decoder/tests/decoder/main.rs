//! The decoder against recorded traces, random programs, written-out packets and damage.

mod case;
mod damage;
mod emulated;
mod program;
mod recorded;
mod written;
