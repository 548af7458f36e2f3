//! What one host sends to a store and fetches from it. Any `await` here may be the last, so whatever is unfinished
//! stays on record.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::fs;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use futures::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::batch::{Batch, Kind, Name};
use super::bucket::{AT_ONCE, Bucket, Object, Refusal};
use super::log::Bookmark;
use super::outbox::{Outbox, peer_name};
use super::{ENDED, HOSTS, Plan, STATE_FOLDER};
use crate::campaign::Parcel;
use crate::output::plain_name;
use crate::{files, text};

/// Batches go to the campaign while it has fewer than this to run, by number and by bytes.
const HANDED: (usize, usize) = (64, 16 << 20);
/// A host that is overtaken this often in a row leaves its markers for the next sync.
const ANNOUNCEMENTS: usize = 3;
/// Damaged objects after which further ones are skipped in silence.
const EXPLAINED: usize = 10;

/// What the next session needs to know.
#[derive(Default, Serialize, Deserialize)]
struct State {
    host: u32,
    bookmark: Bookmark,
    /// Other hosts' batches that the campaign has not run to their end.
    unread: BTreeSet<Name>,
    /// Ours that are in the store, with no marker that is sure to be seen.
    unannounced: BTreeSet<Name>,
}

pub struct Exchange {
    bucket: Rc<Bucket>,
    store_id: u32,
    instance: PathBuf,
    state_file: PathBuf,
    state: State,
    pub outbox: Outbox,
    /// The batches that this session has met.
    known: HashSet<Name>,
    /// The stations of an unread batch.
    to_fetch: VecDeque<Name>,
    fetched: VecDeque<(Name, Object)>,
    handed: VecDeque<(Name, usize)>,
    damaged: usize,
}

impl Exchange {
    /// Checks that the store is for this target, and picks up where the last session with it ended.
    pub async fn begin(bucket: Rc<Bucket>, plan: &Plan) -> Result<Self> {
        let (ours, shown) = (&plan.description, &bucket.address.shown);
        let theirs = bucket.claim(ours).await?;
        if theirs.command != ours.command {
            let command = theirs.command_line();
            bail!(Refusal(format!(
                "{shown} holds a campaign for another command ({command}); give --sync another prefix or folder"
            )));
        }
        if theirs.program_hash != ours.program_hash {
            warn!("the campaign in {shown} began with another build of the target");
        }
        let folder = plan.instance.join(STATE_FOLDER);
        let file = |extension| folder.join(format!("{:08x}.{extension}", theirs.id));
        let outbox = fs::create_dir_all(&folder)
            .map_err(Into::into)
            .and_then(|()| Outbox::open(&plan.instance, &file("sent"), theirs.id, &plan.seeds))
            .with_context(|| format!("cannot write in {}", text::path(&folder)))?;
        // Without its state a host only fetches everything again.
        let state = fs::read(file("json")).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let state = state.unwrap_or_else(|| State { host: rand::random(), ..State::default() });
        Ok(Self {
            store_id: theirs.id,
            instance: plan.instance.clone(),
            state_file: file("json"),
            outbox,
            known: state.unread.union(&state.unannounced).copied().collect(),
            to_fetch: state.unread.iter().copied().collect(),
            fetched: VecDeque::new(),
            handed: VecDeque::new(),
            damaged: 0,
            state,
            bucket,
        })
    }

    pub fn save(&self) -> Result<()> {
        files::replace(&self.state_file, &serde_json::to_vec(&self.state)?)
            .with_context(|| format!("cannot write {}", text::path(&self.state_file)))
    }

    /// Learns of the batches that are new.
    pub async fn read_log(&mut self) -> Result<()> {
        let markers = self.bucket.list_log(&self.state.bookmark.offset()).await?;
        for name in self.state.bookmark.advance(markers) {
            if self.known.insert(name) && !self.outbox.has_sent(name) {
                self.state.unread.insert(name);
                self.to_fetch.push_back(name);
            }
        }
        Ok(())
    }

    /// Uploads and announces all that waits of one kind.
    pub async fn send(&mut self, kind: Kind) -> Result<()> {
        while self.outbox.has(kind) {
            let shipment = self.outbox.gather(kind);
            let object = shipment.batch.pack()?;
            let name = Name::of(kind, &object);
            if self.known.contains(&name) {
                // Another host has the same seeds.
                self.state.unread.remove(&name);
            } else if !shipment.batch.items.is_empty() && !self.outbox.has_sent(name) {
                self.bucket.put(&name.path(), object).await?;
                self.known.insert(name);
                self.state.unannounced.insert(name);
                self.save()?;
            }
            self.outbox.note_in_store(kind, &shipment.batch);
            self.outbox.settle(shipment, name)?;
        }
        self.announce().await
    }

    async fn announce(&mut self) -> Result<()> {
        if !self.state.unannounced.is_empty() {
            self.read_log().await?;
        }
        let mut failures = 0;
        while !self.state.unannounced.is_empty() && failures < ANNOUNCEMENTS {
            let markers = self.state.bookmark.markers_for(self.state.unannounced.iter().copied());
            let put = async |path: String| self.bucket.put(&path, Vec::new()).await;
            try_join_all(markers.iter().map(|marker| put(marker.path()))).await?;
            self.read_log().await?;
            failures += 1;
            for marker in markers.into_iter().filter(|&marker| self.state.bookmark.is_in_time(marker)) {
                self.state.unannounced.remove(&marker.batch);
                failures = 0;
            }
        }
        Ok(())
    }

    pub fn has_announced_all(&self) -> bool {
        self.state.unannounced.is_empty()
    }

    /// Whether the campaign has been handed every batch that is known.
    pub fn is_up_to_date(&self) -> bool {
        self.to_fetch.is_empty() && self.fetched.is_empty()
    }

    /// The next batch for the campaign, unless it has enough to run.
    pub async fn receive(&mut self) -> Result<Option<Parcel>> {
        let bytes: usize = self.handed.iter().map(|(_, bytes)| bytes).sum();
        while self.handed.len() < HANDED.0 && bytes < HANDED.1 && !self.is_up_to_date() {
            let Some((name, object)) = self.fetched.pop_front() else {
                self.fetch().await?;
                continue;
            };
            match object.into_bytes().and_then(|object| Batch::unpack(name, &object)) {
                Ok(batch) => {
                    self.outbox.note_in_store(name.0, &batch);
                    self.handed.push_back((name, batch.bytes));
                    return Ok(Some(Parcel {
                        peer: peer_name(name.0, self.store_id),
                        ids: (0..batch.items.len() as u32).collect(),
                        inputs: batch.items.into_iter().map(|item| item.bytes).collect(),
                        are_seeds: name.0 == Kind::Seeds,
                    }));
                }
                Err(error) => {
                    self.state.unread.remove(&name);
                    self.damaged += 1;
                    if self.damaged <= EXPLAINED {
                        let shown = &self.bucket.address.shown;
                        warn!("skipping {shown}/{}: {error}", name.path());
                    }
                }
            }
        }
        Ok(None)
    }

    /// Fails only if no request succeeds, so that one bad object holds up no other.
    async fn fetch(&mut self) -> Result<()> {
        let names = std::iter::from_fn(|| self.to_fetch.pop_front());
        let names: Vec<_> = names.filter(|name| self.state.unread.contains(name)).take(AT_ONCE).collect();
        let answers = join_all(names.iter().map(|&name| self.bucket.get_batch(name))).await;
        let mut failure = None;
        for (name, answer) in names.into_iter().zip(answers) {
            match answer {
                Ok(object) => self.fetched.push_back((name, object)),
                Err(error) => {
                    self.to_fetch.push_back(name);
                    failure = Some(error);
                }
            }
        }
        failure.filter(|_| self.fetched.is_empty()).map_or(Ok(()), Err)
    }

    /// The campaign has run the oldest parcel that it was handed.
    pub fn acknowledge(&mut self) {
        if let Some((name, _)) = self.handed.pop_front() {
            self.state.unread.remove(&name);
        }
    }

    /// Uploads `fuzzer_stats`, if there is one yet. `next_in` is the seconds until the next time, or 0 for never.
    pub async fn report(&self, next_in: u64) -> Result<bool> {
        let Ok(stats) = fs::read_to_string(self.instance.join("fuzzer_stats")) else { return Ok(false) };
        // `--env` may hold anything.
        let lines = stats.split_inclusive('\n').filter(|line| !line.starts_with("command_line"));
        let stats = format!("{}{:<17} : {next_in}\n", lines.collect::<String>(), super::NEXT_REPORT);
        let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let ending = if next_in == 0 { ENDED } else { "" };
        let path = format!("{HOSTS}/{}-{:08x}{ending}", plain_name(machine.as_ref()), self.state.host);
        self.bucket.put(&path, stats.into()).await.map(|()| true)
    }
}
