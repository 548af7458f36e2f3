//! The user's choices about the search.

use std::path::PathBuf;

use anyhow::Result;
use tracing::info;

use crate::corpus::Policy;
use crate::mutate::{CustomMutators, TokenSource, Tokens, read_dictionary};

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Searching")]
pub struct SearchOptions {
    /// A dictionary: a file in AFL's or libFuzzer's syntax, FILE@LEVEL, or a folder of tokens (repeatable)
    #[arg(short = 'x', value_name = "DICT")]
    dictionaries: Vec<PathBuf>,
    /// Which entries get the most turns
    #[arg(long, value_enum, default_value_t)]
    pub policy: Policy,
    /// Skip the deterministic stages
    #[arg(short = 'z')]
    pub never_sweep: bool,
    /// Give every entry the deterministic stages in full, whether they pay or not
    #[arg(short = 'D', conflicts_with = "never_sweep")]
    pub always_sweep: bool,
    /// Leave the queue's files as they were found
    #[arg(long, env = "AFL_DISABLE_TRIM", value_parser = clap::builder::FalseyValueParser::new())]
    pub no_trim: bool,
    /// For measuring only: let edges share slots as they do under AFL's hash in 64 KiB
    #[arg(long, hide = true)]
    pub colliding_map: bool,
}

/// The options, and what they and the environment have had loaded.
#[derive(Default)]
pub struct Search {
    pub options: SearchOptions,
    pub tokens: Tokens,
    pub mutators: CustomMutators,
}

impl SearchOptions {
    pub fn load(self, random_seed: u64) -> Result<Search> {
        let mut tokens = Tokens::default();
        for path in &self.dictionaries {
            read_dictionary(path)?.iter().for_each(|token| tokens.add(TokenSource::Dictionary, token));
        }
        if !self.dictionaries.is_empty() {
            info!("dictionary tokens: {}", tokens.of(TokenSource::Dictionary).len());
        }
        let mutators = CustomMutators::from_environment(random_seed as u32)?;
        if !mutators.libraries.is_empty() {
            info!("custom mutators: {}", mutators.libraries.len());
        }
        Ok(Search { options: self, tokens, mutators })
    }
}
