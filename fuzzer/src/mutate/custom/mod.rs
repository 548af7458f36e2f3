//! The libraries of `AFL_CUSTOM_MUTATOR_LIBRARY`.

mod library;

use std::borrow::Cow;
use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};
pub use library::Library;

use super::Lengths;
use crate::dice::Dice;

/// The user's mutators, in the order given. There are usually none.
#[derive(Default)]
pub struct CustomMutators {
    pub libraries: Vec<Library>,
    /// `AFL_CUSTOM_MUTATOR_ONLY`: no stage of our own may change an input.
    pub are_alone: bool,
    /// What the last input was turned into.
    processed: Vec<u8>,
}

impl CustomMutators {
    pub fn from_environment(seed: u32) -> Result<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let list = variable("AFL_CUSTOM_MUTATOR_LIBRARY").unwrap_or_default();
        let paths = list
            .as_bytes()
            .split(|&byte| byte == b';')
            .map(<[u8]>::trim_ascii)
            .filter(|path| !path.is_empty());
        let libraries: Vec<_> =
            paths.map(|path| Library::load(OsStr::from_bytes(path), seed)).collect::<Result<_>>()?;
        let are_alone = variable("AFL_CUSTOM_MUTATOR_ONLY").is_some_and(|value| value != "0");
        ensure!(
            !are_alone || libraries.iter().any(Library::fuzzes),
            "AFL_CUSTOM_MUTATOR_ONLY is set, but no library in AFL_CUSTOM_MUTATOR_LIBRARY exports afl_custom_fuzz; \
             name one that does, or unset it"
        );
        Ok(Self { libraries, are_alone, processed: Vec::new() })
    }

    pub fn post_process(&self) -> bool {
        self.libraries.iter().any(Library::post_processes)
    }

    /// What the target gets for `input`, if anything.
    pub fn prepare<'a>(&'a mut self, input: &'a [u8]) -> Option<&'a [u8]> {
        if !self.post_process() {
            return Some(input);
        }
        input.clone_into(&mut self.processed);
        let is_wanted = self.libraries.iter_mut().all(|library| library.post_process(&mut self.processed));
        is_wanted.then_some(&self.processed)
    }

    /// What the target got for `input`, the last to be prepared. Processing it again might give something else.
    pub fn as_sent<'a>(&self, input: &'a [u8]) -> Cow<'a, [u8]> {
        if self.post_process() { self.processed.clone().into() } else { input.into() }
    }

    /// Gives each library its chance at each of a mutant's `edits`.
    pub fn join_havoc(&mut self, dice: &mut Dice, edits: usize, lengths: Lengths, mutant: &mut Vec<u8>) {
        for library in self.libraries.iter_mut().filter(|library| library.havoc_chance > 0) {
            for _ in 0..edits {
                if dice.below(100) < library.havoc_chance.into() {
                    library.edit(mutant, lengths.max);
                    lengths.enforce(mutant);
                }
            }
        }
    }
}
