//! A running or finished campaign as other commands see it. Nothing here locks or writes.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use forksrv::Config;

use super::claim::FORMAT_FILE;
use super::{Figures, INSTANCE, RECIPE, Recipe, Shelf};
use crate::text;

/// Stands in for the time limit of a campaign that stopped before it had chosen one.
const FALLBACK_TIME_LIMIT: Duration = Duration::from_secs(1);

/// One `OUT/NAME`.
#[derive(Clone, Debug)]
pub struct SavedCampaign {
    instance: PathBuf,
}

/// `folder` if it has one of the files `marks`, or else its subfolders that do, by name with `default` first.
/// The paths are absolute. With none, the error says that there is no `kind`.
pub fn find_instances(folder: &Path, kind: &str, marks: &[&str]) -> Result<Vec<PathBuf>> {
    let advice = "pass the folder that the campaign had as -o";
    let unreadable = || format!("cannot read {}; {advice}", text::path(folder));
    let is_instance = |path: &PathBuf| marks.iter().any(|mark| path.join(mark).is_file());
    let root = folder.canonicalize().with_context(unreadable)?;
    if is_instance(&root) {
        return Ok(vec![root]);
    }
    let entries = fs::read_dir(&root).with_context(unreadable)?.flatten();
    let mut all = Vec::from_iter(entries.map(|entry| entry.path()).filter(is_instance));
    all.sort_by_cached_key(|path| (!path.ends_with(INSTANCE), path.clone()));
    ensure!(!all.is_empty(), "{} holds no {kind}; {advice}", text::path(folder));
    Ok(all)
}

impl SavedCampaign {
    /// The campaign at `OUT/NAME`, or all of those in `OUT` with `default` first. There is at least one.
    pub fn open_all(folder: &Path) -> Result<Vec<Self>> {
        let instances = find_instances(folder, "ptfuzz campaign", &[FORMAT_FILE])?;
        Ok(instances.into_iter().map(|instance| Self { instance }).collect())
    }

    /// The campaign that `file` belongs to.
    pub fn around(file: &Path) -> Option<Self> {
        file.canonicalize().ok()?.ancestors().skip(1).take(3).find_map(Self::at)
    }

    fn at(instance: &Path) -> Option<Self> {
        instance.join(FORMAT_FILE).is_file().then(|| Self { instance: instance.to_owned() })
    }

    /// `OUT/NAME`, absolute.
    pub fn path(&self) -> &Path {
        &self.instance
    }

    /// The inputs on a shelf, by id, with absolute paths.
    pub fn files(&self, shelf: Shelf) -> Result<Vec<PathBuf>> {
        if self.instance.join(shelf.name()).exists() {
            shelf.files_in(&self.instance)
        } else {
            Ok(Vec::new())
        }
    }

    pub fn recipe(&self) -> Result<Recipe> {
        let path = self.instance.join(RECIPE);
        let advice = "resume the campaign once, which writes it again";
        let bytes =
            fs::read(&path).with_context(|| format!("cannot read {}; {advice}", text::path(&path)))?;
        Recipe::from_bytes(&bytes).with_context(|| format!("{} is damaged; {advice}", text::path(&path)))
    }

    /// The campaign's settings for its target. This process moves to the folder that the campaign was started
    /// in, so make the user's other paths absolute first.
    pub fn enter(&self) -> Result<Config> {
        self.enter_with(&Recipe::default())
    }

    /// As [`enter`](Self::enter), with more options for the target.
    pub fn enter_with(&self, given: &Recipe) -> Result<Config> {
        let mut recipe = self.recipe()?;
        recipe.amend(given);
        recipe.enter()
    }

    /// The time limit for one run under the executor.
    pub fn time_limit(&self) -> Duration {
        let millis =
            Figures::read(&self.instance).count("exec_timeout").and_then(|it| u32::try_from(it).ok());
        millis.map_or(FALLBACK_TIME_LIMIT, |millis| Duration::from_millis(millis.into()))
    }
}
