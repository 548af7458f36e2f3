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
        let files: Vec<_> =
            self.dictionaries.iter().map(|path| read_dictionary(path)).collect::<Result<_>>()?;
        let search = self.with_dictionary(&files.concat(), random_seed)?;
        if !files.is_empty() {
            info!("dictionary tokens: {}", search.tokens.of(TokenSource::Dictionary).len());
        }
        if !search.mutators.libraries.is_empty() {
            info!("custom mutators: {}", search.mutators.libraries.len());
        }
        Ok(search)
    }

    /// Loads all but the dictionaries, which have been read.
    pub fn with_dictionary(self, dictionary: &[impl AsRef<[u8]>], random_seed: u64) -> Result<Search> {
        let mut tokens = Tokens::default();
        dictionary.iter().for_each(|token| _ = tokens.add(TokenSource::Dictionary, token.as_ref()));
        Ok(Search { options: self, tokens, mutators: CustomMutators::from_environment(random_seed as u32)? })
    }
}
