//! Keeps the ids in our queue free of gaps, at which AFL++ would stop importing for good.
//!
//! Where the user has taken a file away, an empty one takes its id. AFL++ counts it and passes over it.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use tracing::warn;

use super::watcher::Changes;
use crate::output::{FILLER_SUFFIX, id_of};
use crate::text;

/// AFL++ compares only six digits.
const ID_LIMIT: u32 = 1_000_000;

pub struct Gaps {
    queue: PathBuf,
    taken: HashSet<u32>,
    filled: HashSet<u32>,
    /// Every id below has a file.
    pub end: u32,
}

impl Gaps {
    pub fn new(queue: PathBuf) -> Self {
        Self { queue, taken: HashSet::new(), filled: HashSet::new(), end: 0 }
    }

    /// Takes in what has changed in the queue, and leaves one file for each id, at least up to `least_end`.
    pub fn close(&mut self, changes: &Changes, least_end: u32) {
        let (mut touched, mut end) = (Vec::new(), self.end.max(least_end));
        let gone_first =
            [false, true].into_iter().flat_map(|pass| changes.iter().filter(move |it| *it.1 == pass));
        for (name, &is_there) in gone_first {
            let Some(id) = id_of(Path::new(name)) else {
                if is_there && name.as_encoded_bytes() > b"id:".as_slice() {
                    let stray = text::path(self.queue.join(name));
                    warn!("{stray} makes AFL++ miscount this queue and miss finds; move it to the seeds");
                }
                continue;
            };
            let is_filler = name.as_encoded_bytes().ends_with(FILLER_SUFFIX.as_bytes());
            let ids = if is_filler { &mut self.filled } else { &mut self.taken };
            if is_there {
                ids.insert(id);
            } else {
                ids.remove(&id);
            }
            touched.push(id);
            end = end.max(id + 1);
        }
        let end = end.min(ID_LIMIT);
        for id in touched.into_iter().filter(|&id| id < self.end).chain(self.end..end) {
            let filler = || self.queue.join(format!("id:{id:06}{FILLER_SUFFIX}"));
            // If the folder cannot be written, the next find will say so.
            let _ = match (self.taken.contains(&id), self.filled.contains(&id)) {
                (false, false) => fs::write(filler(), ""),
                (true, true) => fs::remove_file(filler()),
                _ => Ok(()),
            };
        }
        self.end = end;
    }
}
