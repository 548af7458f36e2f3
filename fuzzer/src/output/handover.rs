//! The output folder as several workers use it. The supervisor holds its lock and writes its figures.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use forksrv::Target;
use serde::{Deserialize, Serialize};

use super::{History, Numbering, OutputFolder, Shelf, TEMPORARY, id_of};

/// What a session finds in the folder. All of its workers start from this, however late.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    instance: OsString,
    numbering: [Numbering; Shelf::ALL.len()],
    history: History,
    files: Vec<(Shelf, OsString)>,
}

/// What earlier sessions have left.
#[derive(Default)]
pub struct Legacy {
    pub history: History,
    /// The inputs on all shelves.
    pub files: Vec<(Shelf, PathBuf)>,
}

impl OutputFolder {
    pub fn legacy(&self) -> Result<Legacy> {
        let mut files = Vec::new();
        for shelf in Shelf::ALL {
            files.extend(self.files(shelf)?.into_iter().map(|path| (shelf, path)));
        }
        Ok(Legacy { history: self.history(), files })
    }

    pub fn hand_over(&self) -> Result<Handover> {
        let Legacy { history, files } = self.legacy()?;
        Ok(Handover {
            instance: self.instance.clone().into(),
            numbering: self.numbering,
            // The supervisor adds these to the sum of the workers'.
            history: History { stages: Default::default(), cycles: 0, cycles_without_finds: 0, ..history },
            files: files.into_iter().map(|(shelf, path)| (shelf, path.into())).collect(),
        })
    }

    /// The folder for the worker in `seat`, which must hear of every file that another saves.
    pub fn take_over(handover: Handover, seat: usize, target: Target) -> (Self, Legacy) {
        let (instance, numbering) = (PathBuf::from(handover.instance), handover.numbering);
        let files = handover.files.into_iter().map(|(shelf, path)| (shelf, path.into())).collect();
        let folder = Self {
            temporary: instance.join(format!("{TEMPORARY}-{seat}")),
            instance,
            created_root: false,
            command: Vec::new(),
            target,
            banner: None,
            numbering,
            _lock: None,
        };
        (folder, Legacy { history: handover.history, files })
    }

    /// Counts a file, unless it has been counted.
    pub fn note_saved(&mut self, shelf: Shelf, id: u32) {
        let numbering = &mut self.numbering[shelf as usize];
        if id >= numbering.next_id {
            *numbering = Numbering { files: numbering.files + 1, next_id: id + 1 };
        }
    }

    /// Counts what the workers have saved.
    pub fn take_back(&mut self) -> Result<()> {
        for shelf in Shelf::ALL {
            self.uncounted(shelf)?.into_iter().for_each(|(id, _)| self.note_saved(shelf, id));
        }
        Ok(())
    }

    /// The files on a shelf that are newer than all that have been counted.
    pub fn uncounted(&self, shelf: Shelf) -> Result<Vec<(u32, PathBuf)>> {
        let numbered = self.files(shelf)?.into_iter().filter_map(|path| Some((id_of(&path)?, path)));
        Ok(numbered.filter(|(id, _)| *id >= self.numbering[shelf as usize].next_id).collect())
    }
}
