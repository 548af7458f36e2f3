//! Which campaign a store holds. The first host writes it, and to everybody else it is hostile data.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::secrets;
use crate::output::{OutputFolder, Recipe};
use crate::text;

const FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Description {
    format: u32,
    /// Tells this store from another, and from itself after it was emptied.
    pub id: u32,
    /// The program's file name and its arguments.
    pub command: Vec<String>,
    pub program_hash: String,
    /// The fields of the [`Recipe`].
    target_options: Vec<String>,
    time_limit_ms: u32,
}

impl Description {
    pub fn new(folder: &OutputFolder, recipe: &Recipe, time_limit: Duration) -> Self {
        let ((command, program_hash), recipe) = (folder.identity(), recipe.to_bytes());
        let is_secret = |field: &str| {
            field.strip_prefix("--env=").is_some_and(|it| secrets::is_for_a_store(it.as_bytes()))
        };
        let recipe = String::from_utf8_lossy(&recipe);
        Self {
            format: FORMAT,
            id: rand::random(),
            command,
            program_hash,
            target_options: recipe
                .split_terminator('\0')
                .filter(|field| !is_secret(field))
                .map(Into::into)
                .collect(),
            time_limit_ms: time_limit.as_millis().try_into().unwrap_or(u32::MAX),
        }
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(|it: &Self| it.format == FORMAT)
    }

    pub fn command_line(&self) -> String {
        text::path(self.command.join(" "))
    }

    /// An extension that could lead out of a folder is left out.
    pub fn recipe(&self) -> Option<Recipe> {
        let mut recipe = Recipe::from_bytes((self.target_options.join("\0") + "\0").as_bytes())?;
        recipe.extension = recipe.extension.filter(|extension| crate::inputs::is_plain_extension(extension));
        Some(recipe)
    }

    pub fn time_limit(&self) -> Duration {
        Duration::from_millis(self.time_limit_ms.into())
    }
}
