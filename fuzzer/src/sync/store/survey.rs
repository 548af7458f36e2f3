//! A fleet as `status` and `triage` see it. Nothing here writes to the store, or trusts it.

use std::ffi::OsStr;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectMeta;

use super::address::{self, Address};
use super::bucket::{AT_ONCE, Bucket, DESCRIPTION, Description};
use super::{HOSTS, NEXT_REPORT, block_on};
use crate::output::{Figures, plain_name};

const MAX_FIGURES: usize = 64 << 10;
/// Seconds that a host may be late with its figures, beyond one missed report.
const LEEWAY: u64 = 60;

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
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let read = async |object: ObjectMeta| {
            let bytes = self.bucket.get(object.location.as_ref(), MAX_FIGURES).await?.into_bytes();
            let figures = Figures::parse(&bytes.unwrap_or_default());
            // By the store's clock, not the host's.
            let silence = now.saturating_sub(object.last_modified.timestamp().try_into().unwrap_or(0));
            let is_running =
                figures.count(NEXT_REPORT).is_some_and(|next| next > 0 && silence <= 2 * next + LEEWAY);
            let name = plain_name(object.location.filename().unwrap_or_default().as_ref());
            Ok(Host { name, figures, is_running })
        };
        let all = async {
            stream::iter(self.bucket.list(HOSTS).await?).map(read).buffered(AT_ONCE).try_collect().await
        };
        let mut hosts: Vec<Host> = block_on(all).with_context(|| self.unreadable())?;
        hosts.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(hosts)
    }

    fn unreadable(&self) -> String {
        format!("cannot read {}", self.bucket.address.shown)
    }
}
