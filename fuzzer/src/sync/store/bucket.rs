//! Requests to a store. No error that leaves here holds a credential, and no answer is trusted for its size.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};

use super::address::Address;
use super::batch::{self, Name};
use super::description::Description;
use super::log::{self, Marker};

/// Requests for objects that are under way together.
pub const AT_ONCE: usize = 8;
/// For objects other than batches.
pub const MAX_NOTE: usize = 1 << 20;
pub const DESCRIPTION: &str = "campaign.json";

/// A reason against a store that waiting will not cure.
#[derive(Debug)]
pub struct Refusal(pub String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

/// Marks an error that the store gave on purpose, to a stranger or about a missing bucket.
#[derive(Debug)]
pub struct Denied;

impl std::fmt::Display for Denied {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("the store refuses; check the bucket's name and the credentials")
    }
}

/// What became of a request for an object.
pub enum Object {
    Found(Vec<u8>),
    Missing,
    Oversized,
}

impl Object {
    pub fn into_bytes(self) -> Result<Vec<u8>> {
        match self {
            Self::Found(bytes) => Ok(bytes),
            Self::Missing => Err(anyhow!("it is missing")),
            Self::Oversized => Err(anyhow!("it is too large")),
        }
    }
}

pub struct Bucket {
    pub address: Address,
    store: Arc<dyn ObjectStore>,
}

impl Bucket {
    pub fn open(address: Address) -> Result<Self> {
        Ok(Self { store: address.open()?, address })
    }

    fn scrub(&self, error: Error) -> anyhow::Error {
        let scrubbed = anyhow!(self.address.explain(&error));
        match error {
            Error::PermissionDenied { .. } | Error::Unauthenticated { .. } | Error::NotFound { .. } => {
                scrubbed.context(Denied)
            }
            _ => scrubbed,
        }
    }

    pub async fn get(&self, path: &str, limit: usize) -> Result<Object> {
        // Opening a FIFO would never end.
        let file = self.address.as_folder().and_then(|folder| folder.join(path).metadata().ok());
        if file.is_some_and(|file| !file.is_file()) {
            return Ok(Object::Missing);
        }
        let answer = match self.store.get(&path.into()).await {
            Ok(answer) if answer.meta.size > limit as u64 => return Ok(Object::Oversized),
            Ok(answer) => answer,
            Err(Error::NotFound { .. }) => return Ok(Object::Missing),
            Err(error) => return Err(self.scrub(error)),
        };
        let (mut stream, mut bytes) = (answer.into_stream(), Vec::new());
        while let Some(part) = stream.next().await {
            bytes.extend_from_slice(&part.map_err(|error| self.scrub(error))?);
            if bytes.len() > limit {
                return Ok(Object::Oversized);
            }
        }
        Ok(Object::Found(bytes))
    }

    pub async fn get_batch(&self, name: Name) -> Result<Object> {
        self.get(&name.path(), batch::MAX_BYTES).await
    }

    pub async fn put(&self, path: &str, bytes: Vec<u8>) -> Result<()> {
        self.store.put(&path.into(), bytes.into()).await.map(drop).map_err(|error| self.scrub(error))
    }

    pub async fn list(&self, folder: &str) -> Result<Vec<ObjectMeta>> {
        self.store.list(Some(&folder.into())).try_collect().await.map_err(|error| self.scrub(error))
    }

    /// The markers after the path `offset`.
    pub async fn list_log(&self, offset: &str) -> Result<Vec<Marker>> {
        let list = async || {
            let (mut folders, offset) = (vec![Path::from(log::FOLDER)], Path::from(offset));
            // A file system has no listing from an offset, so the old chapters are left out here.
            if self.address.as_folder().is_some() {
                folders = self.store.list_with_delimiter(folders.first()).await?.common_prefixes;
                folders.retain(|chapter| Some(chapter) >= offset.parent().as_ref());
            }
            let mut markers = Vec::new();
            for folder in &folders {
                let mut listing = self.store.list_with_offset(Some(folder), &offset);
                while let Some(object) = listing.try_next().await? {
                    markers.extend(Marker::parse(object.location.as_ref()));
                }
            }
            Ok(markers)
        };
        list().await.map_err(|error| self.scrub(error))
    }

    pub async fn description(&self) -> Result<Option<Description>> {
        let bytes = match self.get(DESCRIPTION, MAX_NOTE).await? {
            Object::Missing => return Ok(None),
            object => object.into_bytes().unwrap_or_default(),
        };
        let read = Description::parse(&bytes);
        let shown = &self.address.shown;
        let cause = "is damaged, or from another version of ptfuzz; remove it, or choose another prefix";
        Ok(Some(read.ok_or_else(|| Refusal(format!("{shown}/{DESCRIPTION} {cause}")))?))
    }

    /// The store's description, which becomes `ours` if it has none.
    pub async fn claim(&self, ours: &Description) -> Result<Description> {
        if let Some(theirs) = self.description().await? {
            return Ok(theirs);
        }
        let bytes = serde_json::to_vec_pretty(ours)?;
        match self.store.put_opts(&DESCRIPTION.into(), bytes.clone().into(), PutMode::Create.into()).await {
            Ok(_) => return Ok(ours.clone()),
            Err(Error::AlreadyExists { .. }) => {}
            // Not every store can create only what is missing.
            Err(_) if self.description().await?.is_none() => self.put(DESCRIPTION, bytes).await?,
            Err(_) => {}
        }
        self.description().await?.context("another host is just starting the campaign")
    }
}
