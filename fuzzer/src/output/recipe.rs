//! How a campaign runs its target, in a form that later commands can read back.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use forksrv::Config;
use tracing::warn;

use crate::options::TargetOptions;
use crate::text;

/// The inherited variables that decide which code runs. The others are left out, as they may be secrets.
const KEPT_VARIABLES: [&str; 7] = [
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "AFL_PRELOAD",
    "ASAN_OPTIONS",
    "UBSAN_OPTIONS",
    "MSAN_OPTIONS",
    "LSAN_OPTIONS",
];

/// The options for the target as words, so that a new option is recorded without a change here.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recipe {
    /// The folder that the campaign was started in.
    pub directory: PathBuf,
    pub extension: Option<OsString>,
    words: Vec<OsString>,
}

/// [`TargetOptions`] for a command line, together with their record.
pub struct RecordedOptions {
    pub options: TargetOptions,
    pub recipe: Recipe,
}

fn grammar() -> Command {
    TargetOptions::augment_args(Command::new("ptfuzz").no_binary_name(true).args_override_self(true))
}

fn inherited() -> impl Iterator<Item = OsString> {
    let word = |name| Some(OsString::from_iter([format!("--env={name}=").into(), std::env::var_os(name)?]));
    KEPT_VARIABLES.into_iter().filter_map(word)
}

impl Recipe {
    fn of(matches: &ArgMatches) -> Self {
        let grammar = grammar();
        let given = grammar.get_arguments().filter(|arg| {
            matches.value_source(arg.get_id().as_str()).is_some_and(|from| from != ValueSource::DefaultValue)
        });
        let (command, options): (Vec<_>, Vec<_>) = given.partition(|arg| arg.is_positional());
        let spell = |args: Vec<&Arg>| Vec::from_iter(args.into_iter().flat_map(|arg| spell(arg, matches)));
        let words = inherited().chain(spell(options)).chain(["--".into()]).chain(spell(command)).collect();
        Self { directory: std::env::current_dir().unwrap_or_default(), extension: None, words }
    }

    /// The directory, the extension and the words, each ended by a zero byte.
    pub fn to_bytes(&self) -> Vec<u8> {
        let head = [self.directory.as_os_str(), self.extension.as_deref().unwrap_or_default()];
        let fields = head.into_iter().chain(self.words.iter().map(OsString::as_os_str));
        fields.flat_map(|field| [field.as_bytes(), b"\0"].concat()).collect()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let fields = bytes.strip_suffix(b"\0")?.split(|&byte| byte == 0);
        let mut fields = fields.map(|field| OsStr::from_bytes(field).to_owned());
        let (directory, extension) = (fields.next()?.into(), fields.next()?);
        let extension = (!extension.is_empty()).then_some(extension);
        Some(Self { directory, extension, words: fields.collect() })
    }

    /// Adds the options that this process was `given`, which win over the recorded ones.
    pub fn amend(&mut self, given: &Self) {
        let is_option = |word: &&OsString| *word != "--";
        let end = self.words.iter().take_while(is_option).count();
        self.words
            .splice(end..end, given.words.iter().take_while(is_option).skip(inherited().count()).cloned());
    }

    /// From the options and the command that a user has typed.
    pub fn from_words(words: &[OsString]) -> Result<Self, clap::Error> {
        Ok(Self::of(&grammar().try_get_matches_from(words)?))
    }

    /// Moves this process to the folder that the campaign was started in, and returns the settings.
    pub fn enter(&self) -> Result<Config> {
        if let Err(error) = std::env::set_current_dir(&self.directory) {
            let directory = text::path(&self.directory);
            warn!("the campaign was started in {directory} ({error}), so the target runs from here instead");
        }
        self.config()
    }

    /// Relative paths in it start at [`directory`](Self::directory).
    pub fn config(&self) -> Result<Config> {
        let options = grammar()
            .try_get_matches_from(&self.words)
            .and_then(|matches| TargetOptions::from_arg_matches(&matches))
            .map_err(|error| anyhow::anyhow!(text::printable(error.kind().to_string().as_bytes())))
            .context("the recorded options do not suit this version of ptfuzz; resume the campaign once")?;
        let mut config = options.into_config();
        config.target.extension = self.extension.clone();
        Ok(config)
    }
}

/// The words that give `arg` the values that it has in `matches`.
fn spell(arg: &Arg, matches: &ArgMatches) -> Vec<OsString> {
    let name = arg.get_long().map(|long| format!("--{long}"));
    let name = name.or(arg.get_short().map(|short| format!("-{short}")));
    let values = matches.get_raw(arg.get_id().as_str()).into_iter().flatten();
    match name {
        None => values.map(OsStr::to_owned).collect(),
        Some(name) if arg.get_action().takes_values() => {
            values.map(|value| [name.as_ref(), value].join(OsStr::new("="))).collect()
        }
        Some(name) => Vec::from_iter(matches.get_flag(arg.get_id().as_str()).then(|| name.into())),
    }
}

impl FromArgMatches for RecordedOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self { options: TargetOptions::from_arg_matches(matches)?, recipe: Recipe::of(matches) })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}

impl Args for RecordedOptions {
    fn augment_args(command: Command) -> Command {
        TargetOptions::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        TargetOptions::augment_args_for_update(command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_option_comes_back_exactly() {
        let line = b"-f==x -m 5k --tracer soft --cover a --cover=-b --env A=\xff\n --crash-exit-code -1 \
                     --no-observer ./\xfe --tracer  -- @@";
        let matches = grammar().get_matches_from(line.split(|&byte| byte == b' ').map(OsStr::from_bytes));
        let RecordedOptions { options, mut recipe } = RecordedOptions::from_arg_matches(&matches).unwrap();
        recipe.extension = Some("png".into());
        let mut read = Recipe::from_bytes(&recipe.to_bytes()).unwrap().config().unwrap();
        assert_eq!(read.target.extension.take().unwrap(), "png");
        read.target.env.retain(|(name, _)| !KEPT_VARIABLES.iter().any(|kept| name == kept));
        assert_eq!(format!("{read:?}"), format!("{:?}", options.into_config()));
    }
}
