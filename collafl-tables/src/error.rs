//! Why a module has no tables. Trouble with the cache is never an error.

use std::io;
use std::path::PathBuf;

/// Why a module has no tables. Paths are printed escaped, since a target's name is hostile text.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file could not be read.
    #[error("cannot read {path:?}: {cause}; check the path and its permissions")]
    Unreadable {
        /// The module.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The file is no x86-64 program or library.
    #[error("{path:?} {flaw}")]
    Unusable {
        /// The module.
        path: PathBuf,
        /// What is wrong with it.
        flaw: Flaw,
    },
    /// A library that a module needs is in none of the places where the loader looks.
    #[error(
        "{needed_by:?} needs {name:?}, which was not found; install it, or add its folder to LD_LIBRARY_PATH"
    )]
    MissingLibrary {
        /// The library.
        name: PathBuf,
        /// The module that names it.
        needed_by: PathBuf,
    },
}

/// What makes a file's contents unusable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    /// It starts with `#!` and this line, escaped.
    #[error(
        "is a script for {0}; pass the binary that it starts, or to fuzz the interpreter, put that before the script"
    )]
    Script(String),
    /// It lacks the ELF magic.
    #[error("is not an ELF file; pass an x86-64 Linux program")]
    NotElf,
    /// Its class is ELFCLASS32.
    #[error("is a 32-bit program; ptfuzz traces x86-64 only, so pass a 64-bit build")]
    Not64Bit,
    /// It is for another processor.
    #[error("is built for another processor ({0}); ptfuzz traces x86-64 only, so pass an x86-64 build")]
    Foreign(&'static str),
    /// It has not been linked.
    #[error("is an object file; link it into a program and pass that")]
    Object,
    /// Its type is `ET_CORE`.
    #[error("is a core dump; pass the program that it came from")]
    CoreDump,
    /// A part that the loader needs is missing or cut off.
    #[error("is a damaged ELF file ({0}); copy or build it again")]
    Damaged(&'static str),
}
