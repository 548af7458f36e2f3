//! The stage of the user's mutators, and what they are told about the queue.
//!
//! Their mutants run one at a time, since a library may expect every question to be about its latest.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use forksrv::Outcome;

use super::breed::Stock;
use super::{Campaign, Run, ledger};
use crate::corpus::Turn;
use crate::output::Origin;
use crate::runner::Runner;

impl<R: Runner> Campaign<'_, R> {
    /// Gives each library as many mutants as it asks for, or else as the turn has time for.
    pub(super) fn fuzz_with_libraries(&mut self, turn: &Turn, stock: &mut Stock) -> Result<()> {
        let entry = &self.corpus.entries()[turn.index];
        let (parent, depth, lengths, mut mutant) =
            (entry.id, entry.depth + 1, self.settings.lengths, Vec::new());
        for number in 0..self.search.mutators.libraries.len() {
            let library = &mut self.search.mutators.libraries[number];
            if !library.fuzzes() {
                continue;
            }
            let (count, wants_partner) = (library.fuzz_count(&stock.parent), library.wants_partner);
            let (mut made, mut spent) = (0, 0);
            while count.map_or(spent < turn.budget, |count| made < count) && !self.should_stop() {
                made += 1;
                let partner =
                    wants_partner.then(|| self.draw_partner(turn.index, stock)).map(|_| &stock.partner[..]);
                if !self.search.mutators.libraries[number].fuzz(
                    &stock.parent,
                    partner,
                    lengths.max,
                    &mut mutant,
                ) {
                    spent += self.forgo_run()?.cost;
                    continue;
                }
                lengths.enforce(&mut mutant);
                let run = self.execute(&mutant, self.time_limit)?;
                spent += run.cost;
                if !matches!(run.outcome, Outcome::Exited(_)) || self.virgin.is_new(self.runner.hits()) {
                    let description = self.search.mutators.libraries[number].describe();
                    let description = description.as_deref().map(OsStr::from_bytes);
                    self.judge(&mutant, run, Origin::Custom { parent, description }, depth)?;
                }
            }
        }
        Ok(())
    }

    /// Books a run that a library has declined, so that a campaign ends on time whatever its libraries do.
    pub(super) fn forgo_run(&mut self) -> Result<Run> {
        let run = self.book_runs(self.runner.clock(), 1, Outcome::Exited(0), Some(ledger::estimate(0, 0)))?;
        Ok(Run { is_whole: false, is_declined: true, ..run })
    }

    pub(super) fn libraries_want(&mut self, index: usize) -> bool {
        let file = &self.corpus.entries()[index].path;
        self.search.mutators.libraries.iter_mut().all(|library| library.wants_entry(file))
    }

    /// Tells the libraries of a new entry, and says whether one of them has changed its file.
    pub(super) fn announce_to_libraries(&mut self, file: &Path, parent: Option<usize>) -> bool {
        let parent = parent.map(|index| &*self.corpus.entries()[index].path);
        let libraries = self.search.mutators.libraries.iter_mut();
        libraries.fold(false, |is_changed, library| library.announce_entry(file, parent) | is_changed)
    }
}
