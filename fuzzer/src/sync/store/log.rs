//! How hosts learn of new batches without listing the old ones, and without clocks, locks or conditional writes.
//!
//! A batch is announced by an empty object whose name starts with a *generation*: one more than the highest that
//! its writer has seen. A reader lists only the last few generations. A slow writer's marker could land behind
//! them, so the writer lists again afterwards, and announces the batch anew if it finds itself overtaken.
//!
//! Nothing is missed. If the writer is not overtaken, every marker more than [`SLACK`] generations later was made
//! after its own. A reader drops a generation only after a whole listing that began once it had seen such a marker.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::batch::Name;

pub const FOLDER: &str = "log";
/// How far a marker may be overtaken. Each listing repeats this many generations.
const SLACK: u64 = 8;
/// How many markers a host writes between two listings, so that it does not overtake itself.
pub const MARKERS_AT_ONCE: usize = SLACK as usize / 2;
/// Generations in one folder, as a power of two. A shared folder can be listed only as a whole.
const CHAPTER_BITS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Marker {
    generation: u64,
    pub batch: Name,
}

impl Marker {
    pub fn path(self) -> String {
        format!("{}-{}", start_of(self.generation), self.batch)
    }

    pub fn parse(path: &str) -> Option<Self> {
        let (generation, batch) = path.rsplit_once('/')?.1.split_once('-')?;
        let marker =
            Self { generation: u64::from_str_radix(generation, 16).ok()?, batch: Name::parse(batch)? };
        (marker.path() == path).then_some(marker)
    }
}

/// Sorts just before the paths of a generation's markers.
fn start_of(generation: u64) -> String {
    format!("{FOLDER}/{:014x}/{generation:016x}", generation >> CHAPTER_BITS)
}

/// One host's place in the log.
#[derive(Default, Serialize, Deserialize)]
pub struct Bookmark {
    /// Earlier generations are done with.
    floor: u64,
    /// The highest generation seen.
    head: u64,
    /// The markers seen from `floor` on.
    recent: BTreeSet<Marker>,
}

impl Bookmark {
    /// The path after which the next listing starts.
    pub fn offset(&self) -> String {
        start_of(self.floor)
    }

    /// Takes in a whole listing, and returns the batches of the markers that are new.
    pub fn advance(&mut self, listing: impl IntoIterator<Item = Marker>) -> Vec<Name> {
        let new = listing.into_iter().filter(|&marker| self.recent.insert(marker));
        let mut new: Vec<_> = new.collect();
        new.sort();
        self.floor = self.head.saturating_sub(SLACK);
        self.head = self.head.max(new.last().map_or(0, |marker| marker.generation));
        self.recent.retain(|marker| marker.generation >= self.floor);
        new.into_iter().map(|marker| marker.batch).collect()
    }

    /// Markers to write now. At the highest generation, which only a forged marker leads to, they all share it.
    pub fn markers_for(&self, batches: impl IntoIterator<Item = Name>) -> Vec<Marker> {
        let marker = |(step, batch)| Marker { generation: self.head.saturating_add(step), batch };
        (1..).zip(batches).take(MARKERS_AT_ONCE).map(marker).collect()
    }

    /// Whether every host will see a marker, given a listing that began after it was written.
    pub fn is_in_time(&self, marker: Marker) -> bool {
        self.head <= marker.generation.saturating_add(SLACK)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::ops::Bound;

    use super::super::batch::Kind;
    use super::*;
    use crate::dice::Dice;

    type Store = BTreeMap<String, Marker>;

    /// A host whose every request is a step of its own, and whose listings come in pages of two.
    #[derive(Default)]
    struct Host {
        bookmark: Bookmark,
        unannounced: BTreeSet<Name>,
        to_write: Vec<Marker>,
        to_check: Vec<Marker>,
        pages: Vec<Marker>,
        seen: BTreeSet<Name>,
        repeats: usize,
    }

    impl Host {
        fn step(&mut self, store: &mut Store) {
            if let Some(marker) = self.to_write.pop() {
                store.insert(marker.path(), marker);
                return self.to_check.push(marker);
            }
            let offset = self.pages.last().map_or(self.bookmark.offset(), |marker| marker.path());
            let mut rest = store.range((Bound::Excluded(offset), Bound::Unbounded));
            self.pages.extend(rest.by_ref().take(2).map(|(path, _)| Marker::parse(path).unwrap()));
            if rest.next().is_none() {
                self.seen.extend(self.bookmark.advance(self.pages.drain(..)));
                for marker in self.to_check.drain(..) {
                    if self.bookmark.is_in_time(marker) {
                        self.unannounced.remove(&marker.batch);
                    } else {
                        self.repeats += 1;
                    }
                }
                self.to_write = self.bookmark.markers_for(self.unannounced.iter().copied());
            }
        }
    }

    #[test]
    fn every_host_sees_every_batch_however_their_requests_interleave() {
        let mut repeats = 0;
        for seed in 0..30 {
            let (mut dice, mut store) = (Dice::new(seed), Store::new());
            let mut hosts: Vec<Host> = (0..5).map(|_| Host::default()).collect();
            let batches: BTreeSet<_> = (0..60).map(|number| Name(Kind::Inputs, number)).collect();
            for &batch in &batches {
                hosts[dice.below(5)].unannounced.insert(batch);
                for _ in 0..dice.below(60) {
                    // The last hosts are far slower than the first.
                    let among = 1 + dice.below(5);
                    let among = 1 + dice.below(among);
                    hosts[dice.below(among)].step(&mut store);
                }
            }
            for _ in 0..2 {
                hosts.iter_mut().for_each(|host| (0..300).for_each(|_| host.step(&mut store)));
            }
            for host in &hosts {
                assert_eq!(host.seen, batches, "seed {seed}");
                assert!(store.range(host.bookmark.offset()..).count() < 30);
                repeats += host.repeats;
            }
        }
        assert!(repeats > 0, "no writer was ever overtaken");
    }

    #[test]
    fn a_forged_generation_stops_nobody() {
        let (mut bookmark, batch) = (Bookmark::default(), Name(Kind::Seeds, 1));
        bookmark.advance([Marker { generation: u64::MAX, batch }]);
        let marker = bookmark.markers_for([Name(Kind::Inputs, 2)])[0];
        assert_eq!(bookmark.advance([marker]), [marker.batch]);
        assert!(bookmark.is_in_time(marker) && marker.path() > bookmark.offset());
        assert_eq!(Marker::parse(&marker.path().replace("log/f", "log/0")), None);
    }
}
