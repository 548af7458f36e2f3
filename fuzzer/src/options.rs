//! The options that every command which runs a target shares.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::ValueEnum;
use forksrv::{Activation, Config, Listen, Place, Reset, Target, Tracer};

pub const HEADING: &str = "Running the target";

/// The target and how to run it.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = HEADING)]
pub struct TargetOptions {
    /// The path at which the target expects its input
    #[arg(short = 'f', value_name = "FILE")]
    input_path: Option<PathBuf>,
    /// The target is a daemon that takes its input on tcp:PORT, udp:PORT or unix:PATH
    #[arg(long, value_name = "SOCKET", conflicts_with = "input_path")]
    listen: Option<Listen>,
    /// Open that socket for the daemon, as inetd or systemd would
    #[arg(long, value_enum, requires = "listen")]
    activation: Option<ActivationChoice>,
    /// Limit on the target's address space, in MB or with a suffix k, M, G or T
    #[arg(short = 'm', value_name = "MB", default_value = "none", value_parser = parse_memory)]
    memory: u64,
    /// Limit on the memory that the target really uses, in the same units [default: a quarter of what there is]
    #[arg(long, value_name = "MB", value_parser = parse_memory)]
    rss_limit: Option<u64>,
    /// Where coverage comes from
    #[arg(long, value_enum, default_value = "auto")]
    tracer: TracerChoice,
    /// How the target is reset between runs
    #[arg(long, value_enum, default_value = "auto")]
    reset: ResetChoice,
    /// Take the snapshot at this symbol or MODULE+0xOFFSET, not at the first touch of the input
    #[arg(long, value_name = "PLACE")]
    snapshot_at: Option<Place>,
    /// End each run at this symbol or MODULE+0xOFFSET
    #[arg(long, value_name = "PLACE")]
    exit_at: Option<Place>,
    /// Cover only the modules with this file name (repeatable)
    #[arg(long, value_name = "NAME")]
    cover: Vec<String>,
    /// Set a variable for the target (repeatable)
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable_parser())]
    env: Vec<(OsString, OsString)>,
    /// The same, for several at once, quoted as in a shell
    #[arg(long, value_name = "LIST", env = "AFL_TARGET_ENV", value_parser = parse_variables, hide = true)]
    env_list: Option<Variables>,
    /// Run the target with this folder as its root, as for a program from an appliance or a container image
    #[arg(long, value_name = "DIR", conflicts_with = "no_sandbox")]
    rootfs: Option<PathBuf>,
    /// Count an exit of the target with this status as a crash
    #[arg(long, value_name = "N", env = "AFL_CRASH_EXITCODE", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i16).range(-128..=255))]
    crash_exit_code: Option<i16>,
    /// Never run the target under the guarded allocator, which finds heap errors that do not crash
    #[arg(long)]
    no_heap_check: bool,
    /// Do without the eBPF observer
    #[arg(long)]
    no_observer: bool,
    /// Let the target reach the host's files, processes and network
    #[arg(long)]
    no_sandbox: bool,
    /// The target and its arguments; @@ stands for the input file, and without it the input is stdin
    #[arg(value_name = "BINARY", required = true, trailing_var_arg = true, help_heading = "Arguments")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum TracerChoice {
    /// Intel PT where it works, else soft
    Auto,
    /// Intel PT hardware
    Pt,
    /// The software tracer
    Soft,
    /// The software tracer feeding the PT decoder, for testing
    PtEmulated,
    /// No coverage
    None,
}

#[derive(Clone, Copy, ValueEnum)]
enum ResetChoice {
    /// Restore in place for as long as that pays
    Auto,
    /// Restore in place
    Snapshot,
    /// Fork a child for each run
    Fork,
}

#[derive(Clone, Copy, ValueEnum)]
enum ActivationChoice {
    /// The connection is its stdin and stdout
    Inetd,
    /// The listening socket is descriptor 3
    Systemd,
}

impl TargetOptions {
    /// The executor's settings, as far as these options decide them.
    pub fn into_config(self) -> Config {
        let mut command = self.command.into_iter();
        Config {
            target: Target {
                program: command.next().unwrap_or_default(),
                args: command.collect(),
                env: self.env_list.into_iter().flatten().chain(self.env).collect(),
                input_path: self.input_path,
                listen: self.listen,
                activation: self.activation.map(|choice| match choice {
                    ActivationChoice::Inetd => Activation::Inetd,
                    ActivationChoice::Systemd => Activation::Systemd,
                }),
                memory_limit: (self.memory != 0).then_some(self.memory),
                resident_limit: self.rss_limit.map(|limit| if limit == 0 { u64::MAX } else { limit }),
                rootfs: self.rootfs,
                no_sandbox: self.no_sandbox,
                no_heap_check: self.no_heap_check,
                // As for `exit`, -1 is 255.
                crash_exit_code: self.crash_exit_code.map(|status| status as u8),
                ..Target::default()
            },
            tracer: match self.tracer {
                TracerChoice::Auto => None,
                TracerChoice::Pt => Some(Tracer::Pt),
                TracerChoice::Soft => Some(Tracer::Soft),
                TracerChoice::PtEmulated => Some(Tracer::PtEmulated),
                TracerChoice::None => Some(Tracer::None),
            },
            reset: match self.reset {
                ResetChoice::Auto => None,
                ResetChoice::Snapshot => Some(Reset::Snapshot),
                ResetChoice::Fork => Some(Reset::Fork),
            },
            snapshot_at: self.snapshot_at,
            exit_at: self.exit_at,
            cover: self.cover,
            no_observer: self.no_observer,
            ..Config::default()
        }
    }
}

/// The tracer as `--tracer` spells it.
pub fn tracer_name(tracer: Tracer) -> &'static str {
    match tracer {
        Tracer::Pt => "pt",
        Tracer::Soft => "soft",
        Tracer::PtEmulated => "pt-emulated",
        Tracer::None => "none",
    }
}

/// The reset as `--reset` spells it.
pub fn reset_name(reset: Reset) -> &'static str {
    match reset {
        Reset::Snapshot => "snapshot",
        Reset::Fork => "fork",
    }
}

/// Bytes, or 0 for no limit.
fn parse_memory(text: &str) -> Result<u64, String> {
    if text == "none" {
        return Ok(0);
    }
    let (digits, shift) = [('k', 10), ('M', 20), ('G', 30), ('T', 40)]
        .into_iter()
        .find_map(|(suffix, shift)| Some((text.strip_suffix(suffix)?, shift)))
        .unwrap_or((text, 20));
    let bytes = digits.parse::<u64>().ok().and_then(|number| number.checked_mul(1 << shift));
    bytes.ok_or_else(|| "expected a size such as 200, 512M or 2G, or none".into())
}

type Variables = Vec<(OsString, OsString)>;

fn parse_variables(text: &str) -> Result<Variables, &'static str> {
    let split = |word: String| word.split_once('=').map(|(name, value)| (name.into(), value.into()));
    let variables = shlex::split(text).and_then(|words| words.into_iter().map(split).collect());
    variables.ok_or("expected NAME=VALUE pairs with spaces between them")
}

fn variable_parser() -> impl clap::builder::TypedValueParser<Value = (OsString, OsString)> {
    use clap::builder::{OsStringValueParser, TypedValueParser};
    OsStringValueParser::new().try_map(|text| {
        let owned = |bytes| std::ffi::OsStr::from_bytes(bytes).to_owned();
        let bytes = text.as_bytes();
        match bytes.iter().position(|&byte| byte == b'=') {
            Some(at) if at > 0 => Ok((owned(&bytes[..at]), owned(&bytes[at + 1..]))),
            _ => Err("expected NAME=VALUE"),
        }
    })
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        options: TargetOptions,
    }

    fn parse(line: &str) -> Result<Config, clap::Error> {
        Command::try_parse_from(line.split(' ')).map(|command| command.options.into_config())
    }

    #[test]
    fn options_after_the_binary_belong_to_it() {
        let config = parse("ptfuzz --tracer soft ./a -m 5 --help --tracer=pt -- @@").unwrap();
        assert_eq!(config.target.program, "./a");
        assert_eq!(config.target.args, ["-m", "5", "--help", "--tracer=pt", "--", "@@"]);
        assert_eq!((config.tracer, config.target.memory_limit), (Some(Tracer::Soft), None));
    }

    #[test]
    fn an_unknown_option_is_not_taken_for_the_binary() {
        assert!(parse("ptfuzz -Q ./a").is_err());
    }

    #[test]
    fn memory_limits_take_suffixes() {
        assert_eq!(parse_memory("3"), Ok(3 << 20));
        assert_eq!(parse_memory("3k"), Ok(3 << 10));
        assert_eq!(parse_memory("2G"), Ok(2 << 30));
        for bad in ["", "G", "-1", "1x", "99999999999T"] {
            assert!(parse_memory(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_variable_splits_at_its_first_equals_sign() {
        assert_eq!(parse("ptfuzz --env A=b=c ./a").unwrap().target.env, [("A".into(), "b=c".into())]);
        assert!(parse("ptfuzz --env =b ./a").is_err());
    }
}
