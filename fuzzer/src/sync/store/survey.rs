//! A fleet as `status` and `triage` see it. Nothing here writes to the store, or trusts it.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectMeta;
use tracing::warn;

use super::address::{self, Address};
use super::batch::{self, Batch, Kind, Name};
use super::bucket::{AT_ONCE, Bucket, DESCRIPTION};
use super::description::Description;
use super::outbox::SHELVES;
use super::{ENDED, HOSTS, NEXT_REPORT, block_on};
use crate::output::{Figures, plain_name, unix_time};
use crate::text;

const MAX_FIGURES: usize = 64 << 10;
/// Seconds that a host may be late with its figures, beyond one missed report.
const LEEWAY: u64 = 60;
/// In a folder of findings: an empty file for each batch that it has.
const FETCHED: &str = ".fetched";

pub struct Survey {
    bucket: Bucket,
    pub description: Description,
}

pub struct Host {
    pub name: String,
    pub figures: Figures,
    pub is_running: bool,
}

impl Survey {
    /// `None` if `place` is no URL and no store's folder. It comes before any thread or target is started.
    pub fn open(place: &OsStr) -> Result<Option<Self>> {
        if !address::is_url(place) && !Path::new(place).join(DESCRIPTION).exists() {
            return Ok(None);
        }
        let address = Address::take(place)?;
        let shown = address.shown.clone();
        // A client's connections belong to the runtime that made them, so each job has its own.
        let read = block_on(Bucket::open(address.clone())?.description());
        let description = read.with_context(|| format!("cannot read {shown}"))?;
        let description = description
            .with_context(|| format!("{shown} holds no campaign; pass what its hosts have as --sync"))?;
        Ok(Some(Self { bucket: Bucket::open(address)?, description }))
    }

    /// Every host that has reported, by name.
    pub fn hosts(self) -> Result<Vec<Host>> {
        let now = unix_time();
        let read = async |object: ObjectMeta| {
            let bytes = self.bucket.get(object.location.as_ref(), MAX_FIGURES).await?.into_bytes();
            let figures = Figures::parse(&bytes.unwrap_or_default());
            // By the store's clock, not the host's.
            let silence = now.saturating_sub(object.last_modified.timestamp().try_into().unwrap_or(0));
            let is_running =
                figures.count(NEXT_REPORT).is_some_and(|next| next > 0 && silence <= 2 * next + LEEWAY);
            let name =
                plain_name(object.location.filename().unwrap_or_default().trim_end_matches(ENDED).as_ref());
            Ok(Host { name, figures, is_running })
        };
        let all = async {
            stream::iter(self.bucket.list(HOSTS).await?).map(read).buffered(AT_ONCE).try_collect().await
        };
        let mut hosts: Vec<Host> = block_on(all).with_context(|| self.unreadable())?;
        hosts.sort_by_cached_key(|host| {
            (host.name.clone(), Reverse(host.figures.count("execs_done")), host.is_running)
        });
        hosts.dedup_by(|older, latest| older.name == latest.name);
        Ok(hosts)
    }

    /// Brings `folder` up to date with the fleet's findings, each on its shelf and named after its content.
    pub fn fetch_findings(self, folder: &Path) -> Result<()> {
        let shelves =
            SHELVES.iter().filter(|(_, kind)| *kind == Kind::Findings).map(|(shelf, _)| shelf.name());
        let unwritable = || format!("cannot write in {}", text::path(folder));
        for part in shelves.clone().chain([FETCHED]) {
            fs::create_dir_all(folder.join(part)).with_context(unwritable)?;
        }
        let receipt = |name: Name| -> PathBuf { folder.join(FETCHED).join(name.to_string()) };
        block_on(async {
            let objects = self.bucket.list(Kind::Findings.name()).await.with_context(|| self.unreadable())?;
            let names =
                objects.iter().filter_map(|object| Name::parse(&object.location.as_ref().replace('/', "-")));
            let get = async |name| (name, self.bucket.get_batch(name).await);
            let mut answers =
                stream::iter(names.filter(|&name| !receipt(name).exists())).map(get).buffered(AT_ONCE);
            while let Some((name, answer)) = answers.next().await {
                let object = answer.with_context(|| self.unreadable())?.into_bytes();
                match object.and_then(|object| Batch::unpack(name, &object)) {
                    Ok(batch) => {
                        for item in
                            batch.items.iter().filter(|item| shelves.clone().any(|it| it == item.shelf))
                        {
                            let file =
                                folder.join(&item.shelf).join(format!("{:032x}", batch::digest(&item.bytes)));
                            fs::write(file, &item.bytes).with_context(unwritable)?;
                        }
                        fs::write(receipt(name), "").with_context(unwritable)?;
                    }
                    Err(error) => warn!("skipping {}/{}: {error}", self.bucket.address.shown, name.path()),
                }
            }
            Ok(())
        })
    }

    fn unreadable(&self) -> String {
        format!("cannot read {}", self.bucket.address.shown)
    }
}
