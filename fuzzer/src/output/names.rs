//! The names of saved inputs, which record where each came from.

use std::ffi::OsStr;
use std::path::Path;

use crate::stage::Stage;

/// Leaves room for the other fields within the 255 bytes of a file name.
const MAX_SEED_NAME: usize = 128;
const NEW_EDGE: &str = ",+cov";

/// Ends the name of an empty file that only keeps an id in use.
pub const FILLER_SUFFIX: &str = ",pruned";

/// How an input came to be. The numbers are ids in the queue.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Seed {
        name: &'a OsStr,
    },
    /// `id` is the peer's.
    Import {
        peer: &'a str,
        id: u32,
    },
    Havoc {
        parent: u32,
        edits: usize,
    },
    Splice {
        parent: u32,
        partner: u32,
        edits: usize,
    },
    Custom {
        parent: u32,
        description: Option<&'a OsStr>,
    },
    /// That entry or a mutant of it, under the guarded allocator.
    HeapCheck {
        parent: u32,
    },
    /// Any other stage.
    Stage {
        stage: Stage,
        parent: u32,
    },
}

/// All of a name but its id and extension.
pub struct Label<'a> {
    pub origin: Origin<'a>,
    pub signal: Option<i32>,
    /// The campaign's age and run count.
    pub millis: u128,
    pub runs: u64,
    pub new_edge: bool,
}

impl Label<'_> {
    pub(super) fn file_name(&self, id: u32, extension: Option<&OsStr>) -> String {
        let signal = self.signal.map_or_default(|signal| format!("sig:{signal:02},"));
        let when = format!("time:{},execs:{}", self.millis, self.runs);
        let coverage = if self.new_edge { NEW_EDGE } else { "" };
        let story = match self.origin {
            Origin::Seed { name } => format!("time:0,execs:0,orig:{}", plain_name(name)),
            Origin::Import { peer, id } => format!("sync:{peer},src:{id:06}{coverage}"),
            Origin::Havoc { parent, edits } => {
                format!("src:{parent:06},{when},op:havoc,rep:{edits}{coverage}")
            }
            Origin::Splice { parent, partner, edits } => {
                format!("src:{parent:06}+{partner:06},{when},op:splice,rep:{edits}{coverage}")
            }
            Origin::Custom { parent, description } => {
                let description = description.map(|text| format!(",how:{}", plain_name(text)));
                format!("src:{parent:06},{when},op:custom{}{coverage}", description.unwrap_or_default())
            }
            Origin::HeapCheck { parent } => format!("src:{parent:06},{when},op:heap"),
            Origin::Stage { stage, parent } => {
                format!("src:{parent:06},{when},op:{}{coverage}", stage.name())
            }
        };
        let extension = extension.map(|extension| format!(".{}", extension.display()));
        let extension = extension.filter(|extension| !story.ends_with(extension)).unwrap_or_default();
        format!("id:{id:06},{signal}{story}{extension}")
    }
}

/// A name cut down to characters that mean nothing to a shell, a terminal or a web page.
pub fn plain_name(name: &OsStr) -> String {
    let plain =
        |&byte: &u8| if byte.is_ascii_alphanumeric() || b".+-".contains(&byte) { byte as char } else { '_' };
    name.as_encoded_bytes().iter().take(MAX_SEED_NAME).map(plain).collect()
}

/// The id that a saved input's name starts with.
pub fn id_of(path: &Path) -> Option<u32> {
    leading_number(path.file_name()?.to_str()?.strip_prefix("id:")?).filter(|&id| id < u32::MAX / 2)
}

/// The id of the entry that a saved input descends from.
pub fn parent_of(path: &Path) -> Option<u32> {
    leading_number(path.file_name()?.to_str()?.split_once(",src:")?.1).filter(|_| peer_of(path).is_none())
}

/// The campaign's age when an input was saved.
pub fn millis_of(path: &Path) -> Option<u64> {
    leading_number(path.file_name()?.to_str()?.split_once(",time:")?.1)
}

/// Where an imported input came from.
pub fn peer_of(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()?.split_once(",sync:")?.1.split(',').next()
}

/// Whether a find or an import joined the queue for its hit counts alone.
pub fn has_only_new_counts(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.contains(",src:") && !name.contains(NEW_EDGE)
}

fn leading_number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_follow_afl_and_parse_back() {
        let label = |origin| Label { origin, signal: None, millis: 40, runs: 900, new_edge: true };
        let png = Some(OsStr::new("png"));
        let find = label(Origin::Splice { parent: 3, partner: 1, edits: 4 }).file_name(12, png);
        assert_eq!(find, "id:000012,src:000003+000001,time:40,execs:900,op:splice,rep:4,+cov.png");
        assert_eq!((id_of(find.as_ref()), parent_of(find.as_ref())), (Some(12), Some(3)));
        assert_eq!(millis_of(find.as_ref()), Some(40));

        let seed = label(Origin::Seed { name: OsStr::new("$(a),src:1\n.png") });
        let crash = Label { signal: Some(6), ..seed }.file_name(0, png);
        assert_eq!(crash, "id:000000,sig:06,time:0,execs:0,orig:__a__src_1_.png");
        assert_eq!(parent_of(crash.as_ref()), None);
    }
}
